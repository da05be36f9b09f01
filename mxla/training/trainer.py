"""The trainer: a program, its state and its data."""

import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mxla.checkpoint.run_folder import check_run_folder, check_shared, run_lock, write_config
from mxla.checkpoint.saved import Checkpoint, checksum
from mxla.checkpoint.source import SavedModel
from mxla.checkpoint.store import Store
from mxla.cluster.distributed import init_distributed, open_devices
from mxla.cluster.signals import uninterrupted
from mxla.cluster.timers import StartupTimer
from mxla.cluster.watchdog import watchdog
from mxla.config import Config, schedules
from mxla.config.root import flatten
from mxla.config.training import covers
from mxla.data.sampling.datasets import Datasets
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.formats.opening import open_model, open_vit, start_from
from mxla.models.model import Model
from mxla.monitoring.event_log import EventLog
from mxla.runtime.blocks import Arrays
from mxla.training import resume
from mxla.training.batches import validate_and_fill_batch
from mxla.training.compiler import Compiler
from mxla.training.extending import require_no_jump
from mxla.training.fine_tuning import check_start, export_metadata
from mxla.training.kernels import untried_kernels
from mxla.training.loader import Loader
from mxla.training.memory_check import check_state_fits
from mxla.training.origin import follow_origin
from mxla.training.recovery import check_step, recover
from mxla.training.rerun import Rerun
from mxla.training.resolving import resolve
from mxla.training.state import Scalars, TrainState
from mxla.training.train_step import TrainStep

# Passes that fill FP8's histories. A gradient may go through three matmuls of a block, each of which needs its scale.
_REHEARSALS = 3
_log = logging.getLogger(__name__)


