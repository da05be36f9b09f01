"""The compiled step: it feeds a batch to the model, updates the caches in place and draws each row's next token."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from mxla.inference.limits import Limits
from mxla.inference.sampling import Draws, Scores, draw, penalized, score
from mxla.kernels.target import Kernels
from mxla.runtime.blocks import Arrays, Context, Statistics
from mxla.runtime.scanned_model import ScannedModel
from mxla.runtime.xla_options import decoding_options, exchange_options
from mxla.sharding.layout import AXES

LATEST = -1  # In place of a token that only the device knows yet: the last one drawn for the row's slot.
_BODY, _HEAD = slice(None, -1), slice(-1, None)


class DecodeBatch(NamedTuple):
    """A row has `count` tokens from the position `first` on. One with none has a slot past the last."""

    tokens_BS: Any
    following_BS: Any  # The token after each, where prompts are scored.
    first_B: Any
    count_B: Any
    slot_B: Any
    table_BP: Any
    draws: Draws
    alternatives: Any
    scores_prompts: Any

    @classmethod
    def empty(cls, rows: int, tokens: int, limits: Limits) -> "DecodeBatch":
        def zeros(*shape: int, dtype: Any = np.int32) -> np.ndarray:
            return np.zeros((rows, *shape), dtype)

        temperature, top_p, min_p, penalty = (zeros(dtype=np.float32) for _ in range(4))
        draws = Draws(temperature, zeros(), top_p, zeros(2, dtype=np.uint32), min_p, penalty + 1)
        places = zeros(), zeros(), zeros() + limits.slots, zeros(limits.columns)
        return cls(zeros(tokens), zeros(tokens), *places, draws, np.array(False), np.array(False))


class Result(NamedTuple):
    drawn: Scores
    finite_B: Any
    prompts: Scores | None  # Of every following token, row by row.


class Memory(NamedTuple):
    caches: Statistics
    latest_N: Array  # By slot.
    seen_NV: Array | None  # Which tokens each slot has been fed, for a repetition penalty.


class DecodeStep:
    """The step of a network whose layers are not scanned: a loop would copy each layer's weights and cache."""

    def __init__(self, network: ScannedModel, kernels: Kernels, limits: Limits) -> None:
        self.network, self.kernels, self.limits = network, kernels, limits
        # The devices' caches lie end to end along their first dimension.
        self._specs = Memory(network.layout.spec(AXES), PartitionSpec(), PartitionSpec())  # type: ignore[arg-type]
        self._mapped = functools.partial(jax.shard_map, mesh=network.mesh, check_vma=False)

        def empty() -> Memory:
            seen_NV = jnp.zeros((limits.slots, limits.penalized), bool) if limits.penalized else None
            return Memory(network.empty_caches(limits.room, kernels), jnp.zeros(limits.slots, jnp.int32), seen_NV)

        self.empty = jax.jit(self._mapped(empty, in_specs=(), out_specs=self._specs))
        self._layout = dataclasses.replace(network.layout.unsplit, weights_first=not kernels.target.gpu)
        self._turned = {  # The shape of a shard of each projection that is kept with its outputs first.
            key: network.sharding(slot.spec).shard_shape(slot.shape)
            for key, slot in network.slots.items()
            if self._layout.weights_first and slot.role == "matrix" and slot.tensor_dim is not None and not slot.expert
        }
        self._weight_specs = network.specs | dict.fromkeys(self._turned, network.layout.spec(AXES))

    def arranged(self, weights: Arrays) -> Arrays:
        """The weights as the step takes them. It empties the dictionary, so that only one is ever held twice."""

        @functools.cache
        def turn(spec: PartitionSpec) -> Callable[[Array], Array]:
            specs = {"in_specs": spec, "out_specs": self.network.layout.spec(AXES)}
            return jax.jit(self._mapped(lambda x: x.reshape(len(x), -1).T, **specs))

        with jax.set_mesh(self.network.mesh):
            return {
                key: turn(spec)(weights.pop(key)) if key in self._turned else weights.pop(key)
                for key, spec in self.network.specs.items()
            }

    def compile(self, weights: Any, rows: int, tokens: int) -> jax.stages.Compiled:
        """`(weights, memory, batch) -> (result, memory)`, which consumes the memory that it is given."""
        network, everywhere = self.network, PartitionSpec()
        specs = {"in_specs": (self._weight_specs, self._specs, everywhere), "out_specs": (everywhere, self._specs)}

        def placed(spec: Any, tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=network.sharding(spec)), tree)

        with jax.set_mesh(network.mesh), network.matmul_precision():
            memory = Memory(*map(placed, self._specs, self.empty.eval_shape()))
            batch = placed(everywhere, DecodeBatch.empty(rows, tokens, self.limits))
            lowered = jax.jit(self._mapped(self._step, **specs), donate_argnums=1).lower(weights, memory, batch)
            target = self.kernels.target
            return lowered.compile(decoding_options(target) | exchange_options(network.layout, target))

    def _step(self, weights: Arrays, memory: Memory, batch: DecodeBatch) -> tuple[Result, Memory]:
        network, (rows, length) = self.network, batch.tokens_BS.shape
        # XLA folds this into the matmuls.
        weights = weights | {key: weights[key].T.reshape(shape) for key, shape in self._turned.items()}
        latest_B1 = jnp.take(memory.latest_N, batch.slot_B, mode="clip")[:, None]
        padding_BS = jnp.arange(length) >= batch.count_B[:, None]
        inputs = {
            "tokens": jnp.where(batch.tokens_BS == LATEST, latest_B1, batch.tokens_BS),
            "positions": batch.first_B[:, None] + jnp.arange(length),
            "padding": padding_BS,
            "slots": batch.slot_B,
            "table": batch.table_BP,
        }
        context = Context(inputs, None, "decode", self._layout, self.kernels)
        carry, caches = network.forward(weights, context, memory.caches, part=_BODY)
        hidden_BSD = carry["hidden"]

        def logits(x_BSD: Array) -> Array:
            logits_BSW = network.forward(weights, context, part=_HEAD, carry={"hidden": x_BSD})[0]["logits"]
            return lax.optimization_barrier(logits_BSW.reshape(-1, logits_BSW.shape[2]))  # One copy for all its uses.

        def score_prompts() -> Scores:
            return score(logits(hidden_BSD), batch.following_BS.ravel(), batch.alternatives)

        logits_BW = logits(hidden_BSD[jnp.arange(rows), jnp.maximum(batch.count_B - 1, 0), None])
        weighed_BW, seen_NV = logits_BW, memory.seen_NV
        if seen_NV is not None:
            seen_BV = jnp.take(seen_NV, batch.slot_B, axis=0, mode="clip") & (batch.first_B > 0)[:, None]
            fed_BS = jnp.where(padding_BS, self.limits.penalized, inputs["tokens"])
            seen_BV = seen_BV.at[jnp.arange(rows)[:, None], fed_BS].set(True, mode="drop")
            seen_NV = seen_NV.at[batch.slot_B].set(seen_BV, mode="drop")
            weighed_BW = penalized(logits_BW, seen_BV, batch.draws.penalty_B)
        drawn = score(logits_BW, draw(weighed_BW, batch.draws, batch.first_B + batch.count_B), batch.alternatives)
        finite_B = (jnp.isfinite(hidden_BSD).all(axis=2) | padding_BS).all(axis=1) & jnp.isfinite(drawn.logprob_B)
        prompts = None
        if length > 1:
            nothing = jax.tree.map(lambda x: x.repeat(length, axis=0), drawn)
            prompts = lax.cond(batch.scores_prompts, score_prompts, lambda: nothing)
        latest_N = memory.latest_N.at[batch.slot_B].set(drawn.token_B, mode="drop")
        return Result(drawn, finite_B, prompts), Memory(caches, latest_N, seen_NV)
