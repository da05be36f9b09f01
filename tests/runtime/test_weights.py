"""Initial values, replicas, fused parts and vocabulary padding."""

import collections
import gc
import itertools
import math

import jax
import numpy as np
import pytest

import mxla
from tests.support import GPT, assert_identical, exhaustive, mesh, set_weights, small, trainer_on, weights

ALL_AXES = mesh(data=2, fsdp=2, tensor=2)


@pytest.mark.parametrize("settings", [ALL_AXES, mesh(tensor=4), mesh(data=3), {"train.scan_layers": False}], ids=str)
def test_initial_weights_depend_on_the_seed_and_not_on_the_layout(settings):
    assert_identical(weights(trainer_on(small(GPT, settings))), weights(trainer_on(small(GPT))))


def test_no_two_matrices_start_alike_and_outputs_start_smaller():
    sizes = {"model": {"layers": 8, "width": 64}}
    first, second = (weights(trainer_on(small(sizes, {"train.seed": seed}))) for seed in (0, 1))
    drawn = {(seed, name): x for seed, arrays in enumerate((first, second)) for name, x in arrays.items() if x.ndim > 1}
    for a, b in itertools.combinations(drawn.values(), 2):
        assert abs(np.corrcoef(a.ravel()[:2000], b.ravel()[:2000])[0, 1]) < 0.12
    for (_, name), x in drawn.items():
        assert x.std() == pytest.approx(0.2 / 4 if ".out." in name or ".down." in name else 0.2, rel=0.06), name


def test_no_device_holds_more_than_its_share_of_a_matrix_or_its_moments():
    state = trainer_on(small(ALL_AXES)).state
    for tree in (state.weights, state.optimizer.mu, state.optimizer.nu):
        for name, array in tree.items():
            assert array.addressable_shards[0].data.size == array.size // (4 if "norm" in name else 8), name


def live_bytes():
    gc.collect()
    shards = (shard.data for array in jax.live_arrays() for shard in array.addressable_shards)
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in shards}.values())


@pytest.mark.parametrize("savers", [{}, {"precision": {"compute": "bfloat16", "master": "remainder"}}], ids=str)
def test_a_start_a_save_and_a_resume_leave_only_the_state_on_the_devices(savers, tmp_path):
    _earlier = jax.live_arrays()  # Held, so that none is freed in between.
    config, before = small(ALL_AXES, savers), live_bytes()
    trainer = trainer_on(config, out=tmp_path)
    state = sum(8 * x.addressable_data(0).nbytes for x in jax.tree.leaves(trainer.state))
    assert live_bytes() - before == pytest.approx(state, abs=256)
    trainer.save()
    assert live_bytes() - before == pytest.approx(state, abs=256)
    resumed = trainer_on(config, out=tmp_path)
    assert live_bytes() - before == pytest.approx(2 * state, abs=256)
    assert "restore" in resumed.startup_timer.seconds


def test_copies_of_a_replicated_weight_stay_identical():
    trainer = trainer_on(small(GPT, mesh(data=2, tensor=4)))
    for _ in range(5):
        trainer.step()
    replicated = 0
    for name, array in trainer.state.weights.items():
        copies = collections.defaultdict(set)
        for shard in array.addressable_shards:
            copies[str(shard.index)].add(np.asarray(shard.data).tobytes())
        assert all(len(values) == 1 for values in copies.values()), name
        replicated += len(copies) < 8
    assert replicated >= 10


def test_layers_and_fused_parts_keep_their_places_between_layouts(tmp_path):
    trainer = trainer_on(small(GPT, ALL_AXES), out=tmp_path)
    marked = {
        name: (1000 * index + np.arange(x.size, dtype=np.float32)).reshape(x.shape)
        for index, (name, x) in enumerate(weights(trainer).items())
    }
    set_weights(trainer, marked)
    trainer.save()
    stored = mxla.load_model(tmp_path).weights
    for layer, part in itertools.product(range(2), ("attention.qkv.weight", "attention.qkv.bias", "mlp.up.weight")):
        np.testing.assert_array_equal(stored[f"layers.0-1.{part}"][...][layer], marked[f"layers.{layer}.{part}"])


@pytest.mark.slow
@pytest.mark.parametrize("tensor", [1, 2, exhaustive(4)])
def test_padding_rows_reach_no_softmax_logits_or_checkpoint(tensor, tmp_path):
    trainer = trainer_on(small(mesh(tensor=tensor)), out=tmp_path)
    assert trainer.state.weights["head.tokens.weight"].shape[0] > 257
    set_weights(trainer, weights(trainer) | {"head.tokens.weight": np.zeros((257, 24), np.float32)})
    assert float(trainer.step()["loss"]) == pytest.approx(math.log(257), rel=1e-6)
    assert not np.asarray(trainer.state.weights["head.tokens.weight"])[257:].any()
    trainer.save()
    assert trainer.store.latest().arrays("optimizer")["mu.head.tokens.weight"].shape == (257, 24)

    tokens = np.arange(250, 257)[None]
    moved = mxla.load_model(tmp_path, overrides=mesh(tensor=4 // tensor, fsdp=2))(tokens)
    assert moved.shape == (1, 7, 257)
    np.testing.assert_allclose(moved, trainer.model(tokens), atol=1e-5)
