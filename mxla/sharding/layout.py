"""The device mesh and its axes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, PartitionSpec

from mxla.config import Config
from mxla.errors import InputError

# From the farthest devices to the nearest. `site` is the factor of `parallel.data` that crosses data centres.
SITE, PIPELINE, DATA, FSDP, CONTEXT, TENSOR = AXES = ("site", "pipeline", "data", "fsdp", "context", "tensor")
BATCH = (SITE, DATA, FSDP)
REPLICAS = (DATA, FSDP, CONTEXT)  # Weights are gathered along these, and gradients scattered.
# Experts see a stage's devices along other axes, each made of factors of the last four.
FOLDED = AXES[2:]
EXPERT, EXPERT_TENSOR = EXPERTS = ("expert", "expert_tensor")
EXPERT_DATA, EXPERT_FSDP = "expert_data", "expert_fsdp"
VISION, TILES = "vision", "tiles"  # The ViT's factor of `tensor`, and the rest of it.

type Axes = str | Sequence[str]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The size of each axis. Its collectives do nothing along an axis of size 1."""

    data: int = 1
    fsdp: int = 1
    tensor: int = 1
    sequence: bool = True
    routed: bool = False  # Whether the model has experts.
    expert: int = 1
    expert_tensor: int = 1
    dispatcher: str = "all_to_all"
    expert_buffer: float = 1.25
    site: int = 1
    pipeline: int = 1
    context: int = 1
    cp_comm_type: str | None = None  # Of attention. With None, the `context` devices all hold whole sequences.
    tensor_overlap: int = 1
    weights_first: bool = False  # In matmuls. See `tensor.weight_first`.
    vision: int = 1
    outer: "Layout | None" = None  # Of which this is the ViT's view.

    @property
    def of_vision(self) -> "Layout":
        """As the ViT's layers see the devices: `tensor` is its own factor."""
        return dataclasses.replace(self.unsplit, tensor=self.vision, outer=self)

    @property
    def unsplit(self) -> "Layout":
        """The same devices without any split of the sequence, so that any length will do."""
        return dataclasses.replace(self, sequence=False, cp_comm_type=None, tensor_overlap=1)

    @property
    def cp_size(self) -> int:
        """Into how many `context` splits a sequence."""
        return self.context if self.cp_comm_type else 1

    @functools.cached_property
    def mesh_axes(self) -> dict[str, int]:
        """`tensor/expert` is the factor of `tensor` that experts use as `expert`. They take the innermost first."""
        if self.outer:
            return self.outer.mesh_axes
        wanted, factors = {EXPERT_TENSOR: self.expert_tensor, EXPERT: self.expert}, {}
        for axis in reversed(AXES):
            left = getattr(self, axis)
            for name in wanted:
                if axis in FOLDED and (size := math.gcd(left, wanted[name])) > 1:
                    factors[f"{axis}/{name}"], left, wanted[name] = size, left // size, wanted[name] // size
            factors[axis] = left
        axes, left = {}, self.vision
        for name, size in factors.items():
            if name.startswith(TENSOR) and (own := math.gcd(size, left)) > 1:
                axes[f"{name}/{VISION}"], size, left = own, size // own, left // own
            axes[name] = size
        return dict(reversed(axes.items()))

    def active_axes(self, axes: Axes) -> tuple[str, ...]:
        """The axes of the mesh, larger than 1, that these are made of."""

        def within(axis: str, name: str) -> bool:
            if axis == TILES:
                return name.startswith(TENSOR) and not name.endswith(VISION)
            left_over = {EXPERT_DATA: (DATA, CONTEXT, TENSOR), EXPERT_FSDP: (FSDP,)}.get(axis, ())
            axis = VISION if self.outer and axis == TENSOR else axis
            return name.removesuffix(f"/{VISION}") in left_over or axis in name.split("/")

        names = [name for name, size in self.mesh_axes.items() if size > 1]
        return tuple(
            name for axis in ([axes] if isinstance(axes, str) else axes) for name in names if within(axis, name)
        )

    def size(self, axes: Axes = AXES) -> int:
        return math.prod(self.mesh_axes[name] for name in self.active_axes(axes))

    @property
    def has_resident_weights(self) -> bool:
        """Whether some weights are gathered once a step."""
        return self.size((DATA, CONTEXT)) > 1 or (self.routed and self.size(EXPERT_DATA) > 1)

    def spec(self, *dimensions: Axes) -> PartitionSpec:
        return PartitionSpec(*(self.active_axes(axes) or None for axes in dimensions))

    def index(self, *axes: str) -> Array | int:
        return lax.axis_index(self.active_axes(axes)) if self.active_axes(axes) else 0

    def all_reduce[T](self, x: T, axes: Axes) -> T:
        return lax.psum(x, self.active_axes(axes)) if self.active_axes(axes) else x

    def all_gather(self, x: Array, axes: Axes, dim: int) -> Array:
        return lax.all_gather(x, self.active_axes(axes), axis=dim, tiled=True) if self.active_axes(axes) else x

    def reduce_scatter(self, x: Array, axes: Axes, dim: int) -> Array:
        return (
            lax.psum_scatter(x, self.active_axes(axes), scatter_dimension=dim, tiled=True)
            if self.active_axes(axes)
            else x
        )


