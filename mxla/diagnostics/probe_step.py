"""One real train step on a fixed random batch, whose gradients the cluster's checks compare.

The `Job` holds this process's process group and its watchdog, which ends all processes if a `deadline` passes.
"""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mxla.cluster.distributed import Job
from mxla.config import Config
from mxla.runtime.blocks import Arrays
from mxla.training.batches import validate_and_fill_batch
from mxla.training.kernels import untried_kernels
from mxla.training.state import Scalars
from mxla.training.train_step import TrainStep

DEADLINE_SECONDS = 600  # For each check.
# The largest allowed distance between two gradients, relative to the norm of one.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "fp8": 0.25}
_SLOWER = 5.0  # Off the log of a decay's rate. A head of Gated DeltaNet then remembers 7 to 110 tokens.


class ProbeStep:
    """Compiles the step of a config that has a `train.micro_batch_size`. `name` is for the message of a deadline."""

    def __init__(self, config: Config, devices: Sequence[Any], job: Job, name: str = "") -> None:
        zeros = functools.partial(jax.tree.map, jnp.zeros_like)
        # An optimizer that changes no weight, and keeps the gradients as its state.
        recorder = optax.GradientTransformation(zeros, lambda gradients, _, params=None: (zeros(gradients), gradients))
        self.train_step = train_step = TrainStep(config, devices, recorder)
        lowered = train_step.lower_train(untried_kernels(train_step), train_step.microbatches)
        self._compiled = lowered.compile(train_step.compiler_options)
        self._job = job
        self._name = name
        # This is a barrier, so that a rank that compiles slowly does not count against the step's deadline.
        job.group.gather(f"the compiling of {name}")

    def run(self, repeats: int = 1) -> tuple[Arrays, float]:
        """Runs the step so many times. Returns the gradients as the weights are stored, and the shortest time."""
        train_step = self.train_step
        config = train_step.config
        generator = np.random.default_rng(0)
        shape = config.train.batch_size, config.train.seq_len
        tokens, labels = generator.integers(config.model.vocabulary, size=(2, *shape))
        batch = {"tokens": tokens, "labels": labels, "loss_mask": generator.random(shape) < 0.8}
        batch["documents"] = (generator.random(shape) < 4 / shape[1]).cumsum(axis=1)
        scalars = Scalars(
            step=np.uint32(0),
            microbatches=np.int32(train_step.microbatches),
            lr=np.float32(0),
            weight_decay=np.float32(0),
        )

        seconds = []
        with self._job.watchdog.deadline(f"the step of {self._name}", DEADLINE_SECONDS), self._job.timers("device"):
            state = train_step.state_manager.start(_remembering(train_step.sharded_model.initialize(seed=0)))
            inputs = train_step.place(validate_and_fill_batch(batch, config, rows=None))
            for _ in range(repeats):
                jax.block_until_ready(state)
                start = time.perf_counter()
                state, _ = jax.block_until_ready(self._compiled(state, inputs, scalars))
                seconds.append(time.perf_counter() - start)
        return state.optimizer, min(seconds)


def _remembering(weights: Arrays) -> Arrays:
    """Slows the decay of every scan.

    Many new heads forget within a token. Then no state would pass between ranks, and the decays would have no gradient.
    """
    return {name: x - _SLOWER if name.endswith("a_log") else x for name, x in weights.items()}


def worst_error(errors: dict[str, float]) -> str:
    """Returns the name of the weight whose gradient has the largest error. A NaN is the largest of all."""
    return max(errors, key=lambda key: np.nan_to_num(errors[key], nan=np.inf))
