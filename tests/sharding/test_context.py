"""A split sequence gives one device's gradients, wherever its documents begin."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla import InputError
from mxla.kernels.attention import reference
from mxla.kernels.attention.mask import make_mask
from mxla.kernels.target import Kernels
from mxla.sharding.context import cp_all_gather, to_rank_order, to_sequence_order
from mxla.sharding.context_attention import attend
from mxla.sharding.layout import CONTEXT, Layout, make_mesh
from tests.support import DROPOUT, GPT, assert_close, edgy_batch, exhaustive, mesh, raw_gradients, small, trainer_on

SIZES = {"train": {"seq_len": 24, "batch_size": 8}, "model.layers": 1}
MODELS = {
    "gpt": [GPT, DROPOUT, {"model.window": 7}],
    "deepseek": [
        {"model": {"kv_heads": None, "latent.kv_rank": 10, "latent.rotary_size": 4, "mtp_layers": 1}},
        {"model.moe": {"experts": 4, "capacity": 1.1, "balance_loss": 0.1, "sequence_balance_loss": 0.1}},
    ],
    "mamba": [{"model": {"pattern": "M", "mamba": {"heads": 4, "head_size": 3, "groups": 2, "state": 5, "chunk": 4}}}],
}
MODELS["wide_convolution"] = [*MODELS["mamba"], {"model.mamba.conv_width": 6}]


@functools.cache
def on_one_device(model):
    config = small(SIZES, *MODELS[model])
    return raw_gradients(config, edgy_batch(config))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gpt", {"context": 4, "data": 2}),
        exhaustive("gpt", {"context": 3, "fsdp": 2, "context_exchange": "all_gather"}),
        ("gpt", {"context": 4, "tensor": 2, "context_exchange": "all_to_all"}),
        exhaustive("gpt", {"context": 2, "tensor": 2, "tensor_overlap": 3}),
        exhaustive("deepseek", {"context": 2, "tensor": 2, "expert": 4}),
        ("mamba", {"context": 2, "tensor": 2, "fsdp": 2}),
        exhaustive("wide_convolution", {"context": 4}),
    ],
    ids=str,
)
def test_gradients_equal_one_devices(model, layout):
    config = small(SIZES, *MODELS[model], mesh(**layout))
    assert_close(raw_gradients(config, edgy_batch(config)), on_one_device(model), 2e-5)


@pytest.mark.parametrize(("backend", "length"), [("xla", 600), ("pallas", 280)])
def test_a_ring_of_kernels_matches_the_reference_over_several_tiles(backend, length):
    layout, devices = make_mesh(small(mesh(context=2)), jax.devices())
    generator, own = np.random.default_rng(0), layout.spec((), CONTEXT)
    q, k, v, do = (generator.standard_normal((1, length, heads, 8), np.float32) for heads in (2, 1, 1, 2))
    documents = np.searchsorted([length // 4, length // 2 + 9], np.arange(length), side="right")[None]
    mask = make_mask(1, length, window=length // 3, documents_BS=jnp.asarray(documents))

    def results(function, q, k, v, do):
        out, pullback = jax.vjp(function, q, k, v)
        return dict(enumerate((out, *pullback(do))))

    @jax.jit
    @jax.shard_map(mesh=devices, in_specs=own, out_specs=layout.spec(), check_vma=False)
    def split(*arrays):
        found = results(lambda *x: attend(*x, mask, None, 0.4, layout, Kernels(attention=backend)), *arrays)
        return {name: cp_all_gather(x, layout) for name, x in found.items()}

    parts = jax.device_put([to_rank_order(x, layout) for x in (q, k, v, do)], jax.NamedSharding(devices, own))
    assert_close(split(*parts), results(lambda *x: reference.attention(*x, mask, 0.4)[0], q, k, v, do), 2e-5)


def test_all_ranks_have_the_same_causal_work():
    layout = Layout(context=3, cp_comm_type="ring")
    places = to_rank_order(np.arange(24)[None], layout)
    assert places.reshape(3, 8).sum(axis=1).tolist() == [92] * 3
    assert to_sequence_order(places, layout).tolist() == [list(range(24))]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"context": 4}, r"seq_len=20 does not divide by \(parallel.context x 2\)=8.*16 or 24"),
        ({"tensor": 2, "tensor_overlap": 3}, r"parallel.tensor x parallel.tensor_overlap\)=6"),
        ({"context": 5, "context_exchange": "all_to_all"}, "model.heads=8 does not divide"),
        ({"context": 2, "pipeline": 2, "context_exchange": "ring"}, "use context_exchange=all_gather"),
        ({"context_exchange": "ring"}, "no effect without context"),
        ({"tensor_overlap": 2}, "no effect without tensor"),
    ],
)
def test_a_split_that_cannot_work_is_refused(layout, message):
    with pytest.raises(InputError, match=message):
        trainer_on(small(mesh(**layout)))
