"""Properties of the decoder, and the options that Megatron's reference cases leave out."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla import InputError
from mxla.config.attention import RotaryConfig
from mxla.config.model import ModelConfig
from mxla.kernels.rope import rotate
from mxla.kernels.target import Kernels
from mxla.layers.dropout import hidden_dropout
from mxla.layers.rotary import rotation
from mxla.models.flops import flops_per_token
from mxla.runtime.blocks import Context
from mxla.runtime.periods import periods
from mxla.sharding.layout import Layout
from tests.support import DROPOUT, GPT, mesh, set_weights, small, trainer_on, weights

TOKENS = np.random.default_rng(0).integers(257, size=(1, 140))


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_nothing_crosses_a_document_boundary_or_comes_from_the_future(backend):
    model = trainer_on(small({"kernels.attention": backend, "model": {"heads": 1, "kv_heads": 1}})).model
    documents, changed = (np.arange(140)[None] >= 127).astype(int), TOKENS.copy()
    changed[0, [5, -1]] += 1
    moved = np.abs(model(TOKENS, documents=documents) - model(changed, documents=documents)).max(-1)[0] > 0
    assert np.flatnonzero(moved).tolist() == [*range(5, 127), 139]


def test_zero_centred_norms_store_the_weight_less_one():
    plain, centred = (trainer_on(small(GPT, {"model.zero_centered_norm": flag})) for flag in (False, True))
    np.testing.assert_array_equal(plain.model(TOKENS[:, :20]), centred.model(TOKENS[:, :20]))
    generator = np.random.default_rng(0)
    noisy = {name: x + 0.3 * generator.standard_normal(x.shape, np.float32) for name, x in weights(centred).items()}
    set_weights(centred, noisy)
    set_weights(plain, {name: x + name.endswith("norm.weight") for name, x in noisy.items()})
    np.testing.assert_allclose(plain.model(TOKENS[:, :20]), centred.model(TOKENS[:, :20]), atol=1e-5)


@pytest.mark.parametrize("activation", ["geglu", "gelu_tanh"])
def test_activations_match_float64(activation):
    trainer = trainer_on(small({"model": {"layers": 1, "activation": activation}}))
    arrays = weights(trainer)
    arrays["layers.0.attention.out.weight"][:] = 0
    set_weights(trainer, arrays)
    w = {name: x.astype(np.float64) for name, x in arrays.items()}

    def rms(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    x = w["embedding.tokens.weight"][TOKENS[0]]
    up = np.tensordot(rms(x), w["layers.0.mlp.up.weight"], 1)
    if activation == "geglu":
        hidden = up[:, 0] * (1 + np.vectorize(math.erf)(up[:, 0] / math.sqrt(2))) / 2 * up[:, 1]
    else:
        hidden = up * (1 + np.tanh(math.sqrt(2 / math.pi) * (up + 0.044715 * up**3))) / 2
    wanted = rms(x + hidden @ w["layers.0.mlp.down.weight"]) @ w["head.tokens.weight"].T
    np.testing.assert_allclose(trainer.model(TOKENS)[0], wanted, atol=2e-5)


def test_bfloat16_rotation_at_position_131071_stays_near_float64():
    x = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (1, 1, 4, 128)), jnp.bfloat16)
    found = rotate(x, rotation(np.array([[131_071]]), 128, RotaryConfig(base=500_000)), interleaved=True)
    wanted = np.asarray(x, np.float64).view(np.complex128) * np.exp(131_071j * 500_000 ** -(np.arange(64) / 64))
    np.testing.assert_allclose(np.asarray(found, np.float64), wanted.view(np.float64), atol=0.015)


def test_dropout_keeps_its_share_independently_for_each_token():
    import jax

    context = Context(
        {"tokens": jnp.zeros((4, 50)), "rows": jnp.arange(4)}, jax.random.key(0), "train", Layout(), Kernels()
    )
    y = np.asarray(hidden_dropout(jnp.ones((4, 50, 200)), 0.2, context))
    assert set(np.unique(y)) == {0, 1.25} and y.mean() == pytest.approx(1, abs=0.01)
    assert np.abs(np.corrcoef(y.reshape(200, 200)) - np.eye(200)).max() < 0.4


def test_dropout_differs_from_step_to_step():
    trainer = trainer_on(small(DROPOUT, mesh(tensor=2), {"optimizer.lr": 0}))
    assert len({float(trainer.step()["loss"]) for _ in range(3)}) == 3


def test_the_model_refuses_bad_ids_and_traced_ones_give_nan():
    import jax

    model = trainer_on(small(GPT)).model
    for tokens, message in (
        ([[1, 257]], "257 at row 0, position 1"),
        ([1, 2], "batch, sequence"),
        (TOKENS, "max_positions"),
    ):
        with pytest.raises(InputError, match=message):
            model(tokens)
    assert np.isnan(jax.jit(lambda tokens: model(tokens))(jnp.array([[257]]))).all()


def test_a_windowed_models_flops_match_a_count_by_hand():
    config = ModelConfig(layers=2, width=8, heads=2, kv_heads=1, mlp_width=16, vocab_size=10, window=4)
    matrices = 2 * (8 * 16 + 8 * 8 + 3 * 8 * 16) + 8 * 10
    pairs = 4 * 4 / 2 + 12 * 4  # A triangle, then a band.
    assert flops_per_token(config, 16) == 6 * matrices + 3 * 2 * 2 * 2 * 8 * pairs / 16


@given(st.lists(st.integers(0, 2), min_size=1, max_size=32), st.integers(1, 4))
def test_stretches_cover_the_layers_in_order_and_compile_one_period_at_most(pattern, repeats):
    kinds = pattern * repeats
    scan_groups = list(periods(kinds))
    assert [n for runs in scan_groups for n in itertools.chain(*zip(*runs, strict=True))] == list(range(len(kinds)))
    assert all(len({kinds[n] for n in run}) == 1 for runs in scan_groups for run in runs)
    assert sum(map(len, scan_groups)) <= len(pattern)
