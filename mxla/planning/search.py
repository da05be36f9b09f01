"""Tries the parallel layouts of a number of GPUs, and ranks them by their estimated memory and speed.

`mxla plan` and a run that chooses its own layout both use this. Nothing is built or compiled. A *layout* is a choice of
the parallel sizes, and a `PerDeviceShapes` is one GPU's part of the model under one layout: its weights, pipeline
stages, tokens and kernels. A setting is *fixed* if the user gave it, and the search then leaves it alone.

`parallel.pipeline_chunks` is the number of virtual stages on each pipeline rank. The data-parallel *replicas* are
`parallel.data` x `parallel.fsdp`, and `parallel.expert` regroups the same GPUs, so it adds none.
"""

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
from mxla.config.blocks.layers import distinct_specs
from mxla.config.families import FAMILY_NAMES
from mxla.config.machine import ParallelConfig
from mxla.config.training import SAVED_ACTIVATIONS
from mxla.errors import InputError
from mxla.kernels.target import Target
from mxla.planning.memory import host_memory, memory_by_part
from mxla.planning.per_device import PerDeviceShapes
from mxla.planning.post_training import with_engine_tensor
from mxla.planning.shapes import Shapes
from mxla.planning.speed import StepTime, step_time
from mxla.runtime.pipeline.split import split_layers
from mxla.sharding.layout import make_layout
from mxla.sharding.sizes import check_model, micro_batch_size

_MEMORY_MARGIN = 1.05  # An estimate fits only with this much to spare.
# The next four bound only what the search tries. A fixed setting may exceed them.
_MAX_STAGES = 64  # Virtual stages included.
_MAX_PIPELINED_LAYERS = 256  # No pipeline is tried for a deeper model.
_MIN_CONTEXT_TOKENS = 4096  # The fewest tokens of a sequence that a context-parallel rank is given.
_MAX_MICROBATCH_TOKENS = 2**16  # The most tokens of a microbatch on one context-parallel rank.

_AXES = ("data", "fsdp", "tensor", "context", "pipeline", "pipeline_chunks", "expert")
SEARCHED_SETTINGS = (*(f"parallel.{name}" for name in _AXES), "train.micro_batch_size", "train.recompute")
# The fields of `parallel` that decide how many layers each stage gets. It must list all that `split_layers` reads,
# since `Search._split` leaves the others at their defaults.
_SPLIT_FIELDS = (
    "pipeline",
    "pipeline_chunks",
    "pipeline_split",
    "first_stage_layers",
    "last_stage_layers",
    "stage_layers",
)


class Estimate(NamedTuple):
    """One layout, and what a step would cost on each of its GPUs."""

    settings: dict[str, Any]  # The overrides that choose the layout.
    memory: dict[str, float]  # GiB on the GPU, by part, such as weights or activations.
    host_gib: float
    time: StepTime  # Seconds of compute, exposed communication and pipeline bubble.
    fits: bool
    kernels: dict[str, str]  # The backend of each operation.

    @property
    def memory_gib(self) -> float:
        return sum(self.memory.values())


class _Footprint(NamedTuple):
    """The memory that a step needs of one GPU and of its host, and whether both have it."""

    memory: dict[str, float]
    host_gib: float
    fits: bool


def search_defaults(fixed: Collection[str]) -> dict[str, Any]:
    """Returns settings to lay over a preset before a search: no recomputation, unless `fixed` names that setting.

    Only activations that are kept can be offloaded, so the preset's recomputation could make the config invalid.
    """
    return {} if "train.recompute" in fixed else {"train.recompute": "none"}


