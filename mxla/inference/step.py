"""The inference engine's compiled step, for both prefill and decode.

It runs the model on a batch, updates the KV cache in place and samples each row's next token. In a short row, which
has draft tokens, it samples one after every position.

A *slot* is the index that a sequence holds while it runs, into the state that is kept per sequence. `Limits` has the
engine's sizes, such as the number of slots. A spec is JAX's `PartitionSpec`, which says how an array is sharded.

Array names end in their dimensions: B rows, S tokens per row, D hidden size, P pages per sequence, N slots,
T positions of a row that sample a token, R = B x T, W logits of a token, M words of a mask.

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

from mxla.config.blocks.spec import CacheSpec
from mxla.inference import transfer
from mxla.inference.adjustments import GENERATED, Adjustments, adjusted, mask_words
from mxla.inference.limits import MIN_PREFILL_TOKENS, Limits
from mxla.inference.sampling import SamplingParams, Scores, sample_tokens, score
from mxla.kernels.paged.pages import Pages
from mxla.kernels.target import Kernels
from mxla.layers.moe import ROUTES
from mxla.runtime.blocks import Arrays, Context, Statistics
from mxla.runtime.scanned_model import ScannedModel
from mxla.runtime.xla_options import decoding_options, exchange_options
from mxla.sharding.layout import AXES

# Stands for a sampled token that the host has not read yet. As an input, it is the one last sampled in the row's slot.
LAST_SAMPLED = -1


class DecodeBatch(NamedTuple):
    """The step's input. A row holds `count_B` tokens of one sequence, from the position `start_B` on."""

    tokens_BS: Any
    next_tokens_BS: Any  # Each token's successor, for the prompt's log probabilities and for an MTP layer.
    start_B: Any
    count_B: Any
    length_B: Any  # Of the row's whole sequence, as far as it is known.
    samples_B: Any  # Whether the sequence goes on with the sampled token. False within a prompt.
    slot_B: Any  # An unused row has a slot past the last, so that its writes are dropped.
    block_table_BP: Any  # The pages of the KV cache that each row's sequence holds.
    sampling_params: SamplingParams  # One value per row in each field.
    adjustments: Adjustments  # Likewise.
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
        )
        return cls(
            tokens_BS=np.zeros((rows, tokens), np.int32),
            next_tokens_BS=np.zeros((rows, tokens), np.int32),
            start_B=np.zeros(rows, np.int32),
            count_B=np.zeros(rows, np.int32),
            length_B=np.zeros(rows, np.int32),
            samples_B=np.zeros(rows, bool),
            slot_B=np.full(rows, limits.slots, np.int32),
            block_table_BP=np.zeros((rows, limits.max_pages_per_sequence), np.int32),
            sampling_params=sampling_params,
            adjustments=Adjustments(*(np.full(rows, default) for default in Adjustments())),
            wants_top_logprobs=np.array(False),
            wants_prompt_logprobs=np.array(False),
        )


class StepOutput(NamedTuple):
    """What the host reads back from a step."""

    sampled: Scores  # The R new tokens, with their log probabilities and the likeliest alternatives.
    sampled_logprob_R: Any  # Under the distribution that each was sampled from.
    draft_R: Any  # The MTP layer's guess of the token after each, or None.
    finite_B: Any  # False for a row whose activations or log probability are not finite.
    prompt_scores: Scores | None  # The scores of `next_tokens_BS`, flattened. None for a decode batch.
    routes_BSLK: Any = None  # With `routes`: the K experts that each of the L MoE layers chose for each token.


class DecodeState(NamedTuple):
    """What stays on the devices from one step to the next."""

    caches: Statistics  # Each layer's KV cache or recurrent state.
    last_sampled_N: Array  # The token last sampled in each slot.
    counts_NW: Array  # Two tables of `adjustments.py`. They hold only for the sequences that have set them.
    biases_NW: Array


class CompiledStep(NamedTuple):
    """The step for one batch shape. Its batch and its output each travel as one vector."""

    program: jax.stages.Compiled
    output_like: StepOutput  # The output's shapes and dtypes.

    def launch(
        self, weights: Arrays, state: DecodeState, masks_NM: Array, batch: DecodeBatch
    ) -> tuple[Array, DecodeState]:
        """Starts the step, and returns the output for `read` and the new state.

        `state` is donated: its arrays are updated in place, and the caller must not use them again.
        """
        output, state = self.program(weights, state, masks_NM, transfer.joined(batch))
        output.copy_to_host_async()
        return output, state

    def read(self, output: Array) -> StepOutput:
        """Waits for a launched step, and returns its output as NumPy arrays."""
        return transfer.split(np.asarray(output), self.output_like)


