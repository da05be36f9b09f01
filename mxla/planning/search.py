"""Tries the layouts of so many GPUs, and ranks them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import pydantic

from mxla.cluster.gpus import HOST_GIB, NODE, Gpu
from mxla.config import Config
from mxla.config.blocks.encoder import encoder_spec
from mxla.config.families import NAMES
from mxla.config.machine import ParallelConfig
from mxla.config.training import KEPT
from mxla.errors import InputError
from mxla.kernels.target import Target
from mxla.planning.memory import host_memory, memory_by_part
from mxla.planning.per_device import PerDeviceShapes
from mxla.planning.shapes import Shapes
from mxla.planning.speed import Time, step_time
from mxla.runtime.pipeline.split import split_layers
from mxla.sharding.layout import make_layout
from mxla.sharding.sizes import check_model, micro_batch_size

MARGIN = 1.05  # An estimate fits only with this much to spare.
_MOST_STAGES, _MOST_STAGED_LAYERS, _FEWEST_TOKENS, _MOST_TOKENS = 64, 256, 4096, 2**16
_AXES = ("data", "fsdp", "tensor", "context", "pipeline", "pipeline_chunks", "expert")
CHOSEN = (*(f"parallel.{name}" for name in _AXES), "train.micro_batch_size", "train.recompute")
_OF_THE_SPLIT = (
    "pipeline",
    "pipeline_chunks",
    "pipeline_split",
    "first_stage_layers",
    "last_stage_layers",
    "stage_layers",
)


class Estimate(NamedTuple):
    settings: dict[str, Any]
    memory: dict[str, float]
    host: float
    time: Time
    fits: bool
    kernels: dict[str, str]


def _divisors(number: int, most: float = math.inf) -> list[int]:
    return [n for n in range(1, int(min(number, most)) + 1) if number % n == 0]


def unchosen(held: Collection[str]) -> dict[str, Any]:
    """Settings to lay over a preset before a search, since its own recomputation could rule out offloading."""
    return {} if "train.recompute" in held else {"train.recompute": "none"}


class Search:
    """The settings that are named in `held` stay as the config has them."""

    def __init__(self, config: Config, gpu: Gpu, held: Collection[str]) -> None:
        if encoder_spec(config.model):
            name = NAMES[config.model.family]
            raise InputError(f"The planner knows decoders and BERT, and this is {name}: set the layout by hand.")
        if config.model.has_custom_blocks:
            raise InputError("The planner cannot estimate a block of your own: set the layout by hand.")
        self.config, self.gpu, self.held = config, gpu, held
        self.target = Target.planned(gpu, deterministic=config.train.deterministic)
        self.shapes = Shapes(config.model, config.train.seq_len)
        self._split = functools.cache(self._split_layers)
        # These define their loss on a microbatch.
        self._keeps_micro = config.model.moe or config.train.loss_average == "microbatch"
        if config.train.loss_average == "microbatch" and not config.train.micro_batch_size:
            raise InputError(
                "With train.loss_average=microbatch the layout would change the loss: set train.micro_batch_size."
            )

    def ranked(self, count: int) -> list[Estimate]:
        """Those that fit, fastest first, and then the others, smallest first. Each has its best microbatch."""
        found, refusals = [], list[InputError]()
        for share in self._shares(count, refusals):
            with _noting(refusals):
                found.append(min(self._estimates(share), key=_rank))
        if not found:
            why = refusals[0] if refusals else "no product of the axes is that number"
            raise InputError(f"No layout suits {count} x {self.gpu.name} with these settings. For the plainest: {why}")
        return sorted(found, key=_rank)

    def fewest_gpus(self, above: int) -> int | None:
        """Of any number in one node, of whole nodes up to 64 GPUs, and from there of 2^n and 3 x 2^n."""
        counts = {2**n for n in range(15)} | {3 * 2**n for n in range(3, 13)} | {*range(1, NODE), 40, 56}
        for count in sorted(
            n for n in counts if n > above and n * self.gpu.memory_gib * 2**30 > 2 * self.shapes.parameters
        ):
            for share in self._shares(count, []):
                with _noting([]):
                    if self._needs(share, self._micros(share)[0], self._recomputes()[-1])[2]:
                        return count
        return None

    def _needs(self, share: PerDeviceShapes, micro: int, recompute: str) -> tuple[dict[str, float], float, bool]:
        """Of the GPU's memory and of the host's, and whether they have it."""
        memory, host = memory_by_part(share, micro, recompute), host_memory(share, micro, recompute)
        return memory, host, sum(memory.values()) * MARGIN <= self.gpu.budget_gib and host <= HOST_GIB

    def _options(self, name: str, options: Sequence[int]) -> Sequence[int]:
        given = getattr(self.config.parallel, name)
        return [given] if f"parallel.{name}" in self.held and given else options

    def _axes(self, count: int) -> Iterator[dict[str, int]]:
        model, options, node = self.config.model, self._options, self.gpu.node
        staged = min(model.layers, _MOST_STAGES // 2) if model.layers <= _MOST_STAGED_LAYERS else 1
        for tensor, context, pipeline in itertools.product(
            options("tensor", _divisors(math.gcd(count, node))),
            options("context", _divisors(count, max(self.shapes.length // _FEWEST_TOKENS, 1))),
            options("pipeline", _divisors(count, staged)),
        ):
            replicas = max(count // (tensor * context * pipeline), 1)
            sharded = {1, replicas} | {math.gcd(replicas, n) for n in (node // tensor or 1, 8 * NODE, model.width)}
            if "parallel.data" in self.held and self.config.parallel.data:
                sharded = {max(replicas // self.config.parallel.data, 1)}
            elif pipeline > 1:  # Its gathers would hide under nothing.
                sharded = {1}
            sizes = (
                [model.width, *[x for x in (model.latent.kv_rank, model.latent.q_rank) if x]]
                if model.latent
                else [model.width]
            )
            chunks = [n for n in (1, 2, 4) if n == 1 or (pipeline > 1 and n * pipeline <= _MOST_STAGES)]
            for fsdp, chunk, expert in itertools.product(
                options("fsdp", sorted(n for n in sharded if math.gcd(*sizes) % n == 0)),
                options("pipeline_chunks", chunks),
                options("expert", _divisors(math.gcd(model.moe.experts, count // pipeline)) if model.moe else [1]),
            ):
                (data,) = options("data", [max(replicas // fsdp, 1)])
                axes = {"data": data, "fsdp": fsdp, "tensor": tensor, "context": context, "pipeline": pipeline}
                yield axes | {"pipeline_chunks": chunk, "expert": expert}

    def _shares(self, count: int, refusals: list[InputError]) -> Iterator[PerDeviceShapes]:
        base = self.config.parallel.model_dump()
        for axes in self._axes(count):
            with _noting(refusals):
                parallel = ParallelConfig.model_validate(base | axes)
                config = self.config.model_copy(update={"parallel": parallel})
                layout = make_layout(config, count)
                micro_batch_size(_with_micro(config, self._least_micro()), layout)
                check_model(config.model, layout)
                split = self._split(tuple(getattr(parallel, name) for name in _OF_THE_SPLIT))
                yield PerDeviceShapes(config, self.shapes, layout, split, self.target)

    def _split_layers(self, values: tuple) -> tuple[int, ...]:
        parallel = ParallelConfig(**dict(zip(_OF_THE_SPLIT, values, strict=True)))
        return (
            tuple(split_layers(parallel, *self.shapes.costs)) if parallel.pipeline > 1 else (len(self.shapes.layers),)
        )

    def _least_micro(self) -> int | None:
        given = self.config.train.micro_batch_size
        return given if "train.micro_batch_size" in self.held else (given or 1) if self._keeps_micro else 1

    def _micros(self, share: PerDeviceShapes) -> list[int]:
        train, least = self.config.train, micro_batch_size(_with_micro(share.config, self._least_micro()), share.layout)
        if "train.micro_batch_size" in self.held or self._keeps_micro:
            return [least]
        batch = math.gcd(train.batch_size, *[train.rampup.start, train.rampup.increment] if train.rampup else [])
        options = _divisors(batch // share.ranks, max(_MOST_TOKENS / share.tokens(1), 1))
        return [n for n in options if n & (n - 1) == 0 or n == options[-1]]

    def _recomputes(self) -> list[str]:
        offloaded = set(self.config.offload.activations)
        options = [name for name, kept in KEPT.items() if offloaded <= set(kept)]
        return [self.config.train.recompute] if "train.recompute" in self.held else options

    def _estimates(self, share: PerDeviceShapes) -> Iterator[Estimate]:
        """Each microbatch with the least recomputation that fits, until one does not fit at all."""
        parallel = share.config.parallel
        names = ["data", "fsdp", "tensor", "context", "pipeline"]
        chunked = max(parallel.pipeline_chunks, self.config.parallel.pipeline_chunks) > 1
        names += ["pipeline_chunks"] * chunked + ["expert"] * share.layout.has_experts
        for micro in self._micros(share):
            for recompute in self._recomputes():
                memory, host, fits = self._needs(share, micro, recompute)
                if fits:
                    break
            settings = {f"parallel.{name}": getattr(parallel, name) for name in names}
            settings |= {"train.micro_batch_size": self._least_micro() and micro, "train.recompute": recompute}
            yield Estimate(settings, memory, host, step_time(share, self.gpu, micro, recompute), fits, share.kernels)
            if not fits:
                return


def as_it_is(config: Config, count: int, gpu: Gpu) -> Estimate:
    """Of the config's own layout."""
    return Search(config, gpu, CHOSEN).ranked(count)[0]


def _rank(estimate: Estimate) -> tuple[bool, float]:
    return not estimate.fits, sum(estimate.time if estimate.fits else estimate.memory.values())


def _with_micro(config: Config, micro: int | None) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_size": micro})})


@contextlib.contextmanager
def _noting(refusals: list[InputError]) -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        refusals.append(InputError(f"parallel: {error.errors()[0]['msg'].removeprefix('Value error, ')}"))
    except InputError as error:
        refusals.append(error)