class Search:
    """A search over `SEARCHED_SETTINGS` for one model and type of GPU. Those named in `fixed` keep their values."""

    def __init__(self, config: Config, gpu: Gpu, fixed: Collection[str]) -> None:
        if encoder_spec(config.model):  # The estimates know only a single stack of layers.
            name = FAMILY_NAMES[config.model.family]
            raise InputError(f"The planner knows decoders and BERT, and this is {name}: set the layout by hand.")
        if config.model.has_custom_blocks:
            raise InputError("The planner cannot estimate a block of your own: set the layout by hand.")
        self.config = config
        self.gpu = gpu
        self.fixed = fixed
        self.target = Target.planned(gpu, deterministic=config.train.deterministic)
        self.shapes = Shapes(config.model, config.train.seq_len)
        self._cached_split = functools.cache(self._split)
        # An MoE's auxiliary loss and Megatron's average are defined on a microbatch, so its size must not change.
        self._loss_depends_on_microbatch = bool(config.model.moe) or config.train.loss_average == "microbatch"
        if config.train.loss_average == "microbatch" and not config.train.micro_batch_size:
            raise InputError(
                "With train.loss_average=microbatch the layout would change the loss: set train.micro_batch_size."
            )

    def ranked(self, gpus: int) -> list[Estimate]:
        """Returns the layouts that fit, fastest first, and then the others, smallest first.

        Each layout appears once, with its best microbatch size and recomputation.
        """
        estimates = []
        errors: list[InputError] = []
        for per_device in self._valid_layouts(gpus, errors):
            with _collecting(errors):
                estimates.append(min(self._estimates(per_device), key=_sort_key))
        if not estimates:
            why = errors[0] if errors else "no product of the axes is that number"
            raise InputError(f"No layout suits {gpus} x {self.gpu.name} with these settings. For the plainest: {why}")
        return sorted(estimates, key=_sort_key)

    def fewest_gpus(self, above: int) -> int | None:
        """Returns the smallest number of GPUs over `above` on which some layout fits, or None if 16,384 are too few.

        It tries any number within one node, whole nodes up to 64 GPUs, and from there 2^n and 3 x 2^n.
        """
        counts = {2**n for n in range(15)} | {3 * 2**n for n in range(3, 13)} | {*range(1, NODE), 40, 56}
        for gpus in sorted(counts):
            holds_16_bit_weights = gpus * self.gpu.memory_gib * 2**30 > 2 * self.shapes.parameters
            if gpus > above and holds_16_bit_weights and self._any_layout_fits(gpus):
                return gpus
        return None

    def _any_layout_fits(self, gpus: int) -> bool:
        """Returns whether some layout fits with its smallest microbatch and the most recomputation."""
        for per_device in self._valid_layouts(gpus, errors=[]):
            with _collecting(errors=[]):
                smallest = self._micro_batch_sizes(per_device)[0]
                if self._footprint(per_device, smallest, self._recompute_options()[-1]).fits:
                    return True
        return False

    def _footprint(self, per_device: PerDeviceShapes, micro_batch_size: int, recompute: str) -> _Footprint:
        memory = memory_by_part(per_device, micro_batch_size, recompute)
        host_gib = host_memory(per_device, micro_batch_size, recompute)
        fits = sum(memory.values()) * _MEMORY_MARGIN <= self.gpu.budget_gib and host_gib <= HOST_GIB
        return _Footprint(memory, host_gib, fits)

    def _fixed_size(self, axis: str) -> int | None:
        """Returns the value of a field of `parallel` if the user has fixed it."""
        return getattr(self.config.parallel, axis) if f"parallel.{axis}" in self.fixed else None

    def _unless_fixed(self, axis: str, options: Sequence[int]) -> Sequence[int]:
        """Returns the values to try for a field of `parallel`: the user's alone if there is one, or else `options`."""
        size = self._fixed_size(axis)
        return [size] if size else options

    def _fsdp_options(self, replicas: int, tensor: int, pipeline: int) -> list[int]:
        """Returns the FSDP sizes worth trying for so many data-parallel replicas."""
        model = self.config.model
        if data := self._fixed_size("data"):
            options = {max(replicas // data, 1)}
        elif pipeline > 1:  # In a pipeline, FSDP would gather the weights again for every microbatch.
            options = {1}
        else:
            # Try no FSDP, and FSDP over all replicas. Between them, try the largest size within one node, the largest
            # that divides the GPUs of eight usual nodes, and the largest that divides the hidden size.
            limits = (self.gpu.node // tensor or 1, 8 * NODE, model.width)
            options = {1, replicas} | {math.gcd(replicas, limit) for limit in limits}
        # FSDP must divide a dimension of every matrix.
        divisible = model.width
        for spec in distinct_specs(model):
            divisible = math.gcd(divisible, *spec.fsdp_sizes())
        return sorted(size for size in options if divisible % size == 0)

    def _candidate_axes(self, gpus: int) -> Iterator[dict[str, int]]:
        """Yields the combinations of parallel sizes to try, the plainest first. Some may be invalid."""
        model = self.config.model
        max_pipeline = min(model.layers, _MAX_STAGES // 2) if model.layers <= _MAX_PIPELINED_LAYERS else 1
        max_context = max(self.shapes.length // _MIN_CONTEXT_TOKENS, 1)
        for tensor, context, pipeline in itertools.product(
            self._unless_fixed("tensor", _divisors(math.gcd(gpus, self.gpu.node))),
            self._unless_fixed("context", _divisors(gpus, max_context)),
            self._unless_fixed("pipeline", _divisors(gpus, max_pipeline)),
        ):
            replicas = max(gpus // (tensor * context * pipeline), 1)
            chunk_options = [1]
            if pipeline > 1:
                chunk_options += [chunks for chunks in (2, 4) if chunks * pipeline <= _MAX_STAGES]
            expert_options = _divisors(math.gcd(model.moe.experts, gpus // pipeline)) if model.moe else [1]
            for fsdp, chunks, expert in itertools.product(
                self._unless_fixed("fsdp", self._fsdp_options(replicas, tensor, pipeline)),
                self._unless_fixed("pipeline_chunks", chunk_options),
                self._unless_fixed("expert", expert_options),
            ):
                yield {
                    "data": self._fixed_size("data") or max(replicas // fsdp, 1),
                    "fsdp": fsdp,
                    "tensor": tensor,
                    "context": context,
                    "pipeline": pipeline,
                    "pipeline_chunks": chunks,
                    "expert": expert,
                }

    def _valid_layouts(self, gpus: int, errors: list[InputError]) -> Iterator[PerDeviceShapes]:
        """Yields each candidate that passes a real run's checks, and appends the others' errors to `errors`."""
        try:
            whole = with_engine_tensor(self.config, self.shapes, gpus, self.gpu)
        except InputError as error:
            errors.append(error)
            return
        base = self.config.parallel.model_dump()
        for axes in self._candidate_axes(gpus):
            with _collecting(errors):
                parallel = ParallelConfig.model_validate(base | axes)
                config = whole.model_copy(update={"parallel": parallel})
                layout = make_layout(config, gpus, self.target, host_gpus=self.gpu.node)
                micro_batch_size(self._with_smallest_microbatch(config), layout)  # Raises if the batch does not divide.
                check_model(config.model, layout)
                split = self._cached_split(tuple(getattr(parallel, name) for name in _SPLIT_FIELDS))
                yield PerDeviceShapes(config, self.shapes, layout, split, self.target)

    def _split(self, values: tuple[Any, ...]) -> tuple[int, ...]:
        """Returns the number of layers in each stage, for these values of `_SPLIT_FIELDS`."""
        parallel = ParallelConfig(**dict(zip(_SPLIT_FIELDS, values, strict=True)))
        if parallel.pipeline == 1:
            return (len(self.shapes.layers),)
        layer_flops, head_flops = self.shapes.costs
        return tuple(split_layers(parallel, layer_flops, head_flops))

    def _smallest_microbatch(self) -> int | None:
        """Returns the smallest `train.micro_batch_size` to try. With None the layout decides, as in a run."""
        configured = self.config.train.micro_batch_size
        if "train.micro_batch_size" in self.fixed:
            return configured
        if self._loss_depends_on_microbatch:
            return configured or 1
        return 1

    def _with_smallest_microbatch(self, config: Config) -> Config:
        train = config.train.model_copy(update={"micro_batch_size": self._smallest_microbatch()})
        return config.model_copy(update={"train": train})

    def _micro_batch_sizes(self, per_device: PerDeviceShapes) -> list[int]:
        """Returns the microbatch sizes to try, in rising order: the powers of two, and the largest that is possible."""
        smallest = micro_batch_size(self._with_smallest_microbatch(per_device.config), per_device.layout)
        if "train.micro_batch_size" in self.fixed or self._loss_depends_on_microbatch:
            return [smallest]
        train = self.config.train
        batch = train.batch_size
        if train.rampup:  # The microbatch must divide every batch of the ramp.
            batch = math.gcd(batch, *train.rampup.units.values())
        largest = max(_MAX_MICROBATCH_TOKENS / per_device.tokens(1), 1)  # `tokens(1)` is a GPU's part of one sequence.
        sizes = _divisors(batch // per_device.data_parallel_size, at_most=largest)
        return [size for size in sizes if size.bit_count() == 1 or size == sizes[-1]]

    def _recompute_options(self) -> list[str]:
        """Returns the values of `train.recompute` to try, from the least recomputation to the most."""
        if "train.recompute" in self.fixed:
            return [self.config.train.recompute]
        # `SAVED_ACTIVATIONS` maps each value to what it keeps, the most first. Only what is kept can be offloaded.
        offloaded = set(self.config.offload.activations)
        return [name for name, kept in SAVED_ACTIVATIONS.items() if offloaded <= set(kept)]

    def _parallel_settings(self, per_device: PerDeviceShapes) -> dict[str, Any]:
        """Returns the overrides that replace the config's own layout with this one."""
        parallel = per_device.config.parallel
        names = ["data", "fsdp", "tensor", "context", "pipeline"]
        if parallel.pipeline_chunks > 1 or self.config.parallel.pipeline_chunks > 1:
            names.append("pipeline_chunks")
        if per_device.layout.has_experts:
            names.append("expert")
        return {f"parallel.{name}": getattr(parallel, name) for name in names}

    def _estimates(self, per_device: PerDeviceShapes) -> Iterator[Estimate]:
        """Yields an estimate for each microbatch size, with the least recomputation that fits.

        It stops after the first size that does not fit even with the most recomputation.
        """
        for size in self._micro_batch_sizes(per_device):
            for recompute in self._recompute_options():
                footprint = self._footprint(per_device, size, recompute)
                if footprint.fits:
                    break
            settings = self._parallel_settings(per_device)
            settings["train.micro_batch_size"] = None if self._smallest_microbatch() is None else size
            settings["train.recompute"] = recompute
            time = step_time(per_device, self.gpu, size, recompute)
            yield Estimate(settings, footprint.memory, footprint.host_gib, time, footprint.fits, per_device.kernels)
            if not footprint.fits:
                return


def estimate_own_layout(config: Config, gpus: int, gpu: Gpu) -> Estimate:
    """Estimates the layout that the config has, without searching for a better one."""
    return Search(config, gpu, fixed=SEARCHED_SETTINGS).ranked(gpus)[0]


def _divisors(number: int, at_most: float = math.inf) -> list[int]:
    return [divisor for divisor in range(1, int(min(number, at_most)) + 1) if number % divisor == 0]


def _sort_key(estimate: Estimate) -> tuple[int, float]:
    """Orders the estimates that fit by their time, and after them the others by their memory."""
    if estimate.fits:
        return 0, sum(estimate.time)
    return 1, estimate.memory_gib


@contextlib.contextmanager
def _collecting(errors: list[InputError]) -> Iterator[None]:
    """Appends the error of an invalid layout to `errors` instead of raising it."""
    try:
        yield
    except pydantic.ValidationError as error:
        errors.append(InputError(f"parallel: {error.errors()[0]['msg'].removeprefix('Value error, ')}"))
    except InputError as error:
        errors.append(error)