class DecodeStep:
    """Compiles a model's inference step for each batch shape.

    The model must be built with `scan=False`: a loop over layers would copy each layer's weights and KV cache.
    `init_state()` returns the empty `DecodeState`. With `mtp`, each step also runs the model's first multi-token
    prediction layer. With `routes`, it reports the experts' choices.
    """

    def __init__(
        self, sharded_model: ScannedModel, kernels: Kernels, limits: Limits, *, mtp: bool = False, routes: bool = False
    ) -> None:
        self.sharded_model = sharded_model
        self.kernels = kernels
        self.limits = limits
        self.mtp = mtp
        self.routes = routes
        self.has_shortcuts = kernels.target.gpu  # In sampling. A CPU would only take longer to compile.
        self._shard_map = functools.partial(jax.shard_map, mesh=sharded_model.mesh, check_vma=False)
        # Under this spec, the devices' local arrays are concatenated along their first dimension.
        self._per_device = sharded_model.layout.spec(AXES)
        self._state_specs = DecodeState(self._per_device, *[PartitionSpec()] * 3)  # type: ignore[arg-type]
        labels = [segment.modules[0].label for segment in sharded_model.segments]
        self._head = labels.index("head")  # The LM head is a segment of its own, and any MTP layers follow it.
        self._mtp_segments = slice(self._head + 1, labels.index("mtp.0.head") + 1 if mtp else self._head + 1)

        def empty() -> DecodeState:
            tables = [jnp.zeros((limits.slots, limits.vocabulary), dtype) for dtype in (jnp.int32, jnp.float32)]
            return DecodeState(self.empty_caches(limits.cache_spec), jnp.zeros(limits.slots, jnp.int32), *tables)

        self.init_state = jax.jit(self._shard_map(empty, in_specs=(), out_specs=self._state_specs))
        self.copy = self._updating(_copied, inputs=2)
        self.set_tables = self._updating(_with_tables, inputs=3)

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
        self._transposer = functools.cache(self._make_transposer)

    def empty_caches(self, cache_spec: CacheSpec) -> Statistics:
        """Returns one device's caches, of all layers that the step runs."""
        return self.sharded_model.empty_caches(cache_spec, self.kernels, slice(self._mtp_segments.stop))

    def _updating(self, update: Callable[..., DecodeState], inputs: int) -> Callable[..., DecodeState]:
        """Returns a function of the state and so many replicated inputs as a program that changes it in place."""
        in_specs = self._state_specs, *[PartitionSpec()] * inputs
        return jax.jit(self._shard_map(update, in_specs=in_specs, out_specs=self._state_specs), donate_argnums=0)

    def _make_transposer(self, spec: PartitionSpec) -> Callable[[Array], Array]:
        def transpose(shard: Array) -> Array:
            return shard.reshape(len(shard), -1).T

        return jax.jit(self._shard_map(transpose, in_specs=spec, out_specs=self._per_device))

    def arrange_weights(self, weights: Arrays) -> Arrays:
        """Returns the weights as the step takes them, which on a CPU is with the projections transposed.

        It empties the dictionary `weights` as it goes, so that at most one weight is held twice.
        """
        arranged = {}
        with jax.set_mesh(self.sharded_model.mesh):
            for name, spec in self.sharded_model.specs.items():
                arranged[name] = weights.pop(name)
                if name in self._transposed:
                    arranged[name] = self._transposer(spec)(arranged[name])
        return arranged

    def compile(self, weights: Any, rows: int, tokens: int) -> CompiledStep:
        """Compiles the step for batches of `rows` rows of `tokens` tokens."""
        model = self.sharded_model
        replicated = PartitionSpec()
        empty_batch = DecodeBatch.empty(rows, tokens, self.limits)
        output_like = []

        in_specs = self._weight_specs, self._state_specs, replicated, replicated

        @self._shard_map(in_specs=in_specs, out_specs=(replicated, self._state_specs))
        def step(weights: Arrays, state: DecodeState, masks_NM: Array, batch: Array) -> tuple[Array, DecodeState]:
            output, state = self._step(weights, state, masks_NM, transfer.split(batch, empty_batch))
            output_like.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), output))
            return transfer.joined(output), state

        def abstract(spec: Any, tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=model.sharding(spec)), tree)

        with jax.set_mesh(model.mesh), model.matmul_precision():
            state = DecodeState(*map(abstract, self._state_specs, self.init_state.eval_shape()))
            batch = abstract(replicated, transfer.joined(empty_batch))
            masks_NM = abstract(
                replicated, np.zeros((self.limits.slots, mask_words(self.limits.vocabulary)), np.uint32)
            )
            lowered = jax.jit(step, donate_argnums=1).lower(weights, state, masks_NM, batch)
            target = self.kernels.target
            program = lowered.compile(decoding_options(target) | exchange_options(model.layout, target))
        return CompiledStep(program, output_like[-1])

    def _step(
        self, weights: Arrays, state: DecodeState, masks_NM: Array, batch: DecodeBatch
    ) -> tuple[StepOutput, DecodeState]:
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
        context = Context(
            inputs, key=None, mode="decode", layout=self._layout, kernels=self.kernels, reports_routes=self.routes
        )
        activations, caches = model.forward(weights, context, state.caches, part=slice(self._head))
        routes = [caches.pop(label)[ROUTES] for label in list(caches) if ROUTES in caches[label]]
        hidden_BSD = activations["hidden"]

        def head(x_BSD: Array) -> Arrays:
            return model.forward(weights, context, part=slice(self._head, self._head + 1), carry={"hidden": x_BSD})[0]

        def logits_of(x_BSD: Array) -> Array:
            """Returns a row of logits for each token. The barrier keeps one copy of them for all their uses."""
            return lax.optimization_barrier(head(x_BSD)["logits"].reshape(-1, self.limits.vocabulary))

        def score_prompts() -> Scores:
            return score(logits_of(hidden_BSD), batch.next_tokens_BS.ravel(), batch.wants_top_logprobs)

        is_prefill = length >= MIN_PREFILL_TOKENS
        last_B = jnp.maximum(batch.count_B - 1, 0)

        def sampling_places(x_BSD: Array) -> Array:
            return x_BSD[jnp.arange(rows), last_B, None] if is_prefill else x_BSD

        logits_RW = logits_of(sampling_places(hidden_BSD))
        fed_BT = sampling_places(inputs["tokens"])
        is_padding_BT = sampling_places(padding_BS)
        position_BT = sampling_places(inputs["positions"]) + 1
        sample = _sample_by_shortcut if self.has_shortcuts and length == 1 else _sample
        sampled, sampled_logprob_R = sample(logits_RW, state, masks_NM, batch, fed_BT, position_BT)
        token_BT = sampled.token_B.reshape(rows, -1)
        finite_B = (jnp.isfinite(hidden_BSD).all(axis=2) | padding_BS).all(axis=1)
        finite_B &= (jnp.isfinite(sampled.logprob_B).reshape(rows, -1) | is_padding_BT).all(axis=1)

        prompt_scores = None
        if is_prefill:
            placeholder = jax.tree.map(lambda x: x.repeat(length, axis=0), sampled)  # Only its shapes matter.
            prompt_scores = lax.cond(batch.wants_prompt_logprobs, score_prompts, lambda: placeholder)
        draft_R = None
        if self.mtp:
            next_BS = jnp.where(batch.next_tokens_BS == LAST_SAMPLED, token_BT, batch.next_tokens_BS)
            mtp_context = dataclasses.replace(context, inputs=inputs | {"next_tokens": next_BS})
            first, stop = self._mtp_segments.start, self._mtp_segments.stop
            carry = {"hidden": head(hidden_BSD)["hidden"]}  # After the final norm, as in training.
            carry, mtp_caches = model.forward(
                weights, mtp_context, state.caches, part=slice(first, stop - 1), carry=carry
            )
            carry = {"hidden": sampling_places(carry["hidden"])}
            carry, _ = model.forward(weights, mtp_context, part=slice(stop - 1, stop), carry=carry)
            caches |= mtp_caches
            # With the noise that the model itself will have at that position, the guess is right more often.
            params = _for_each_place(batch.sampling_params, token_BT.shape[1])
            draft_R, _ = sample_tokens(carry["logits"].reshape(logits_RW.shape), params, position_BT.ravel() + 1)

        # A sampled token is kept if all draft tokens before it were those that the model sampled.
        is_guessed_BT = jnp.pad(fed_BT[:, 1:] == token_BT[:, :-1], [(0, 0), (1, 0)], constant_values=True)
        is_kept_BT = jnp.cumprod(is_guessed_BT & ~is_padding_BT, axis=1) * batch.samples_B[:, None]
        counts_NW = state.counts_NW.at[batch.slot_B[:, None], token_BT].add(GENERATED * is_kept_BT, mode="drop")
        last_sampled_N = state.last_sampled_N.at[batch.slot_B].set(token_BT[:, 0], mode="drop")
        output = StepOutput(
            sampled, sampled_logprob_R, draft_R, finite_B, prompt_scores, jnp.stack(routes, axis=2) if routes else None
        )
        return output, DecodeState(caches, last_sampled_N, counts_NW, state.biases_NW)


