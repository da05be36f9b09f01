"""Says which matrices, and which of their outputs, the names in `lora.targets` stand for.

mxla fuses projections that transformers keeps apart, such as Q, K and V. An `AdapterTarget` is what one adapter
changes: a whole weight, or a part of a fused one. Weights have their names in checkpoints, as `layers.3.mlp.up.weight`.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from mxla.config.blocks.deltanet import DeltaNetSpec
from mxla.config.model import ModelConfig
from mxla.errors import InputError

ALL_LINEAR = "all-linear"


class Span(NamedTuple):
    """A range along one axis of a fused weight. The axis counts from the end, and is never split over devices."""

    axis: int
    start: int
    stop: int
    size: int  # Of the whole axis.

    def padding(self, ndim: int) -> list[tuple[int, int]]:
        """Returns the widths for `pad` that put an array of this range in its place among zeros."""
        widths = [(0, 0)] * ndim
        widths[self.axis] = (self.start, self.size - self.stop)
        return widths


class AdapterTarget(NamedTuple):
    """The outputs of a weight that one adapter changes."""

    names: tuple[str, ...]  # In `lora.targets`. Checkpoints store the adapter of a part under the first.
    span: Span | None = None  # None for the whole weight.
    in_all_linear: bool = True

    def overlaps(self, other: "AdapterTarget") -> bool:
        if self.span is None or other.span is None:
            return True
        return self.span.start < other.span.stop and other.span.start < self.span.stop

    def shape(self, weight_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of this part of the weight."""
        shape = list(weight_shape)
        if self.span:
            shape[self.span.axis] = self.span.stop - self.span.start
        return tuple(shape)


# The names of each weight that has no parts, by the end of its module's name.
_UNFUSED = {
    "attention.out": ("out", "o_proj", "c_proj"),
    "attention.q": ("qkv", "q_proj"),
    "attention.q_down": ("q_a_proj",),
    "attention.q_up": ("qkv", "q_b_proj"),
    "attention.kv_down": ("kv_a_proj_with_mqa",),
    "attention.kv_up": ("qkv", "kv_b_proj"),
    "cross.q": ("qkv", "q_proj"),
    "cross.out": ("out", "o_proj"),
    "mlp.up": ("up", "up_proj", "c_fc"),
    "mlp.down": ("down", "down_proj", "c_proj"),
    "shared.up": ("up", "up_proj"),
    "shared.down": ("down", "down_proj"),
    "experts.up": ("up_proj", "experts.up_proj"),
    "experts.down": ("down_proj", "w2", "experts.down_proj"),
    "moe.shared_gate": ("shared_expert_gate",),
    "moe.latent_down": ("fc1_latent_proj",),
    "moe.latent_up": ("fc2_latent_proj",),
    "mamba.up": ("up", "in_proj"),
    "mamba.down": ("down", "out_proj"),
    "deltanet.down": ("down", "out_proj"),
}


def possible_targets(weight: str, shape: Sequence[int], model: ModelConfig) -> list[AdapterTarget]:
    """Returns all that an adapter could change of the weight with this name and shape. The targets may overlap."""
    module = ".".join(weight.removesuffix(".weight").split(".")[-2:])

    def whole(*names: str) -> AdapterTarget:
        return AdapterTarget(names, in_all_linear=False)

    def part(start: int, stop: int, *names: str, axis: int = -2, in_all_linear: bool = True) -> AdapterTarget:
        return AdapterTarget(names, Span(axis, start, stop, shape[axis]), in_all_linear)

    is_gated = len(shape) > 2 and shape[-2] == 2
    match module:
        case "attention.qkv":  # Any output gates follow the queries, and are part of transformers' `q_proj`.
            key = shape[-2] - 2
            parts = [part(0, key, "q_proj"), part(key, key + 1, "k_proj"), part(key + 1, key + 2, "v_proj")]
            return [whole("qkv", "qkv_proj", "c_attn"), *parts]
        case "cross.kv":
            return [whole("qkv"), part(0, 1, "k_proj"), part(1, 2, "v_proj")]
        case "mlp.up" | "shared.up" if is_gated:
            return [whole("up", "gate_up_proj"), part(0, 1, "gate_proj"), part(1, 2, "up_proj")]
        case "experts.up" if is_gated:
            parts = [part(0, 1, "gate_proj", "w1"), part(1, 2, "up_proj", "w3")]
            return [whole("gate_up_proj", "experts.gate_up_proj"), *parts]
        case "deltanet.up":
            sizes = DeltaNetSpec.of(model).group_sizes
            z, b, a, end = (sum(sizes[:count]) for count in (3, 4, 5, 6))
            return [
                whole("up"),
                part(0, z, "in_proj_qkv", axis=-1),
                part(z, b, "in_proj_z", axis=-1),
                part(b, a, "in_proj_b", axis=-1),
                part(a, end, "in_proj_a", axis=-1),
                part(0, b, "in_proj_qkvz", axis=-1, in_all_linear=False),
                part(b, end, "in_proj_ba", axis=-1, in_all_linear=False),
            ]
    return [AdapterTarget(_UNFUSED[module])] if module in _UNFUSED else []


def chosen_targets(
    weight: str, shape: Sequence[int], model: ModelConfig, names: Collection[str]
) -> list[AdapterTarget]:
    """Returns the targets in this weight that `names` select. `all-linear` takes those that the other names leave.

    Raises `InputError` if two names would give the same outputs two adapters.
    """
    possible = possible_targets(weight, shape, model)
    named = [target for target in possible if set(target.names) & set(names)]
    for index, target in enumerate(named):
        if other := next(filter(target.overlaps, named[:index]), None):
            first, second = (next(name for name in each.names if name in names) for each in (other, target))
            raise InputError(f"lora.targets has {first} and {second}, which adapt the same outputs: leave one out.")
    if ALL_LINEAR not in names:
        return named
    return named + [target for target in possible if target.in_all_linear and not any(map(target.overlaps, named))]
