"""Completes prompts with the weights that are being trained, in inference engines on the trainer's own devices.

The devices are divided into *replicas* of `grpo.tensor`, each with an engine and a whole copy of the weights in the
compute dtype. Copies and KV caches exist only while sampling, when the train step's activations do not.
Array names end in their dimensions: N completions, S positions, L MoE layers and K a token's experts.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from mxla.cluster.devices import memory_limit
from mxla.cluster.process_group import ProcessGroup
from mxla.config import Config
from mxla.config.machine import ParallelConfig
from mxla.config.post_training import MOST_ROLLOUT_SLOTS
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.inference.building import fitted_to_memory, kernels_for, limits_for
from mxla.inference.engine import Engine
from mxla.inference.requests import Finish, Request
from mxla.inference.running import RunningRequest
from mxla.inference.step import DecodeStep
from mxla.runtime.blocks import Arrays
from mxla.runtime.restacking import Restacker
from mxla.runtime.scanned_model import ScannedModel
from mxla.runtime.sharded_model import device_bytes
from mxla.sharding.layout import make_mesh
from mxla.sharding.sizes import engine_tensor
from mxla.training.objectives.grpo import routes_shape
from mxla.training.train_step import TrainStep, build_sharded_models

type _Results = dict[RunningRequest, tuple[list[float], Finish | None]]  # Log probabilities, and the end.

_log = logging.getLogger(__name__)


class Completions(NamedTuple):
    """The sampled sequences, each with its prompt, padded to `train.seq_len` inputs and one last token."""

    tokens_NS: np.ndarray
    lengths_N: np.ndarray  # 0 if the model's activations were not finite.
    logprobs_NS: np.ndarray  # Of each new token, at the position before it, under the distribution that it came from.
    has_ended_N: np.ndarray  # False for one that was cut off at its most tokens.
    routes_NSLK: np.ndarray  # -1 where unknown. A dense model has no L and K.


class EnginePlan:
    """The layout and the steps of a train step's engines. It holds no weights, and needs no real device."""

    def __init__(self, train_step: TrainStep, limit: float | None = None) -> None:
        """`limit` is the bytes of a device's memory, for devices that are only described."""
        self._train_step = train_step
        self._devices = list(train_step.mesh.devices.flat)
        limit = limit or memory_limit(train_step.mesh.local_devices)
        self._available = limit - device_bytes(train_step.abstract_state)
        self.tensor = engine_tensor(train_step.config, len(self._devices), limit, self._weight_bytes)
        self.replicas = len(self._devices) // self.tensor
        self.config, first = self._model(0, self.tensor)
        self.models = {  # Those in which this process has a device.
            replica: self._model(replica, self.tensor)[1] if replica else first
            for replica in range(self.replicas)
            if any(x.process_index == jax.process_index() for x in self._devices_of(replica, self.tensor))
        }
        # The weights' specs do not name the first axis, so each replica gets all of them.
        grid = np.reshape(self._devices, (self.replicas, *first.mesh.devices.shape))
        mesh = Mesh(grid, ("replica", *first.mesh.axis_names), (AxisType.Explicit,) * grid.ndim)
        self.copy = Restacker(train_step.sharded_model.param_specs, train_step.mesh, first.param_specs, mesh)

    def _devices_of(self, replica: int, tensor: int) -> list[jax.Device]:
        return self._devices[replica * tensor : (replica + 1) * tensor]

    def _model(self, replica: int, tensor: int) -> tuple[Config, ScannedModel]:
        parallel = ParallelConfig(data=1, tensor=tensor).model_dump()
        settings = {"parallel": parallel, "train.scan_layers": False, "offload.activations": (), "stages": ()}
        config = self._train_step.config.override(settings)
        layout, mesh = make_mesh(config, self._devices_of(replica, tensor))
        return config, build_sharded_models(config, layout, mesh, self._train_step.target, trains=False)[0]

    def _weight_bytes(self, tensor: int) -> int:
        return device_bytes(self._model(0, tensor)[1].abstract())

    def decode_steps(self, *, trial: bool) -> dict[int, DecodeStep]:
        """Returns the step of each of `models`, with as large a KV cache as fits beside the train state."""
        config = self.config
        model = next(iter(self.models.values()))
        kernels = kernels_for(config, model, trial=trial)
        group = config.grpo.group_size
        slots = min(-(-config.train.batch_size // group // self.replicas) * group, MOST_ROLLOUT_SLOTS)
        limits = limits_for(config, kernels.target, config.train.seq_len, slots)
        try:
            limits = fitted_to_memory(limits, [DecodeStep(model, kernels, limits)], None, available=self._available)
        except InputError as error:
            raise InputError(str(error).replace("parallel.tensor", "grpo.tensor")) from None
        if limits.length < config.train.seq_len:
            raise InputError(f"The KV cache has room for only {limits.length} tokens: raise grpo.tensor.")
        routes = bool(routes_shape(config))
        return {replica: DecodeStep(model, kernels, limits, routes=routes) for replica, model in self.models.items()}


class Sampler:
    """The engines of this process. Every process must make the same calls, and gets all completions."""

    def __init__(self, train_step: TrainStep, tokenizer: Tokenizer, group: ProcessGroup) -> None:
        self._plan = plan = EnginePlan(train_step)
        self._steps = plan.decode_steps(trial=group.size == 1)
        self._config = train_step.config
        self._gpu = train_step.target.gpu
        self._tokenizer = tokenizer
        self._group = group
        self.engines: dict[int, Engine] = {}  # By replica.
        limits = next(iter(self._steps.values())).limits
        text = "rollouts: engines %d, each with grpo.tensor=%d, %d slots and %s cached tokens"
        _log.info(text, plan.replicas, plan.tensor, limits.slots, f"{limits.pages * limits.page:,}")

    def hand_over(self, weights: Arrays) -> None:
        """Copies the trainer's weights to the engines, from device to device. Only the first call compiles."""
        copies = self._plan.copy(weights)
        shards = {key: {x.device: x.data for x in copies.pop(key).addressable_shards} for key in list(copies)}
        for replica, step in self._steps.items():
            own: Arrays = {
                key: jax.make_array_from_single_device_arrays(
                    like.shape, like.sharding, [shards[key].pop(x) for x in step.sharded_model.mesh.local_devices]
                )
                for key, like in step.sharded_model.abstract().items()
            }
            if replica in self.engines:
                self.engines[replica].wake(own)
            else:
                self.engines[replica] = Engine(step, own, self._tokenizer, ahead=self._gpu)

    def complete(self, weights: Arrays, groups: Sequence[Sequence[Request]]) -> Completions:
        """Samples all requests, in order. Those of a group share their prompt, and so go to one engine."""
        size = len(groups[0])
        replicas = self._plan.replicas
        self.hand_over(weights)
        running = {
            index * size + place: self.engines[index % replicas].add(request)
            for index, requests in enumerate(groups)
            if index % replicas in self.engines
            for place, request in enumerate(requests)
        }
        results: _Results = {}
        try:
            while busy := [engine for engine in self.engines.values() if engine.busy]:
                for engine in busy:  # On GPUs a step only launches, so all engines work at once.
                    for request, delta in engine.step():
                        logprobs, _ = results.get(request, ([], None))
                        logprobs += [token.sampled_logprob for token in delta.tokens]
                        results[request] = logprobs, delta.finish
        except BaseException:  # Such as Ctrl-C in a notebook. The next call starts afresh.
            self.engines = {}
            raise
        for engine in self.engines.values():
            engine.sleep()

        # Every process has the same number of rows, as an all-gather needs. Unused ones have the index -1.
        rows = len(groups) * size if self._group.size == 1 else -(-len(groups) // replicas) * size * len(self.engines)
        indices = np.array([*running, *[-1] * (rows - len(running))], np.int32)
        own = self._as_arrays(list(running.values()), results, rows, size)
        if self._group.size > 1:
            indices, own = multihost_utils.process_allgather((indices, own), tiled=True)
        known, places = np.unique(indices, return_index=True)
        return Completions(*(array[places[known >= 0]] for array in own))

    def _as_arrays(self, requests: Sequence[RunningRequest], results: _Results, rows: int, size: int) -> Completions:
        seq_len = self._config.train.seq_len
        arrays = Completions(
            tokens_NS=np.zeros((rows, seq_len + 1), np.int32),
            lengths_N=np.zeros(rows, np.int32),
            logprobs_NS=np.zeros((rows, seq_len), np.float32),
            has_ended_N=np.zeros(rows, bool),
            routes_NSLK=np.full((rows, seq_len, *routes_shape(self._config)), -1, np.int16),
        )
        for row, request in enumerate(requests):
            logprobs, finish = results[request]
            length = len(request.tokens)
            arrays.tokens_NS[row, :length] = request.tokens
            arrays.lengths_N[row] = length if finish != "error" else 0
            arrays.logprobs_NS[row, length - 1 - len(logprobs) : length - 1] = logprobs
            arrays.has_ended_N[row] = finish == "stop"
            for start, routes in request.routes:
                arrays.routes_NSLK[row, start : start + len(routes)] = routes
        for first in range(0, len(requests), size):  # Only one request of a group may have computed its prompt.
            group_NSLK = arrays.routes_NSLK[first : first + size, : len(requests[first].request.prompt)]
            computed_SLK = np.take_along_axis(group_NSLK, (group_NSLK >= 0).argmax(axis=0)[None], axis=0)
            np.copyto(group_NSLK, computed_SLK, where=group_NSLK < 0)
        return arrays