def _for_each_place[T](by_row: T, places: int) -> T:
    return jax.tree.map(lambda x: x.repeat(places, axis=0), by_row)


def _sample(
    logits_RW: Array, state: DecodeState, masks_NM: Array, batch: DecodeBatch, fed_BT: Array, position_BT: Array
) -> tuple[Scores, Array]:
    """Adjusts the logits if any row asks for it, and returns the result of `sample_tokens` with the tokens scored.

    `fed_BT` are the tokens that the logits follow, of which all but a row's first are drafts. `position_BT` are the
    new tokens' positions, which seed their random draws together with the row's key.
    """
    places = fed_BT.shape[1]
    adjustments = batch.adjustments

    def adjust() -> Array:
        tables = (jnp.take(x, batch.slot_B, axis=0, mode="clip") for x in (state.counts_NW, state.biases_NW, masks_NM))
        counts_BW, biases_BW, mask_BM = tables
        drafts_BTW = jax.nn.one_hot(fed_BT.at[:, 0].set(-1), counts_BW.shape[1], dtype=jnp.int32).cumsum(axis=1)
        counts_RW = (counts_BW[:, None] + GENERATED * drafts_BTW).reshape(logits_RW.shape)
        params, biases_RW, mask_RM = _for_each_place((adjustments, biases_BW, mask_BM), places)
        return adjusted(logits_RW, params, counts_RW, biases_RW, mask_RM, position_BT.ravel())

    adjusted_RW = lax.cond(_is_adjusted(adjustments, position_BT), adjust, lambda: logits_RW)
    token_R, logprob_R = sample_tokens(adjusted_RW, _for_each_place(batch.sampling_params, places), position_BT.ravel())
    return score(logits_RW, token_R, batch.wants_top_logprobs), logprob_R