class Trainer:
    """Trains one step at a time, for a loop of your own.

    `optimizer` replaces the whole `optimizer` section, clipping included. `batches` replaces the
    `data` section's files. With `out`, the trainer resumes that folder's latest checkpoint.
    In a job of several processes each makes the same calls, with the same whole batches.
    """

    _only_reads = False

    def __init__(
        self,
        config: Config,
        *,
        optimizer: optax.GradientTransformation | None = None,
        batches: Iterable[Any] | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(config, Config):
            raise InputError(f"Trainer takes a Config: use Trainer(Config.load({config!r})).")
        self._group = group = init_distributed(config.cluster)
        self._phases = phases = StartupTimer()
        phases.seconds["rendezvous"] = group.rendezvous_seconds
        group.assert_same(
            "the reading of the settings", flatten(config.model_dump(mode="json")), "Give all the same settings."
        )
        watchdog().group, watchdog().folder, self._wait_seconds = group, None, config.cluster.wait_seconds
        with watchdog().expect("the opening of the devices", self._wait_seconds):
            devices = open_devices(group, config.parallel.sites)
        phases.end("rendezvous")
        self._out = None if out is None else Path(out).expanduser().absolute()
        if self._out:
            check_run_folder(self._out)
            check_shared(self._out, group)
        watchdog().folder, self._journal = self._out, EventLog(self._out if group.rank == 0 else None)
        self._store = Store(self._out, config.checkpoint, group) if self._out else None
        check_step(self._store, config)
        resumed = self._store.latest_record() if self._store else None
        if self._store:
            self._store.claim(resumed, reading=self._only_reads)
        start = config.checkpoint.start_from
        source = resumed or (None if start is None else open_model(start))
        config, self._tokenizer, open_data = resolve(config, source, resumes=bool(resumed), reads_files=batches is None)
        self.config = config
        if not resumed:
            check_start(config, source, self._tokenizer)
        self._program = program = TrainStep(config, devices, optimizer)
        untried_kernels(program)  # Refuses early.
        check_state_fits(program)
        phases.end("mesh")
        self._total_samples = samples = schedules.run_samples(config.train)
        self._data = Datasets(config, self._tokenizer, samples, open_data()) if open_data and self._tokenizer else None
        phases.end("data index")
        found = {
            "the tokenizer": self._tokenizer.fingerprint if self._tokenizer else None,
            "the data": self._data.record if self._data else None,
            "the checkpoint": resumed.path.name if resumed else None,
            "the weights' fingerprint": source.fingerprint if source and group.size > 1 else None,
        }
        group.assert_same("the preparing of the data", found, "Give all the same files.")
        phases.end(None)
        self._loader = Loader(self._data, program) if self._data else None
        self._batches = None if batches is None else iter(batches)
        self._compiler = Compiler(program, group, phases, self._out)
        self._in_flight: Any = None
        self.steps_done, self._samples, self._tokens, self._first_sample = resume.Counters()
        self._longest_step, self._last_step = 0.0, 0.0
        exact = config.train.deterministic or not program.target.gpu
        self._rerun = Rerun(config.train, self._journal, exact=exact) if config.train.reruns else None
        self._rehearsals = _REHEARSALS * program.rehearses
        self._validates = bool(self._data and self._data.validates)
        self._microbatch_tokens = program.micro * program.ranks * config.train.seq_len
        with watchdog().expect("the loading of the weights", self._wait_seconds):
            if self._store and resumed:
                self._state: TrainState = self._recover(self._store)
            else:
                self._state = jax.block_until_ready(self._start(source))
        phases.end("restore" if resumed else "init")
        chats = bool(self._data and self._data.supervised)
        self._passed_on = None if self._data and self._data.foreign else self._tokenizer
        self._published = export_metadata(config, source, self._passed_on, program.network.dtype.name, chats=chats)
        if self._loader:
            self._loader.look_ahead(self._samples)

    def _recover(self, store: Store) -> TrainState:
        return recover(store, self.config, self._group, self._journal, self._resume)

    def _resume(self, checkpoint: Checkpoint) -> TrainState:
        resume.check_resume(checkpoint, self.config, self._data.record if self._data else None)
        if self._program.own_optimizer:
            require_no_jump(checkpoint, self.config)
        self.steps_done, self._samples, self._tokens, self._first_sample = resume.counters(checkpoint, resumes=True)
        if self._data:
            resume.go_on_in(self._data, checkpoint)
        _log.info("resuming from %s", checkpoint.path)
        state, has_scales = resume.restored_state(checkpoint, self._program)
        self._rehearsals *= not has_scales
        return state

    def _start(self, source: SavedModel | None) -> TrainState:
        network, seed = self._program.network, self.config.train.seed
        encoder = self.config.checkpoint.vision_from
        if source is None and encoder is None:
            return self._program.state_manager.start(network.initialize(seed))
        _log.info(
            "starting from the weights of %s", " and ".join(str(x) for x in (source and source.path, encoder) if x)
        )
        takes_over = self.config.checkpoint.take_over != "weights"
        if takes_over:
            self.steps_done, self._samples, self._tokens, self._first_sample = resume.counters(source, resumes=False)
        if source and self._data and self._tokenizer:
            follow_origin(self._data, self.config, source, self._tokenizer, self._samples)
        if source is None or not takes_over:
            vit = open_vit(encoder).weights(self.config.model) if encoder else None
            weights = start_from(source, self.config.model, network, seed, completes=True, vit=vit)
            return self._program.state_manager.start(weights)
        return resume.warm_start(source, self._program)

    def step(self) -> dict[str, Any]:
        """Starts a step. All its results but `step`, `lr` and `tokens` are JAX arrays: reading them waits for it."""
        if self._store:
            self._store.begin()
        self._pass_skipped_steps()
        config, timers = self.config, watchdog().timers
        rows = schedules.batch_size(config.train, self._samples)
        clock = self._samples, config.train.batch_size, self._total_samples
        lr, decay = schedules.learning_rate(config.optimizer, *clock), schedules.weight_decay(config.optimizer, *clock)
        scalars = Scalars(np.uint32(self.steps_done), np.int32(self._microbatches()), np.float32(lr), np.float32(decay))
        if own := config.optimizer.of_embeddings:
            scalars = scalars._replace(embedding_lr=np.float32(schedules.learning_rate(own, *clock)))

        def run(limit: float = math.inf, *, rehearsal: bool = False) -> Arrays:
            given = scalars._replace(
                limit=np.float32(limit) if self._rerun else None,
                rehearsal=np.bool_(rehearsal) if self._program.rehearses else None,
            )
            self._group.count()
            self._state, metrics = step(self._state, inputs, given)
            return metrics

        with self._step_deadline():
            with timers("data"):
                inputs = self._next_inputs(rows)
            step = self._compiled()
            with timers("device"), uninterrupted():  # The step consumes the state that it is given.
                while self._rehearsals:
                    jax.block_until_ready(run(rehearsal=True))
                    self._rehearsals -= 1
                metrics = self._rerun(self.steps_done + 1, run) if self._rerun else run()
                self._advance()
                # One step runs while the next is prepared. An unbounded queue can deadlock simulated devices.
                previous, self._in_flight = self._in_flight, metrics
                jax.block_until_ready(previous)
        before, self._last_step = self._last_step, time.monotonic()
        self._longest_step = max(self._longest_step, before and self._last_step - before)
        return {
            "step": self.steps_done,
            **metrics,
            "lr": lr if self._program.own_optimizer else None,
            "tokens": self._tokens,
        }

    def _advance(self) -> None:
        rows = schedules.batch_size(self.config.train, self._samples)
        self.steps_done += 1
        self._samples += rows
        self._tokens += rows * self.config.train.seq_len

    def _pass_skipped_steps(self) -> None:
        while covers(self.config.train.skip_steps, self.steps_done + 1):
            if self._batches:
                next(self._batches, None)
            self._advance()

    def _step_deadline(self) -> contextlib.AbstractContextManager[None]:
        """A call waits for the step before its own, so the second one may still meet the first step's set-up."""
        what, given = f"step {self.steps_done + 1}", self.config.cluster.step_seconds
        if not self._longest_step:
            return watchdog().expect(what, self._wait_seconds)
        seconds = given or max(300, round(10 * self._longest_step))
        return watchdog().expect(what, seconds, "cluster.step_seconds", listens=True)

    @contextlib.contextmanager
    def _saving(self, what: str) -> Iterator[None]:
        with watchdog().expect(what, self._wait_seconds, listens=True), watchdog().timers("save"):
            yield

    def evaluate(self, batches: Iterable[Any] | None = None) -> float:
        """The mean loss of the live targets, in these batches or in the validation data."""
        config = self.config
        if batches is None:
            if self._data is None or not self._data.validates:
                raise InputError("There is no validation data: pass batches, or set data.validation_fraction.")
            batches = self._data.validation(self.steps_done)
        total = live = 0.0
        step = self._compiler.evaluate
        with watchdog().timers("evaluate"):
            for number, given in enumerate(batches):
                batch = validate_and_fill_batch(given, config, None)
                if number == 0:
                    self._compare(batch)
                for first in range(0, len(batch["tokens"]), config.train.batch_size):
                    part = {name: x[first : first + config.train.batch_size] for name, x in batch.items()}
                    with watchdog().expect("the evaluation", self._wait_seconds, listens=True):
                        self._group.count()
                        total += float(step(self._state.weights, self._program.place(part)))
                live += float(batch["loss_mask"].sum(dtype=np.float64))
        if not live:
            raise InputError("There is no target to evaluate: the batches are empty, or wholly masked.")
        return total / live

    def save(self) -> None:
        """Writes a checkpoint to `out`."""
        self._save(wait=True)

    def _save(self, *, wait: bool) -> None:
        """Whoever does not wait must do so before the program ends: Python then starts no more threads."""
        if self._store is None or self._out is None:
            raise InputError("This trainer has nowhere to save: pass out= when you make it.")
        self._store.begin()  # Refuses if another job has saved here, whose config must stay.
        if self._group.rank == 0:
            with run_lock(self._out, self._group):
                write_config(self._out, self.config)
        record = {
            "step": self.steps_done,
            "samples": self._samples,
            "tokens": self._tokens,
            "first_sample": self._first_sample,
            "config": self.config.model_dump(mode="json"),
            "tokenizer": self._passed_on.description if self._passed_on else None,
            "published": dataclasses.asdict(self._published),
            "data": self._data.record_after(self._samples) if self._data else None,
        }
        with self._saving(f"the save of step {self.steps_done}"):
            self._store.save(self._program.state_manager.to_save(self._state), self._program.network.slots, record)
        if wait:
            self._wait_for_save()

    def _wait_for_save(self, *, if_done: bool = False) -> None:
        if self._store:
            with self._saving("the save"):
                self._store.wait(if_done=if_done)

    @property
    def model(self) -> Model:
        """The model with a copy of the current weights."""
        stored, network = self._program.network, self._program.unstaged
        weights = self._program.state_manager.masters(self._state)
        copy = jax.tree.map(jnp.copy, weights) if stored is network else stored.restacked(weights, network)
        return Model(self.config, network, copy)

    def _release(self) -> None:
        """Frees the devices' memory, which a traceback that a notebook keeps would otherwise hold."""
        del self._state

    def _next_inputs(self, rows: int) -> Arrays:
        if self._loader:
            return self._loader.take(self._samples)
        assert self._batches is not None
        try:
            batch = validate_and_fill_batch(next(self._batches), self.config, rows)
        except StopIteration:
            raise InputError(
                f"The batches ran out after step {self.steps_done}: give more, or take fewer steps."
            ) from None
        if not self._last_step or self.steps_done % 100 == 0:
            self._compare(batch)
        return self._program.place(batch)

    def _compare(self, batch: Batch) -> None:
        """Otherwise one stage's tokens could meet another's labels."""
        if self._group.size > 1:
            sums = {f"the checksum of the batch's {name}": checksum(x) for name, x in batch.items()}
            self._group.assert_same("the reading of a batch", sums, "Give every process the same whole batches.")

    def _microbatches(self) -> int:
        return schedules.batch_size(self.config.train, self._samples) // (self._program.micro * self._program.ranks)

    def _compiled(self) -> jax.stages.Compiled:
        return self._compiler.train(self._microbatches())
