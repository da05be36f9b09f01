"""The inference engine's compiled step, for both prefill and decode.

It runs the model on a batch, updates the KV cache in place and samples each row's next token. A *slot* is the index
that a sequence holds while it runs, into the state that is kept per sequence. `Limits` has the engine's sizes, such as
the number of slots. A spec is JAX's `PartitionSpec`, which says how an array is sharded over the devices.

Array names end in their dimensions: B rows, S tokens per row, D hidden size, P pages per sequence, N slots,
V token ids that the repetition penalty tracks, W logits of a token.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels. `check_vma=False` turns off `shard_map`'s check of which values differ between devices, since the
collectives are written by hand.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from mxla.inference import transfer
from mxla.inference.sampling import SamplingParams, Scores, apply_repetition_penalty, sample_tokens, score
from mxla.inference.scheduler import Limits
from mxla.kernels.target import Kernels
from mxla.runtime.blocks import Arrays, Context, Statistics
from mxla.runtime.scanned_model import ScannedModel
from mxla.runtime.xla_options import decoding_options, exchange_options
from mxla.sharding.layout import AXES

# An input token that stands for the one last sampled in the row's slot, which the host has not read back yet.
LAST_SAMPLED = -1
# Slices of a `ScannedModel`'s segments (its runs of blocks). The LM head must be the last, in a segment of its own.
_BODY = slice(None, -1)
_LM_HEAD = slice(-1, None)


class DecodeBatch(NamedTuple):
    """The step's input. A row holds `count_B` tokens of one sequence, from the position `start_B` on."""

    tokens_BS: Any
    next_tokens_BS: Any  # Each token's successor, which is the label for the prompt's log probabilities.
    start_B: Any
    count_B: Any
    length_B: Any  # Of the row's whole sequence, as far as it is known.
    slot_B: Any  # An unused row has a slot past the last, so that its writes are dropped.
    block_table_BP: Any  # The pages of the KV cache that each row's sequence holds.
    sampling_params: SamplingParams  # One value per row in each field.
    wants_top_logprobs: Any  # A scalar: whether any row asks for the likeliest tokens.
    wants_prompt_logprobs: Any  # A scalar: whether any row asks for its prompt's log probabilities.

    @classmethod
    def empty(cls, rows: int, tokens: int, limits: Limits) -> "DecodeBatch":
        """Returns NumPy arrays for `rows` unused rows of `tokens` tokens, for the caller to fill in."""
        sampling_params = SamplingParams(
            temperature_B=np.zeros(rows, np.float32),
            top_k_B=np.zeros(rows, np.int32),
            top_p_B=np.zeros(rows, np.float32),
            key_B2=np.zeros((rows, 2), np.uint32),
            min_p_B=np.zeros(rows, np.float32),
            penalty_B=np.ones(rows, np.float32),
        )
        return cls(
            tokens_BS=np.zeros((rows, tokens), np.int32),
            next_tokens_BS=np.zeros((rows, tokens), np.int32),
            start_B=np.zeros(rows, np.int32),
            count_B=np.zeros(rows, np.int32),
            length_B=np.zeros(rows, np.int32),
            slot_B=np.full(rows, limits.slots, np.int32),
            block_table_BP=np.zeros((rows, limits.max_pages_per_sequence), np.int32),
            sampling_params=sampling_params,
            wants_top_logprobs=np.array(False),
            wants_prompt_logprobs=np.array(False),
        )


class StepOutput(NamedTuple):
    """What the host reads back from a step."""

    sampled: Scores  # Each row's next token, with its log probability and the likeliest alternatives.
    finite_B: Any  # False for a row whose activations or log probability are not finite.
    prompt_scores: Scores | None  # The scores of `next_tokens_BS`, flattened. None for a decode batch.


class DecodeState(NamedTuple):
    """What stays on the devices from one step to the next."""

    caches: Statistics  # Each layer's KV cache or recurrent state.
    last_sampled_N: Array  # The token last sampled in each slot.
    seen_NV: Array | None  # The tokens that each slot's sequence contains, if the repetition penalty is enabled.


