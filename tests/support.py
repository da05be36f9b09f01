"""Small models of awkward sizes, and views into a trainer."""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mxla import Config, Trainer
from mxla.checkpoint.logical import from_logical, to_logical

SMALL = {
    "model": {
        "layers": 2,
        "width": 24,
        "heads": 8,
        "kv_heads": 4,
        "head_size": 6,
        "mlp_width": 40,
        "vocab_size": 257,
        "init_std": 0.2,
    },
    "train": {"steps": 10, "seq_len": 20, "batch_size": 24, "scan_layers": True},
    "optimizer": {"lr": 0.01, "warmup_steps": 0, "decay_steps": 10},
    "parallel": {"data": 1},
    "log": {"every": 1},
}
GPT = {
    "model": {
        "norm": "layer",
        "activation": "gelu",
        "bias": True,
        "positions": "learned",
        "tied_head": True,
        "qk_norm": True,
    }
}
DROPOUT = {"model": {"dropout": 0.2, "attention_dropout": 0.3}}


def small(*layers):
    return Config.from_settings(SMALL, *layers)


def mesh(**sizes):
    return {"parallel": {"data": 1} | sizes}


def exhaustive(*values):
    """A case of a parametrized test that CI leaves to `make test-exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


# A Hopper kernel's compile gate. CI runs it with the oldest JAX and CUDA 12's compiler, which spills soonest.
compile_gate = pytest.mark.slow if jax.__version_info__ < (0, 12) else pytest.mark.exhaustive


def exhaustive_except(names, *in_ci):
    """One case for each name. CI runs those of `in_ci`, and `make test-exhaustive` the others."""
    assert set(in_ci) <= set(names), f"no such case: {set(in_ci) - set(names)}"
    return [name if name in in_ci else exhaustive(name) for name in names]


def uneven_batch(config, seed=0):
    """Rows with no, one and many live targets, and documents of every length."""
    generator = np.random.default_rng(seed)
    shape = config.train.batch_size, config.train.seq_len
    tokens, labels = generator.integers(config.model.vocab_size, size=(2, *shape))
    tokens[-1, 0] = labels[-1, -1] = config.model.vocab_size - 1
    mask = generator.random(shape) < generator.random((shape[0], 1))
    mask[0], mask[1], mask[-1] = False, np.arange(shape[1]) == 3, True
    batch = {"tokens": tokens, "labels": labels, "loss_mask": mask}
    if config.data.isolate_documents:
        batch["documents"] = (generator.random(shape) < 4 / shape[1]).cumsum(axis=1)
    return batch


def edgy_batch(config):
    """An uneven batch with one whole document, and others that begin on, before and after each eighth of a row."""
    batch, length = uneven_batch(config), config.train.seq_len
    batch["documents"][-1] = 0
    for row, shift in zip((-2, -3, -4), (0, 1, -1), strict=True):
        batch["documents"][row] = np.searchsorted(np.array([1, 2, 4, 7]) * length // 8 + shift, range(length), "right")
        batch["loss_mask"][row] = True
    return batch


def trainer_on(config, batch=None, **arguments):
    return Trainer(config, batches=itertools.repeat(uneven_batch(config) if batch is None else batch), **arguments)


def logical(trainer, tree):
    return to_logical(tree, trainer.train_step.sharded_model.param_specs)


def weights(trainer):
    return logical(trainer, trainer.state.weights)


def whole_state(trainer):
    return logical(trainer, trainer.state._asdict())


def set_weights(trainer, arrays):
    program = trainer.train_step
    trainer.state = trainer.state._replace(
        weights=from_logical(arrays, program.abstract_state.weights, program.sharded_model.param_specs)
    )


def recorder():
    """An optimizer that changes nothing, and whose state is the last raw gradient."""
    zeros = lambda tree: jax.tree.map(jnp.zeros_like, tree)  # noqa: E731
    return optax.GradientTransformation(zeros, lambda gradients, state, params=None: (zeros(gradients), gradients))


def raw_gradients(config, batch=None):
    """The loss, the gradient norm and every gradient of one real train step."""
    trainer = trainer_on(config, batch, optimizer=recorder())
    metrics = trainer.step()
    assert not metrics["skipped"]
    return logical(trainer, trainer.state.optimizer) | {
        name: np.asarray(metrics[name]) for name in ("loss", "grad_norm")
    }


def assert_close(found, wanted, tolerance):
    """Leaf by leaf, relative to the leaf's largest entry (or, if that is noise, to 1e-3)."""
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        scale = max(np.abs(array).max(), 1e-3)
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance * scale, err_msg=name, equal_nan=False)


def assert_identical(found, wanted):
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        assert found[name].dtype == array.dtype and found[name].tobytes() == array.tobytes(), name


needs_cuda_wheels = pytest.mark.skipif(
    sys.platform != "linux", reason="NVIDIA publishes its compiler wheels for Linux only"
)
