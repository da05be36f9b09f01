"""A plain Flax module as a block, its check, and the activations of any block."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mxla
from mxla import InputError
from tests.commands import mxla_command
from tests.families.cases import batch_of, config_of
from tests.support import assert_close, exhaustive, mesh, raw_gradients, small, trainer_on, uneven_batch, weights


class Awkward(nnx.Module):
    """With a scalar, a matrix that nothing divides, a constant, a list of layers and dropout."""

    def __init__(self, width, rngs, rate=0.2):
        self.gain, self.taps = nnx.Param(jnp.float32(0.7)), nnx.Param(jax.random.normal(rngs.params(), (3, 1)))
        self.even = jnp.arange(width) % 2 == 0
        self.layers = nnx.List([nnx.Linear(width, 7, rngs=rngs), nnx.Linear(7, width, rngs=rngs)])
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x, positions):
        x = sum(tap * jnp.roll(x, n, axis=1) * (positions >= n)[..., None] for n, tap in enumerate(self.taps[...]))
        return self.gain[...] * self.layers[1](self.dropout(jnp.tanh(self.layers[0](jnp.where(self.even, x, -x)))))


def with_block(module, *settings):
    mxla.register_block("mine", module)
    return small({"model": {"pattern": "mine,-", "layers": 4}}, *settings)


@functools.cache
def on_one_device():
    return raw_gradients(with_block(Awkward))


LAYOUTS = [
    {"data": 2, "fsdp": 2, "pipeline": 2},
    exhaustive({"tensor": 2, "context": 2}),
    exhaustive({"data": 8}),
    exhaustive({"fsdp": 8}),
    exhaustive({"pipeline": 4}),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_plain_module_has_one_gradient_on_every_layout(layout):
    assert all(np.abs(x).max() > 0 for x in on_one_device().values()) and "layers.2.mine.module.gain" in on_one_device()
    assert_close(raw_gradients(with_block(Awkward, mesh(**layout))), on_one_device(), 2e-5)


def test_a_block_computes_what_its_module_does():
    trainer, batch = trainer_on(config := with_block(Awkward)), uneven_batch(config)
    found, saved = trainer.model.activations(batch["tokens"]), weights(trainer)
    assert list(found) == ["embedding", "layers.0.mine", "layers.1.mlp", "layers.2.mine", "layers.3.mlp", "head"]
    module, x = Awkward(24, nnx.Rngs(0), rate=0), found["layers.1.mlp"]
    for path, variable in nnx.to_flat_state(nnx.state(module, nnx.Param)):
        variable[...] = saved["layers.2.mine.module." + ".".join(map(str, path))]
    wanted = x + module(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5), np.arange(20)[None])
    np.testing.assert_allclose(found["layers.2.mine"], wanted, atol=1e-5)
    with pytest.raises(InputError, match=r"No block matches 'layers.0.mlp'. They are: embedding, layers.0.mine"):
        trainer.model.activations(batch["tokens"], ["head", "layers.0.mlp"])


@pytest.mark.exhaustive
def test_activations_do_not_depend_on_the_layout():
    batch = {name: x[1:4] for name, x in batch_of(config_of("vision")).items() if name in ("tokens", "images")}
    layouts = mesh(), mesh(data=2, tensor=4, vision_tensor=2)
    alone, split = (trainer_on(config_of("vision", x), []).model.activations(**batch) for x in layouts)
    assert_close(split, alone, 2e-5)
    pictured = batch["tokens"] == config_of("vision").model.vision.image_token
    np.testing.assert_array_equal(np.any(alone["projector"], axis=2), pictured)


def mixing(function):
    class Mixer(nnx.Module):
        def __init__(self):
            self.gain = nnx.Param(jnp.zeros(()))  # So at first the block does nothing.

        def __call__(self, x, documents):
            return function(x, documents[..., None], self.gain[...])

    return Mixer


def shifted(x, n):
    return jnp.pad(x, [(0, 0), (n, 0), (0, 0)], constant_values=-1)[:, :-n]


@pytest.mark.parametrize(
    ("function", "verdict", "problem"),
    [
        (lambda x, ids, gain: gain * shifted(x, 1) * (shifted(ids, 1) == ids), (True, True, True), ""),
        (lambda x, ids, gain: gain * x.cumsum(axis=1), (True, False, True), "at position 1 with another document"),
        (
            lambda x, ids, gain: gain * jnp.roll(x, -1, 1) * (jnp.roll(ids, -1, 1) == ids),
            (False, True, True),
            "layers.0.mine changes its output at position 0 with the tokens from position 1 on",
        ),
        (
            lambda x, ids, gain: jnp.sqrt(gain**2) * x,
            (True, True, False),
            "gradient of layers.0.mine.module.gain is not",
        ),
    ],
)
def test_the_check_tells_what_is_wrong(function, verdict, problem):
    found = mxla.check(with_block(mixing(function), mesh(fsdp=64)))
    assert (found.causal, found.keeps_documents_apart, found.finite_gradients) == verdict
    assert bool(found) == all(verdict) and problem in "".join(found.problems)


@pytest.mark.parametrize(
    "preset", ["tiny", exhaustive("tiny-hybrid"), exhaustive("tiny-moe"), exhaustive("tiny-deepseek")]
)
def test_the_presets_pass_the_check(preset):
    assert mxla.check(preset)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: mxla.register_block("Mine", Awkward), "'Mine' cannot name a block"),
        (lambda: mxla.register_block("mlp", Awkward), "'mlp' cannot name a block"),
        (lambda: mxla.register_block("mine", Awkward(4, nnx.Rngs(0))), "not an instance"),
        (
            lambda: mxla.register_block("mine", nnx.Linear),
            "needs `out_features`, but is given only width, config, rngs",
        ),
        (
            lambda: mxla.check(with_block(Awkward, {"model.pattern": "mien"})),
            "mien, which is not registered. Did you mean mine",
        ),
        (
            lambda: mxla.check(with_block(lambda width, rngs: nnx.Linear(width, 3, rngs=rngs))),
            r"shape \(1, 20, 24\), not \(1, 20, 3\)",
        ),
        (lambda: mxla.check(with_block(lambda width, rngs: nnx.BatchNorm(width, rngs=rngs))), "keeps statistics"),
        (lambda: mxla.check(with_block(lambda: 3)), "must be an nnx.Module"),
        (lambda: mxla.check(small({"model": {"pattern": "other", "plugins": "absent"}})), "Cannot import absent"),
        (lambda: mxla.plan(with_block(Awkward), gpus="8xH100"), "cannot estimate a block of your own"),
    ],
)
def test_a_mistake_with_a_block_is_named(action, message):
    with pytest.raises(InputError, match=message):
        action()


def test_a_plugin_brings_its_block_to_the_command_line(corpus, tmp_path, monkeypatch):
    maker = "lambda size, rngs: nnx.Linear(size, size, rngs=rngs)"
    source = f"import mxla\nfrom flax import nnx\nmxla.register_block('lin', {maker})"
    (tmp_path / "my_blocks.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    own = {"model": {"pattern": "lin", "plugins": "my_blocks"}, "data.paths": corpus, "train.steps": 2, "eval.every": 0}
    run = mxla.train(small(own), out=tmp_path / "run")
    wanted = mxla.load_model(run.path)([list(b"2 t")])[0, -1].argmax()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = mxla_command("generate", run.path, "--prompt", "2 t", "--temperature", 0, "--max-new-tokens", 1, "--json")
    assert f'"tokens": [{wanted}]' in result.stdout, result.stderr
    with pytest.raises(InputError, match="no class for a block of your own"):
        run.export(tmp_path / "out")
