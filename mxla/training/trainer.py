"""`Trainer`: holds a run's state, and takes one step, evaluates or saves when it is told to.

`step` is Megatron's `train_step`: forward, backward and optimizer update for one global batch, as one compiled program.
`setup.py` builds the trainer's parts, and `loop.py` is the loop that drives it in `mxla.train`. A run is a whole
training, over all its restarts, and a job is the processes that work on it now.
"""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mxla.checkpoint.run_folder import run_lock, write_config
from mxla.checkpoint.saved import StepRecord
from mxla.checkpoint.source import as_weights
from mxla.cluster.signals import deferring_ctrl_c
from mxla.config import Config, schedules, stages
from mxla.config.training import includes_step
from mxla.errors import InputError
from mxla.formats.saving import ModelSaver
from mxla.models.model import Model
from mxla.runtime.blocks import Arrays
from mxla.training.batch_sources import StepInputs
from mxla.training.frozen_base import without_base
from mxla.training.objectives.custom import CustomLoss, LossFunction
from mxla.training.objectives.grpo import OLD_LOGPROBS
from mxla.training.objectives.head import LOGPROBS
from mxla.training.rerun import Rerun
from mxla.training.rollouts.rewards import RolloutError
from mxla.training.setup import Parts, set_up
from mxla.training.state import Scalars

# Passes that fill the amax histories (recent absolute maxima) of FP8's delayed scaling before the first step.
# A gradient may go through three matmuls of a block, each of which needs its scale.
_FP8_WARMUP_PASSES = 3


