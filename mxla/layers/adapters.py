"""LoRA's adapters: low-rank updates of a weight, or of the parts of a fused weight.

A weight is [inputs, *outputs], after a first dimension of experts if it has one. `layers/lora.py` gives the adapters to
the layers. In array names T is the flattened tokens, D the inputs, F the flattened outputs, and R LoRA's rank.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.lora_targets import AdapterTarget


class LoraAdapter(nnx.Module):
    """An update of the `target` in `weight` by `scale * a @ b`, which starts at zero. Each expert has its own.

    Tensor parallelism splits `b` of a column-parallel weight, and `a` of a row-parallel one.
    """

    def __init__(self, weight: nnx.Param, target: AdapterTarget, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        metadata = weight.get_metadata()
        is_expert = metadata.get("expert", False)
        input_dim = 1 if is_expert else 0
        shape = target.shape(weight.shape)
        experts, inputs, outputs = shape[:input_dim], shape[input_dim], shape[input_dim + 1 :]
        tensor_dim = metadata.get("tensor_dim")
        is_row_parallel = tensor_dim == input_dim
        a_DR = jax.random.uniform(rngs.params(), (*experts, inputs, rank), jnp.float32, -1, 1) / math.sqrt(inputs)
        self.a = nnx.Param(a_DR, role="adapter", expert=is_expert, tensor_dim=tensor_dim if is_row_parallel else None)
        b_RF = jnp.zeros((*experts, rank, *outputs), jnp.float32)
        self.b = nnx.Param(b_RF, role="adapter", expert=is_expert, tensor_dim=None if is_row_parallel else tensor_dim)
        self.scale = scale

    def __call__(self, x_TD: Array) -> Array:
        """Returns the update of `x @ weight`, as [T, F]. The weight has no experts."""
        low_TR = x_TD @ self.a[...] * self.scale
        return low_TR @ self.b[...].reshape(low_TR.shape[1], -1)

    def update(self) -> Array:
        """Returns the update of this device's shard of the weight."""
        a_DR, b = self.a[...], self.b[...]
        input_dim = a_DR.ndim - 2
        update_DF = (a_DR * self.scale) @ b.reshape(*b.shape[: input_dim + 1], -1)
        return update_DF.reshape(*a_DR.shape[:-1], *b.shape[input_dim + 1 :])


class PartAdapters(nnx.Module):
    """An adapter for each of some parts of a fused weight, under the part's name. The other parts stay as they are."""

    def __init__(
        self, weight: nnx.Param, targets: Sequence[AdapterTarget], rank: int, scale: float, rngs: nnx.Rngs
    ) -> None:
        self.spans = tuple((target.names[0], target.span) for target in targets if target.span)
        for target in targets:
            setattr(self, target.names[0], LoraAdapter(weight, target, rank, scale, rngs))

    def __call__(self, x_TD: Array) -> Array:
        """Returns the update of `x @ weight`, as [T, F]. The weight has no experts."""
        adapters = self._adapters()
        # One matmul reads the input for all parts.
        low_TR = x_TD @ jnp.concatenate([adapter.a[...] for adapter in adapters], axis=1) * adapters[0].scale
        lows = jnp.split(low_TR, len(adapters), axis=1)
        parts = [jnp.tensordot(low, adapter.b[...], 1) for low, adapter in zip(lows, adapters, strict=True)]
        return self._in_place(parts).reshape(len(x_TD), -1)

    def update(self) -> Array:
        """Returns the update of this device's shard of the weight."""
        return self._in_place([adapter.update() for adapter in self._adapters()])

    def _adapters(self) -> list[LoraAdapter]:
        return [getattr(self, name) for name, _ in self.spans]

    def _in_place(self, parts: Sequence[Array]) -> Array:
        """Joins the parts' outputs, with zeros for the parts that have no adapter."""
        first, *others = (jnp.pad(x, span.padding(x.ndim)) for x, (_, span) in zip(parts, self.spans, strict=True))
        return sum(others, start=first)


type Adapter = LoraAdapter | PartAdapters


class ExpertAdapters(nnx.Module):
    """The adapters of the routed experts' two weights."""

    def __init__(self, up: Adapter | None, down: Adapter | None) -> None:
        self.up = up
        self.down = down


def adapted(weight: nnx.Param, adapter: Adapter | None) -> Array:
    """Returns this device's shard of the weight, with any adapter's update added."""
    return weight[...] if adapter is None else weight[...] + adapter.update()
