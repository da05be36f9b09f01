"""The loss term and the metrics that a user's block returns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mxla
from mxla import InputError
from tests.support import assert_close, exhaustive, logical, mesh, recorder, small, trainer_on, uneven_batch, weights


class Sparse(nnx.Module):
    """Its term mixes neighbouring tokens, and `probe` has no other gradient."""

    def __init__(self, width, rngs):
        self.up = nnx.Param(0.3 * jax.random.normal(rngs.params(), (width, 16)))
        self.down = nnx.Param(0.3 * jax.random.normal(rngs.params(), (16, width)))
        self.probe = nnx.Param(jnp.ones(16))

    def __call__(self, x):
        return sparse(x, self.up[...], self.down[...], self.probe[...])


def sparse(x, up, down, probe):
    hidden = jnp.tanh(x @ up)
    term = ((hidden - jnp.roll(hidden, 1, axis=1)) ** 2 * probe).mean(axis=-1)
    return hidden @ down, {"loss": term, "active": hidden[..., 0] > 0, "size_loss": (probe**2).sum()}


def config_with(*settings, module=Sparse):
    mxla.register_block("sparse", module)
    return small({"model": {"pattern": "sparse", "layers": 3}}, *settings)


def plain_objective(arrays, batch):
    """The whole model and its training loss in plain JAX, with the metrics that the trainer should report."""

    def norm(x, name):
        return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5) * arrays[f"{name}.norm.weight"]

    def mean(values):
        return (values * batch["loss_mask"]).sum() / batch["loss_mask"].sum()

    x = arrays["embedding.tokens.weight"][batch["tokens"]]
    by_layer = []
    for name in (f"layers.{layer}.sparse" for layer in range(3)):
        y, values = sparse(norm(x, name), *(arrays[f"{name}.module.{part}"] for part in ("up", "down", "probe")))
        by_layer.append(values)
        x += y
    logits = norm(x, "head") @ arrays["head.tokens.weight"].T
    metrics = {f"sparse/{key}": jnp.stack([mean(values[key]) for values in by_layer]) for key in by_layer[0]}
    metrics["loss"] = mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]))
    return metrics["loss"] + metrics["sparse/loss"].sum(), metrics


@functools.cache
def plain_results():
    config = config_with()
    gradients, metrics = jax.jit(jax.grad(plain_objective, has_aux=True))(
        weights(trainer_on(config)), uneven_batch(config)
    )
    return gradients | metrics


def step_results(*settings):
    trainer = trainer_on(config_with(*settings), optimizer=recorder())
    metrics = trainer.step()
    assert not metrics["skipped"]
    reported = {name: np.asarray(value) for name, value in metrics.items() if name == "loss" or "/" in name}
    return logical(trainer, trainer.state.optimizer) | reported


CASES = [
    {"train": {"scan_layers": False, "micro_batch_size": 8}},
    mesh(data=2, tensor=2, context=2) | {"train.recompute": "full"},
    mesh(fsdp=2, pipeline=2),  # The three layers do not divide evenly.
    exhaustive({}),
    exhaustive({"train": {"recompute": "selective", "micro_batch_size": 1}}),
    exhaustive({"train": {"recompute": "full", "scan_layers": False}}),
    exhaustive(mesh(data=8)),
    exhaustive(mesh(fsdp=8)),
    exhaustive(mesh(tensor=4)),
    exhaustive(mesh(tensor=2, sequence=False)),
    exhaustive(mesh(context=2)),
    exhaustive(mesh(pipeline=3)),
    exhaustive(mesh(pipeline=2, pipeline_chunks=2)),
    exhaustive(mesh(pipeline=2, tensor=2, context=2) | {"train.recompute": "full"}),
]


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_the_loss_metrics_and_gradients_are_those_of_plain_jax(settings):
    assert np.abs(plain_results()["layers.0.sparse.module.probe"]).min() > 1e-3
    assert_close(step_results(settings), plain_results(), 2e-5)


@pytest.mark.exhaustive
def test_the_scope_stays_the_global_batch_under_a_mean_of_microbatches():
    found = step_results(mesh(data=2), {"train": {"loss_average": "microbatch", "micro_batch_size": 3}})
    names = ["sparse/loss", "sparse/active", "layers.2.sparse.module.probe"]
    assert_close({name: found[name] for name in names}, {name: plain_results()[name] for name in names}, 2e-5)


def test_the_loss_scale_of_float16_shows_in_no_gradient_or_metric():
    found = step_results({"precision": {"compute": "float16", "loss_scale.initial": 256}})
    assert_close(found, plain_results(), 1e-2)  # float16 has three digits.


def returning(function):
    class Returner(nnx.Module):
        def __call__(self, x, positions):
            return function(x, positions)

    return Returner


@pytest.mark.exhaustive
def test_a_value_need_not_be_finite_where_no_target_counts():
    config = config_with(module=returning(lambda x, _: (x, {"loss": jnp.ones((1, 20)).at[:, 0].set(jnp.nan)})))
    batch = uneven_batch(config)
    batch["loss_mask"][:, 0] = False
    metrics = trainer_on(config, batch).step()
    assert not metrics["skipped"]
    np.testing.assert_allclose(metrics["sparse/loss"], [1, 1, 1], rtol=1e-6)


def test_a_run_logs_the_means_and_evaluates_and_generates_without_the_term(corpus, tmp_path):
    module = returning(lambda x, positions: (x, {"loss": 100.0, "position": positions}))
    own = {"data": {"paths": corpus, "isolate_documents": False}, "train.steps": 1, "eval.batches": 1}
    run = mxla.train(config_with(own, module=module), out=tmp_path / "run")
    (row,) = run.metrics
    np.testing.assert_allclose([row["sparse/loss"], row["sparse/position"]], [[100] * 3, [9.5] * 3], rtol=1e-5)
    assert row["loss"] < 10 and row["eval_loss"] < 10
    wanted = mxla.load_model(run.path)([list(b"2 t")])[0, -1].argmax()
    assert run.generate("2 t", temperature=0, max_new_tokens=1) == bytes([wanted]).decode(errors="replace")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: (x, x.mean()), "must return a dictionary beside its output"),
        (lambda x, _: (x, 0.0, {}), r"shape \(1, 20, 24\), not tuple: return y, or a pair"),
        (lambda x, _: ({"loss": 0.0}, x), r"shape \(1, 20, 24\), not dict"),
        (
            lambda x, _: (x, {"loss": x}),
            r"'loss' with the shape \(1, 20, 24\): give one value for each token \(1, 20\)",
        ),
        (lambda x, _: (x, {"loss": None}), "real numbers as 'loss', not NoneType"),
        (lambda x, _: (x, {"metrics": {"a": 1.0}}), "real numbers as 'metrics', not dict"),
        (lambda x, _: (x, {"loss": 1j * x[..., 0]}), "real numbers as 'loss', not complex64"),
        (lambda x, _: (x, {1: 0.0}), "a value named 1"),
    ],
)
def test_a_wrong_return_value_is_named(function, message):
    with pytest.raises(InputError, match=f"The block sparse .*{message}"):
        mxla.check(config_with(module=returning(function)))
