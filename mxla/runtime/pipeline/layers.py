"""One kind of layer in a pipeline, on whichever of a rank's layers a tick names."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.runtime.blocks import Arrays, Context, Statistics
from mxla.runtime.pipeline.stages import Kind, PipelinedModel
from mxla.runtime.pullbacks import leave_out
from mxla.sharding.layout import FSDP


def add_at(stack: Array, row: Array | None, x: Array) -> Array:
    return stack + x if row is None else lax.dynamic_update_index_in_dim(stack, stack[row] + x, row, 0)


class LayerPasses:
    """`layer` is a number in the whole model."""

    def __init__(self, stages: PipelinedModel, kind: Kind, resident: Arrays) -> None:
        self._stages, self._kind, self._resident = stages, kind, resident
        self._members = [stages.member[template] for template in kind]
        self._shared = {name: stages.shared[name] for template in kind for name in template.abstract.shares}
        self._first = kind == stages.layers[0].kind
        self._restore: Callable[[list[Array], Any], Any]
        self._taped = jax.jit(self._with_residuals)  # So that every loop gets the same residuals.

    def _rows(self, layer: Array | int) -> list[Array | None]:
        """Of each block, in its stack over all ranks."""
        rows = self._stages.rows
        return [jnp.asarray(rows[x.template])[layer] if len(x.names) > 1 else None for x in self._members]

    def _own_rows(self, layer: Array | int) -> dict[str, Array | None]:
        """Of each array, in this rank's part of the stack."""
        pairs = zip(self._members, self._rows(layer), strict=True)
        rows = {key: row if row is None else row % len(self._resident[key]) for x, row in pairs for key in x.slots}
        return rows | {key: None for member in self._shared.values() for key in member.slots}

    def given(self, layer: Array | int, context: Context) -> tuple[Arrays, Context]:
        """The whole weights, and the context with the side inputs. Each pass makes them anew."""
        own = {key: self._resident[key][() if row is None else row] for key, row in self._own_rows(layer).items()}
        side = [template.abstract.prepare(context.inputs, context.layout) for template in self._kind]
        return self._stages.gather(own, FSDP), dataclasses.replace(context, side=side)

    def apply(self, layer: Array | int, carry: Arrays, given: tuple[Arrays, Context]) -> tuple[Any, Statistics]:
        """The carry and the loss, then the statistics."""
        (whole, context), members = given, self._members
        ids = [
            jnp.asarray(x.ids)[() if row is None else row] for x, row in zip(members, self._rows(layer), strict=True)
        ]
        shared = {name: member.pick(whole) for name, member in self._shared.items()}
        run = self._stages.runner(self._kind, True)
        result, found = run([x.pick(whole) for x in members], shared, {} if self._first else carry, ids, context)
        return result, {member.label: own for member, own in zip(members, found, strict=True) if own}

    def _with_residuals(self, layer: Array, carry: Arrays, given: tuple[Arrays, Context]) -> Any:
        def apply(weights: Arrays, carry: Arrays) -> Any:
            return self.apply(layer, carry, (given[0] | weights, given[1]))

        (carry, _), pullback, statistics = jax.vjp(apply, self._stages.differentiated(given[0]), carry, has_aux=True)
        residuals, self._restore = leave_out(pullback, given)
        return carry, statistics, residuals

    def forward(self, layer: Array | int, carry: Arrays, context: Context) -> tuple[Arrays, Statistics, list[Array]]:
        given = self.given(layer, context)
        if context.mode == "train":
            return self._taped(jnp.int32(layer), carry, given)
        (carry, _), statistics = self.apply(layer, carry, given)
        return carry, statistics, []

    def backward(self, residuals: list[Array], given: Any, cotangent: Arrays) -> tuple[Arrays, Arrays]:
        """The carry's cotangent, and the whole weights' gradients."""
        gradients, cotangent = self._restore(residuals, given)((cotangent, jnp.float32(1)))
        return cotangent, gradients

    def add_statistics(self, totals: Statistics, layer: Array, found: Statistics) -> Statistics:
        rows = {member.label: row for member, row in zip(self._members, self._rows(layer), strict=True)}
        return totals | {
            label: {name: add_at(totals[label][name], rows[label], x) for name, x in own.items()}
            for label, own in found.items()
        }

    def add_gradients(self, totals: Arrays, layer: Array, gradients: Arrays, wire: DTypeLike) -> Arrays:
        rows, slots = self._own_rows(layer), self._stages.slots
        return totals | {
            key: add_at(totals[key], rows[key], slots[key].scatter(x, FSDP, wire)) for key, x in gradients.items()
        }