class CompiledStep(NamedTuple):
    """The step for one batch shape. Its batch and its output each travel as one vector."""

    program: jax.stages.Compiled
    output_like: StepOutput  # The output's shapes and dtypes.

    def launch(self, weights: Arrays, state: DecodeState, batch: DecodeBatch) -> tuple[Array, DecodeState]:
        """Starts the step, and returns the output for `read` and the new state.

        `state` is donated: its arrays are updated in place, and the caller must not use them again.
        """
        output, state = self.program(weights, state, transfer.joined(batch))
        output.copy_to_host_async()
        return output, state

    def read(self, output: Array) -> StepOutput:
        """Waits for a launched step, and returns its output as NumPy arrays."""
        return transfer.split(np.asarray(output), self.output_like)


class DecodeStep:
    """Compiles a model's inference step for each batch shape.

    The model must be built with `scan=False`: a loop over layers would copy each layer's weights and KV cache.
    `init_state()` returns the empty `DecodeState`.
    """

    def __init__(self, sharded_model: ScannedModel, kernels: Kernels, limits: Limits) -> None:
        self.sharded_model = sharded_model
        self.kernels = kernels
        self.limits = limits
        self._shard_map = functools.partial(jax.shard_map, mesh=sharded_model.mesh, check_vma=False)
        # Under this spec, the devices' local arrays are concatenated along their first dimension.
        self._per_device = sharded_model.layout.spec(AXES)
        self._state_specs = DecodeState(self._per_device, PartitionSpec(), PartitionSpec())  # type: ignore[arg-type]

        def empty() -> DecodeState:
            # The size is 0 if the engine supports no repetition penalty.
            seen_NV = jnp.zeros((limits.slots, limits.penalty_vocab_size), bool) if limits.penalty_vocab_size else None
            caches = sharded_model.empty_caches(limits.cache_spec, kernels)
            return DecodeState(caches, jnp.zeros(limits.slots, jnp.int32), seen_NV)

        self.init_state = jax.jit(self._shard_map(empty, in_specs=(), out_specs=self._state_specs))

        # `unsplit` turns sequence and context parallelism off, so that a row may have any length. `weights_first` makes
        # the weight a matmul's left operand, which on a CPU is faster for a few tokens.
        self._layout = dataclasses.replace(sharded_model.layout.unsplit, weights_first=not kernels.target.gpu)
        # The projections are then stored transposed, as [outputs, inputs]. This maps each to its shard's usual shape.
        self._transposed: dict[str, tuple[int, ...]] = {}
        if self._layout.weights_first:
            for name, param in sharded_model.param_specs.items():
                if param.role == "matrix" and param.tensor_dim is not None and not param.expert:
                    self._transposed[name] = sharded_model.sharding(param.spec).shard_shape(param.shape)
        self._weight_specs = sharded_model.specs | dict.fromkeys(self._transposed, self._per_device)

    def arrange_weights(self, weights: Arrays) -> Arrays:
        """Returns the weights as the step takes them, which on a CPU is with the projections transposed.

        It empties the dictionary `weights` as it goes, so that at most one weight is held twice.
        """

        @functools.cache
        def transposer(spec: PartitionSpec) -> Callable[[Array], Array]:
            def transpose(shard: Array) -> Array:
                return shard.reshape(len(shard), -1).T

            return jax.jit(self._shard_map(transpose, in_specs=spec, out_specs=self._per_device))

        arranged = {}
        with jax.set_mesh(self.sharded_model.mesh):
            for name, spec in self.sharded_model.specs.items():
                arranged[name] = weights.pop(name)
                if name in self._transposed:
                    arranged[name] = transposer(spec)(arranged[name])
        return arranged

    def compile(self, weights: Any, rows: int, tokens: int) -> CompiledStep:
        """Compiles the step for batches of `rows` rows of `tokens` tokens."""
        model = self.sharded_model
        replicated = PartitionSpec()
        empty_batch = DecodeBatch.empty(rows, tokens, self.limits)
        output_like = []

        @self._shard_map(
            in_specs=(self._weight_specs, self._state_specs, replicated), out_specs=(replicated, self._state_specs)
        )
        def step(weights: Arrays, state: DecodeState, batch: Array) -> tuple[Array, DecodeState]:
            output, state = self._step(weights, state, transfer.split(batch, empty_batch))
            output_like.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), output))
            return transfer.joined(output), state

        def abstract(spec: Any, tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=model.sharding(spec)), tree)

        with jax.set_mesh(model.mesh), model.matmul_precision():
            state = DecodeState(*map(abstract, self._state_specs, self.init_state.eval_shape()))
            batch = abstract(replicated, transfer.joined(empty_batch))
            lowered = jax.jit(step, donate_argnums=1).lower(weights, state, batch)
            target = self.kernels.target
            program = lowered.compile(decoding_options(target) | exchange_options(model.layout, target))
        return CompiledStep(program, output_like[-1])

    def _step(self, weights: Arrays, state: DecodeState, batch: DecodeBatch) -> tuple[StepOutput, DecodeState]:
        """Runs the model, samples and scores each row's next token, and updates the state, on one device's shards."""
        model = self.sharded_model
        rows, length = batch.tokens_BS.shape
        # XLA folds these transposes into the matmuls.
        weights = weights | {name: weights[name].T.reshape(shape) for name, shape in self._transposed.items()}

        last_sampled_B1 = jnp.take(state.last_sampled_N, batch.slot_B, mode="clip")[:, None]
        padding_BS = jnp.arange(length) >= batch.count_B[:, None]
        # The blocks read these by name. `CacheSpec` describes `slots` and `table`.
        inputs = {
            "tokens": jnp.where(batch.tokens_BS == LAST_SAMPLED, last_sampled_B1, batch.tokens_BS),
            "positions": batch.start_B[:, None] + jnp.arange(length),
            "padding": padding_BS,
            "slots": batch.slot_B,
            "table": batch.block_table_BP,
            "lengths": batch.length_B,
        }
        if self.limits.window:
            inputs["window_table"] = batch.block_table_BP[:, : self.limits.window_pages_per_sequence]
        context = Context(inputs, key=None, mode="decode", layout=self._layout, kernels=self.kernels)
        activations, caches = model.forward(weights, context, state.caches, part=_BODY)
        hidden_BSD = activations["hidden"]

        def lm_head(x_BSD: Array) -> Array:
            """Returns a row of logits for each token. The barrier keeps one copy of them for all their uses."""
            carry, _ = model.forward(weights, context, part=_LM_HEAD, carry={"hidden": x_BSD})
            logits_BSW = carry["logits"]
            return lax.optimization_barrier(logits_BSW.reshape(-1, logits_BSW.shape[2]))

        def score_prompts() -> Scores:
            return score(lm_head(hidden_BSD), batch.next_tokens_BS.ravel(), batch.wants_top_logprobs)

        last_hidden_B1D = hidden_BSD[jnp.arange(rows), jnp.maximum(batch.count_B - 1, 0), None]
        logits_BW = lm_head(last_hidden_B1D)
        sampling_logits_BW = logits_BW
        seen_NV = state.seen_NV
        if seen_NV is not None:
            # A row that starts at position 0 forgets the tokens of the slot's previous sequence.
            seen_BV = jnp.take(seen_NV, batch.slot_B, axis=0, mode="clip") & (batch.start_B > 0)[:, None]
            # Padding gets an id past the vocabulary, which the scatter drops.
            tokens_BS = jnp.where(padding_BS, self.limits.penalty_vocab_size, inputs["tokens"])
            seen_BV = seen_BV.at[jnp.arange(rows)[:, None], tokens_BS].set(True, mode="drop")
            seen_NV = seen_NV.at[batch.slot_B].set(seen_BV, mode="drop")
            sampling_logits_BW = apply_repetition_penalty(logits_BW, seen_BV, batch.sampling_params.penalty_B)
        # The last argument is the new token's position, which seeds its random draw together with the row's key.
        token_B = sample_tokens(sampling_logits_BW, batch.sampling_params, batch.start_B + batch.count_B)
        sampled = score(logits_BW, token_B, batch.wants_top_logprobs)
        finite_B = (jnp.isfinite(hidden_BSD).all(axis=2) | padding_BS).all(axis=1) & jnp.isfinite(sampled.logprob_B)

        prompt_scores = None
        if length > 1:  # A prefill batch.
            placeholder = jax.tree.map(lambda x: x.repeat(length, axis=0), sampled)  # Only its shapes matter.
            prompt_scores = lax.cond(batch.wants_prompt_logprobs, score_prompts, lambda: placeholder)
        last_sampled_N = state.last_sampled_N.at[batch.slot_B].set(sampled.token_B, mode="drop")
        return StepOutput(sampled, finite_B, prompt_scores), DecodeState(caches, last_sampled_N, seen_NV)