def make_mesh(config: Config, devices: Sequence[Any]) -> tuple[Layout, Mesh]:
    if len(kinds := {device.device_kind for device in devices}) > 1:
        raise InputError(f"The devices are of several kinds ({', '.join(sorted(kinds))}): use one kind.")
    gpu = devices[0].platform != "cpu"
    simulated = not gpu and devices[0].process_index == devices[-1].process_index
    layout = make_layout(config, len(devices), gpu=gpu, simulated=simulated)
    axes = layout.mesh_axes
    grid = np.reshape(devices[: layout.size()], tuple(axes.values()))
    return layout, Mesh(grid, tuple(axes), (AxisType.Explicit,) * len(axes))


def make_layout(config: Config, count: int, *, gpu: bool = False, simulated: bool = False) -> Layout:
    """Every GPU must be used. Of a CPU's simulated devices, `parallel.data` may leave some out."""
    parallel = config.parallel
    sizes = parallel.model_dump(include={PIPELINE, FSDP, CONTEXT, TENSOR})
    sites = parallel.sites if parallel.across_sites == DATA else 1
    data = parallel.data or max(count // math.prod(sizes.values()) // sites, 1) * sites
    exchange = parallel.context_exchange or ("ring" if parallel.pipeline == 1 else "all_gather")
    layout = Layout(
        data=data // sites,
        site=sites,
        vision=parallel.vision_tensor or parallel.tensor if config.model.vision else 1,
        cp_comm_type=exchange if parallel.context > 1 else None,
        **sizes | parallel.model_dump(include={"sequence", "tensor_overlap"}),
    )
    if layout.size() > count or (layout.size() < count and not (simulated and parallel.data)):
        remedy = "simulate more with JAX_NUM_CPU_DEVICES" if simulated else "start the job on as many"
        product = " x ".join(f"parallel.{name}={n}" for name, n in ({DATA: data} | sizes).items() if n > 1)
        raise InputError(
            f"{product or 'parallel.data=1'} is {layout.size()} devices, but JAX has {count}, and all must be used. "
            f"Choose sizes whose product is {count}, or {remedy}"
            + ", or hide GPUs with CUDA_VISIBLE_DEVICES" * (gpu and layout.size() < count)
            + "."
        )
    if config.model.moe:
        shards = parallel.expert_tensor or (parallel.tensor if parallel.expert == 1 else 1)
        if (folded_on := layout.size(FOLDED)) % (parallel.expert * shards):
            room = math.gcd(folded_on // math.gcd(folded_on, shards), config.model.moe.experts)
            name, room = ("expert_tensor", folded_on) if folded_on % shards else ("expert", room)
            raise InputError(
                f"parallel.expert={parallel.expert} x parallel.expert_tensor={shards} must divide the "
                f"{folded_on} devices{' of a stage and site' * (folded_on < layout.size())}, "
                f"and the first also model.moe.experts={config.model.moe.experts}. "
                f"Choose parallel.{name} from {[n for n in range(1, room + 1) if room % n == 0]}."
            )
        folded = parallel.model_dump(include={"expert", "dispatcher", "expert_buffer"})
        layout = dataclasses.replace(layout, routed=True, expert_tensor=shards, **folded)
    return layout


def automatic(mesh: Mesh) -> Mesh:
    """The same mesh, on which XLA infers the shardings that are not given."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