def _sample_by_shortcut(
    logits_RW: Array, state: DecodeState, masks_NM: Array, batch: DecodeBatch, fed_BT: Array, position_BT: Array
) -> tuple[Scores, Array]:
    """Like `_sample` for rows of one token, by a shorter way if all are greedy, or have no more than a temperature.

    On a GPU each branch costs some ten microseconds, and one that leaves the logits alone copies them. In the two
    shortcuts the other parameters are constants, and so XLA removes their branches.
    """
    params = batch.sampling_params
    is_random_R = params.temperature_B > 0
    is_cut = (is_random_R & ((params.top_k_B > 0) | (params.top_p_B < 1))).any()
    needs_all = is_cut | _is_adjusted(batch.adjustments, position_BT) | batch.wants_top_logprobs

    def shortcut(temperature_R: Array) -> tuple[Scores, Array]:
        top_k_R, top_p_R = jnp.zeros_like(params.top_k_B), jnp.ones_like(params.top_p_B)
        uncut = params._replace(temperature_B=temperature_R, top_k_B=top_k_R, top_p_B=top_p_R)
        token_R, logprob_R = sample_tokens(logits_RW, uncut, position_BT.ravel())
        return score(logits_RW, token_R, jnp.array(False)), logprob_R

    branches = (
        lambda: shortcut(jnp.zeros_like(params.temperature_B)),
        lambda: shortcut(params.temperature_B),
        lambda: _sample(logits_RW, state, masks_NM, batch, fed_BT, position_BT),
    )
    return lax.switch(jnp.where(needs_all, 2, is_random_R.any()), branches)


def _is_adjusted(adjustments: Adjustments, position_BT: Array) -> Array:
    return (adjustments.has_tables_B | (position_BT[:, 0] < adjustments.masked_until_B)).any()


def _with_tables(state: DecodeState, slot: Array, counts_W: Array, biases_W: Array) -> DecodeState:
    counts_NW = state.counts_NW.at[slot].set(counts_W, mode="drop")
    return state._replace(counts_NW=counts_NW, biases_NW=state.biases_NW.at[slot].set(biases_W, mode="drop"))


def _copied(state: DecodeState, slots: Array, pages: Array) -> DecodeState:
    """Copies one slot's and one page's part of every cache. Each pair is a source and a target, which may not exist."""

    def copy(name: str, cache: Array) -> Array:
        source, target = pages if name in Pages._fields else slots
        return cache.at[target].set(jnp.take(cache, source, axis=0, mode="clip"), mode="drop")

    caches = {label: {name: copy(name, x) for name, x in cache.items()} for label, cache in state.caches.items()}
    return state._replace(caches=caches)