class Trainer:
    """Trains one step at a time, for a loop of your own.

    `optimizer` replaces the whole `optimizer` section, clipping included. `batches` replaces the
    `data` section's files. `loss(logprobs, batch)` replaces the cross-entropy: it gets the labels' log probabilities
    [rows, sequence] and those rows of the batch, which may then have further arrays, and returns a loss for each token.
    With `out`, the trainer resumes that folder's latest checkpoint.
    A step that begins one of `stages` first saves there, and `config` then has the new stage's settings.
    In a job of several processes each makes the same calls, with the same whole batches.

    `step`, `evaluate`, `save`, `model`, `config` and `steps_done` are public. All other members are internal.
    """

    def __init__(
        self,
        config: Config,
        *,
        optimizer: optax.GradientTransformation | None = None,
        batches: Iterable[Any] | None = None,
        loss: LossFunction | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(config, Config):
            raise InputError(f"Trainer takes a Config: use Trainer(Config.load({config!r})).")
        batches = None if batches is None else iter(batches)  # One iterator serves all stages.
        self._set_up = functools.partial(set_up, optimizer=optimizer, batches=batches, loss=loss)
        self._adopt(self._set_up(config, out=out))

    def _adopt(self, parts: Parts) -> None:
        """Takes the parts of the stage that holds now."""
        self.requested = parts.requested  # The first stage's settings, and all `stages`.
        self.config = parts.config
        self._length_in_tokens = parts.length_in_tokens
        self.new_stage = parts.start.new_stage  # What has changed, if a stage has begun with these parts.
        self.last_step_of_stage = stages.last_step(parts.requested, parts.start.counters.steps)
        self.job = parts.job  # This process's rank, process group, hang watchdog and timers.
        self.out = parts.out  # The run folder, or None.
        self.store = parts.store  # Writes the run's checkpoints. None without a run folder.
        self.events = parts.events
        self.startup_timer = parts.startup_timer
        self.train_step = parts.train_step  # Defines the step, which `compiler` compiles for each batch size.
        self.compiler = parts.compiler
        self.tokenizer = parts.tokenizer
        self.tasks = parts.tasks  # Those of `eval.tasks`, or None.
        self.datasets = parts.datasets  # None if the user gives the batches, and under GRPO.
        self.teacher = parts.teacher
        self.validator = parts.validator
        self.source = parts.source  # Gives each step's batch, on the devices.
        self.state = parts.start.state  # The weights, the optimizer's state and the loss scale.
        self.counters = parts.start.counters  # The steps, samples and tokens so far.
        # `has_scales` says that a checkpoint has restored the amax histories.
        needs_warmup = self.train_step.has_fp8_histories and not parts.start.has_scales
        self.fp8_warmup_passes_left = _FP8_WARMUP_PASSES if needs_warmup else 0

        self._saved_tokenizer = parts.saved_tokenizer
        self.export_metadata = parts.export_metadata
        self._base = parts.start.base
        self._unused_tensors = parts.start.unused_tensors
        description, unused = (
            (self._saved_tokenizer.description if self._saved_tokenizer else None),
            self._unused_tensors,
        )
        self._model_saver = ModelSaver(lambda: description, self.export_metadata, lambda: as_weights(unused))
        self._in_flight: Arrays | None = None  # The metrics of the step that the devices may still be running.
        self._last_step_time: float | None = None
        self._longest_step_seconds = 0.0
        self._rerun = None  # Runs some steps twice to detect faulty hardware, like Megatron's rerun state machine.
        if self.config.train.reruns:
            # Whether both results must be equal to the bit, as they are on a CPU or with deterministic kernels.
            is_exact = self.config.train.deterministic or not self.train_step.target.gpu
            self._rerun = Rerun(self.config.train, self.events, exact=is_exact)

    @property
    def steps_done(self) -> int:
        """The number of steps so far, over all the run's starts."""
        return self.counters.steps

    @property
    def model(self) -> Model:
        """The model with a copy of the current weights."""
        sharded_model = self.train_step.sharded_model
        unstaged = self.train_step.unstaged  # The same model without pipeline stages, which stacks layers differently.
        weights = self.train_step.state_manager.masters(self.state)
        if sharded_model is unstaged:
            return Model(self.config, unstaged, jax.tree.map(jnp.copy, weights), self._model_saver)
        return Model(self.config, unstaged, sharded_model.restacked(weights, unstaged), self._model_saver)

    def step(self) -> dict[str, Any]:
        """Starts one training step on the next batch, and returns its metrics without waiting for the devices.

        `step` and `tokens` are the run's totals, and `lr` is None with an optimizer of your own. The others, such as
        `loss`, `grad_norm` and `skipped`, are JAX arrays, and reading one waits for the step. A step whose loss or
        gradient is not finite is `skipped`: it uses up its batch, but updates no weight. The metrics cover the global
        batch, and are the same in every process. Under GRPO, the call waits for the step's rollouts.
        """
        if self.is_between_stages:
            self.begin_next_stage()
        if self.store:
            self.store.begin()  # Locks other jobs out of the run folder.
        self.pass_skipped_steps()
        lr, scalars = self._scheduled_values()
        with self.step_deadline():
            inputs, microbatches, of_source = self._next_inputs()
            if microbatches:
                scalars = scalars._replace(microbatches=np.int32(microbatches))
            step = self.compiler.train(microbatches) if microbatches else self.compiled_step()
            dispatch = functools.partial(self._run, step, inputs, scalars)
            # The step consumes the state that it is given, so Ctrl-C must wait until the new one is stored.
            with self.job.timers("device"), deferring_ctrl_c():
                while self.fp8_warmup_passes_left:
                    jax.block_until_ready(dispatch(fp8_warmup=True))
                    self.fp8_warmup_passes_left -= 1
                # `_rerun` calls `dispatch(loss_limit)` once or twice.
                metrics = self._rerun(self.steps_done + 1, dispatch) if self._rerun else dispatch()
                if LOGPROBS in metrics:
                    metrics = self._update_again(step, inputs, scalars, metrics)
                self.counters = self.counters.after_step(self.config.train)
                # One step runs while the next is prepared. An unbounded queue can deadlock simulated devices.
                previous = self._in_flight
                self._in_flight = metrics
                jax.block_until_ready(previous)
        self._time_step()
        return {
            "step": self.steps_done,
            **metrics,
            **of_source,
            "lr": lr if self.train_step.has_builtin_optimizer else None,
            "tokens": self.counters.tokens,
        }

    def _next_inputs(self) -> StepInputs:
        """Returns the next batch, with any teacher's outputs. If a rollout or its reward fails, it first saves."""
        try:
            with self.job.timers("rollout" if self.validator.rollouts else "data"):
                batch = self.source.next_inputs(self.counters, self.state.weights)
        except RolloutError as error:
            raise self.saved_after(error) from error.__cause__
        if self.teacher:
            with self.job.timers("device"):
                return batch._replace(inputs=self.teacher.added_to(batch.inputs))
        return batch

    def saved_after(self, error: RolloutError) -> RolloutError:
        """Saves the steps so far, if there are any and the run has a folder, and returns the error that says so."""
        if not (self.store and self.steps_done):
            return error
        self.save()
        return RolloutError(f"{error}\nStep {self.steps_done} is saved, and the same command resumes from there.")

    def _update_again(self, step: jax.stages.Compiled, inputs: Arrays, scalars: Scalars, first: Arrays) -> Arrays:
        """Makes the other updates of `grpo.iterations`, and returns the means of all updates' metrics."""
        like = inputs[OLD_LOGPROBS]
        inputs = inputs | {OLD_LOGPROBS: jax.device_put(first[LOGPROBS].reshape(like.shape), like.sharding)}
        updates = [jax.device_get(first)]
        updates += [jax.device_get(self._run(step, inputs, scalars)) for _ in range(1, self.config.grpo.iterations)]
        stacks = {name: np.stack([metrics[name] for metrics in updates]) for name in first if name != LOGPROBS}
        return {name: jnp.asarray(x.any(axis=0) if x.dtype == bool else x.mean(axis=0)) for name, x in stacks.items()}

    @property
    def is_between_stages(self) -> bool:
        return self.steps_done == self.last_step_of_stage < self.config.train.steps

    def begin_next_stage(self) -> None:
        """Saves the stage that has ended, frees its state, and resumes from that checkpoint."""
        self.save()
        self.release()
        del self.source, self.compiler, self.teacher, self.validator  # They hold arrays and programs on the devices.
        self._adopt(self._set_up(self.requested, out=self.out))

    def evaluate(self, batches: Iterable[Any] | None = None) -> float:
        """Returns the mean loss of the tokens that `loss_mask` keeps, in these batches or in the validation data.

        The loss is the objective's, and every process gets it. Under GRPO, it is the held-out prompts' mean reward.
        """
        return self.validator.evaluate(self.state, self.steps_done, batches)

    def save(self) -> None:
        """Writes a checkpoint to `out` and waits until it is whole. A step that has one already is not saved again."""
        self.start_save()
        self.wait_for_save()

    def start_save(self) -> None:
        """Copies the state to the host, and writes it as a checkpoint in the background.

        Call `wait_for_save` before the program ends, since Python then starts no more threads.
        """
        if self.store is None or self.out is None:
            raise InputError("This trainer has nowhere to save: pass out= when you make it.")
        self.store.begin()  # Refuses if another job has saved here, whose config must stay.
        if self.job.rank == 0:
            with run_lock(self.out, self.job.group):
                write_config(self.out, self.requested)
        record: StepRecord = {  # The checkpoint's JSON metadata.
            "step": self.counters.steps,
            "samples": self.counters.samples,
            "tokens": self.counters.tokens,
            "first_sample": self.counters.first_sample,
            "config": self.config.model_dump(mode="json"),
            "tokenizer": self._saved_tokenizer.description if self._saved_tokenizer else None,
            "published": dataclasses.asdict(self.export_metadata),
            "data": self.source.data_record(self.counters),
        }
        if self.requested.stages:
            record["requested"] = self.requested.model_dump(mode="json")
        if self._length_in_tokens:
            record["length_in_tokens"] = self._length_in_tokens
        if isinstance(self.train_step.objective, CustomLoss):
            record["has_own_loss"] = True
        if self.teacher:
            record["teacher"] = self.teacher.fingerprint
        if self.counters.clock:
            record["clock"] = self.counters.clock._asdict()
        param_specs = self.train_step.sharded_model.param_specs
        with self._saving(f"the save of step {self.steps_done}"):
            items = self.train_step.state_manager.to_save(self.state)
            if self._base:
                record["base"] = self._base
                items["weights"] = without_base(items["weights"], param_specs, self._base)
            self.store.save(items, param_specs, record, None if self._base else self._unused_tensors)

    def wait_for_save(self, *, if_done: bool = False) -> None:
        """Waits for the write in progress, raises its error, and frees the lock that `step` and `start_save` take.

        With `if_done` it neither waits nor unlocks, and only raises the error of a write that has ended.
        """
        if self.store:
            with self._saving("the save"):
                self.store.wait(if_done=if_done)

    def release(self) -> None:
        """Drops the state, whose device memory a notebook's traceback would hold. The trainer is then unusable."""
        vars(self).pop("state", None)  # It is gone already if a stage has failed to begin.

    def pass_skipped_steps(self) -> None:
        """Moves the counters and the data past any of `train.skip_steps` that come next."""
        while includes_step(self.config.train.skip_steps, self.steps_done + 1):
            self.source.skip()
            self.counters = self.counters.after_step(self.config.train)

    @property
    def next_batch_size(self) -> int:
        """The rows in the next step's global batch. They grow during a batch size ramp."""
        return schedules.batch_size(self.config.train, self.counters.samples)

    def compiled_step(self) -> jax.stages.Compiled:
        """Returns the program for the next step's batch size, and compiles it if need be."""
        return self.compiler.train(self._next_microbatches())

    def step_deadline(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the watchdog ends the job if the next step hangs.

        Dispatch runs one step ahead of the devices, so the first two steps get the longer start-up timeout. Later ones
        get `cluster.step_seconds`, by default ten times the longest step so far and at least five minutes.
        """
        what = f"step {self.steps_done + 1}"
        cluster = self.config.cluster
        if not self._longest_step_seconds:
            return self.job.watchdog.deadline(what, cluster.wait_seconds)
        seconds = cluster.step_seconds or max(300, round(10 * self._longest_step_seconds))
        return self.job.watchdog.deadline(what, seconds, "cluster.step_seconds", check_heartbeat=True)

    def _next_microbatches(self) -> int:
        return self.next_batch_size // self.train_step.rows_per_microbatch

    def _scheduled_values(self) -> tuple[float, Scalars]:
        """Returns the next step's learning rate in full precision, and the scalars that the step takes."""
        optimizer = self.config.optimizer
        now = self.counters.schedule_time(self.config.train)
        lr = schedules.learning_rate(optimizer, *now)
        scalars = Scalars(
            step=np.uint32(self.steps_done),
            microbatches=np.int32(self._next_microbatches()),
            lr=np.float32(lr),
            weight_decay=np.float32(schedules.weight_decay(optimizer, *now)),
        )
        if optimizer.embedding_schedule:
            embedding_lr = schedules.learning_rate(optimizer.embedding_schedule, *now)
            scalars = scalars._replace(embedding_lr=np.float32(embedding_lr))
        return lr, scalars

    def _run(
        self,
        step: jax.stages.Compiled,
        inputs: Arrays,
        scalars: Scalars,
        loss_limit: float = math.inf,
        *,
        fp8_warmup: bool = False,
    ) -> Arrays:
        """Dispatches the compiled step once, stores the new state, and returns the metrics without waiting.

        A step whose loss exceeds `loss_limit` leaves the state unchanged, so that it can be rerun. With `fp8_warmup`,
        the step changes only the amax histories.
        """
        if self._rerun:
            scalars = scalars._replace(loss_limit=np.float32(loss_limit))
        if self.train_step.has_fp8_histories:
            scalars = scalars._replace(fp8_warmup=np.bool_(fp8_warmup))
        self.job.group.count_program()  # Notes a call that would hang if another process had exited.
        self.state, metrics = step(self.state, inputs, scalars)
        return metrics

    def _time_step(self) -> None:
        """Tracks the longest time between two steps, from which the default deadline follows."""
        now = time.monotonic()
        if self._last_step_time is not None:
            self._longest_step_seconds = max(self._longest_step_seconds, now - self._last_step_time)
        self._last_step_time = now

    @contextlib.contextmanager
    def _saving(self, what: str) -> Iterator[None]:
        """Times the enclosed part of a save, under a watchdog deadline whose message names `what`."""
        deadline = self.job.watchdog.deadline(what, self.config.cluster.wait_seconds, check_heartbeat=True)
        with deadline, self.job.timers("save"):
            yield
