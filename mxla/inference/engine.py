"""The inference engine, with continuous batching: requests join and leave the batch between steps.

In each step the scheduler picks the tokens to run, the engine packs them into batches for the compiled `DecodeStep`,
and the sampled tokens are read back and turned into text.

The design is vLLM's. A running request holds a *slot*, which indexes its state of a fixed size on the device, and
*pages* of the KV cache. A *row* of a batch is the tokens of one request. A decode batch has many rows of one token, and
a prefill batch has a single row. `limits` are the sizes that the engine was built for.

Array names end in their dimensions: B rows, S tokens in a row, P entries of a block table, and N top log probabilities.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.requests import Finish, OutputDelta, Request, Token
from mxla.inference.sampling import SamplingParams, Scores
from mxla.inference.scheduler import ScheduledRow, Scheduler, Sequence
from mxla.inference.step import LAST_SAMPLED, CompiledStep, DecodeBatch, DecodeStep, StepOutput
from mxla.inference.text import IncrementalDetokenizer, StopStringMatcher, special_token_in_stops
from mxla.runtime.blocks import Arrays

type _Rows = list[ScheduledRow[RunningRequest]]

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclasses.dataclass(eq=False, kw_only=True)
class RunningRequest(Sequence):
    """A request in progress: the scheduler's `Sequence`, with the state that turns its new tokens into text."""

    request: Request
    tokenizer: Tokenizer
    key: np.ndarray  # Its JAX random key, as two uint32 values.
    detokenizer: IncrementalDetokenizer
    stop_matcher: StopStringMatcher
    prompt_logprobs: list[Token] = dataclasses.field(default_factory=list)  # The prompt's tokens scored so far.
    text_length: int = 0  # Characters generated so far.
    finished: bool = False

    @classmethod
    def of(cls, request: Request, tokenizer: Tokenizer) -> "RunningRequest":
        """Creates the state of a request that has not started."""
        return cls(
            tokens=list(request.prompt),
            # `end` is the most positions that are fed to the model. The last new token is not fed back.
            end=len(request.prompt) + max(request.max_tokens - 1, 0),
            request=request,
            tokenizer=tokenizer,
            key=np.random.SeedSequence(request.seed).generate_state(2),
            detokenizer=IncrementalDetokenizer(tokenizer, request.prompt),
            stop_matcher=StopStringMatcher(request.stops),
        )

    @functools.cached_property
    def sampling_params(self) -> SamplingParams:
        """The request's sampling parameters as scalars, clamped to what the device's types hold."""
        request = self.request
        return SamplingParams(
            temperature_B=np.float32(min(request.temperature, _FLOAT32_MAX)),
            top_k_B=np.int32(min(request.top_k, 2**30)),
            top_p_B=np.float32(request.top_p),
            key_B2=self.key,
            min_p_B=np.float32(request.min_p),
            penalty_B=np.float32(min(max(request.repetition_penalty, 1e-6), 1e6)),  # The logits must stay finite.
        )

    def append_token(self, token: Token) -> OutputDelta:
        """Adds a sampled token, and returns the output that it releases.

        A request with `max_tokens=0` only scores its prompt. The token that is sampled for it is not output.
        """
        request = self.request
        self.tokens.append(token.id)
        num_generated = len(self.tokens) - len(request.prompt)
        is_output = request.max_tokens > 0
        is_end_token = is_output and token.id in request.end_tokens
        is_last = is_end_token or num_generated >= request.max_tokens
        new_tokens = [token._replace(text_offset=self.text_length)] if is_output else []

        text = ""
        if is_output and not is_end_token:
            text = self.detokenizer.add(token.id) + self._special_token_text(token.id)
        if is_last:
            text += self.detokenizer.flush()
        self.text_length += len(text)
        text = self.stop_matcher.add(text, last=is_last)

        finish: Finish | None = None
        if is_end_token or self.stop_matcher.stopped:
            finish = "stop"
        elif is_last:
            finish = "length"
        prompt_logprobs = self.prompt_logprobs if num_generated == 1 else []
        return OutputDelta(text, new_tokens, prompt_logprobs, finish)

    def _special_token_text(self, token: int) -> str:
        """Returns a special token's name if the request keeps it in the text or a stop string contains it, else ""."""
        if token in self.request.visible_special_tokens and (name := self.tokenizer.decode([token], special=True)):
            return name
        return special_token_in_stops(self.tokenizer, token, self.request.stops)


class _Launched(NamedTuple):
    """A batch that the devices have been given."""

    rows: _Rows
    step: CompiledStep
    output: jax.Array


class Engine:
    """Runs many requests at once on one model. It is not thread-safe.

    `add` requests, then call `step` while `busy`; `complete` does both. The engine empties the dictionary `weights`
    as it rearranges them, so that the model is not held twice. With `ahead` (asynchronous scheduling), each step is
    launched before the previous one's results are read, so that a GPU never waits for the host.
    """

    def __init__(self, decode_step: DecodeStep, weights: Arrays, tokenizer: Tokenizer, *, ahead: bool) -> None:
        self.limits = decode_step.limits
        self.scheduler = Scheduler[RunningRequest](decode_step.limits)
        self.compiled: dict[tuple[int, int], CompiledStep] = {}  # By batch shape: rows, and tokens per row.
        self._decode_step = decode_step
        self._tokenizer = tokenizer
        self._ahead = ahead
        self._weights = decode_step.arrange_weights(weights)
        self._in_flight: list[_Launched] = []  # Batches that are launched but not yet read.
        with jax.set_mesh(decode_step.sharded_model.mesh):
            self._state = decode_step.init_state()

    @property
    def busy(self) -> bool:
        """Whether `step` has any work left."""
        return bool(self.scheduler.waiting or self.scheduler.running or self._in_flight)

    def warm_up(self) -> Iterator[None]:
        """Compiles and runs every batch shape, and yields after each. Without it, a shape is compiled on first use."""
        for num_rows, num_tokens in self.limits.shapes:
            self._launch([], DecodeBatch.empty(num_rows, num_tokens, self.limits)).output.block_until_ready()
            yield

    def add(self, request: Request) -> RunningRequest:
        """Queues a request, and returns its handle. The caller must check that its ids are in the vocabulary.

        Raises `ValueError` if the prompt is empty, if the request may need more than `limits.length` positions, or if
        it has a repetition penalty that the engine was not built for.
        """
        running = RunningRequest.of(request, self._tokenizer)
        if not len(request.prompt) or running.end > self.limits.length:
            raise ValueError(f"a request for {running.end} positions needs a prompt, and at most {self.limits.length}")
        # `limits.penalty_vocab_size` is 0 if the engine keeps no record of the tokens that a request has seen.
        if request.repetition_penalty != 1 and not self.limits.penalty_vocab_size:
            raise ValueError("a repetition penalty needs an engine whose limits have a `penalty_vocab_size`")
        self.scheduler.waiting.append(running)
        return running

    def cancel(self, running: RunningRequest) -> None:
        """Ends a request and frees its slot and pages. Does nothing if it has already finished."""
        if not running.finished:
            running.finished = True
            self.scheduler.remove(running)

    def step(self) -> list[tuple[RunningRequest, OutputDelta]]:
        """Runs one scheduling round of prefill and decode, and returns the new output of each request that has some.

        With `ahead`, the output is that of the previous round. A request whose delta has a `finish` has left the
        engine. Activations that are not finite raise nothing, and end their request with `finish="error"`.
        """
        launched = [self._launch(rows, self._make_batch(rows)) for rows in self.scheduler.schedule()]
        if self._ahead:
            to_read = self._in_flight
            self._in_flight = launched
        else:
            to_read = launched
            self._in_flight = []
        outputs: list[tuple[RunningRequest, OutputDelta]] = []
        for rows, step, output in to_read:
            outputs.extend(self._read(rows, step.read(output)))
        return outputs

    def complete(self, requests: Iterable[Request]) -> list[OutputDelta]:
        """Runs the requests to their ends, and returns each one's whole output, in order. The engine must be idle."""
        deltas: dict[RunningRequest, list[OutputDelta]] = {self.add(request): [] for request in requests}
        while self.busy:
            for running, delta in self.step():
                deltas[running].append(delta)
        return [OutputDelta.joined(parts) for parts in deltas.values()]

    def _make_batch(self, rows: _Rows) -> DecodeBatch:
        """Packs the rows, which have equally many tokens, into the smallest batch shape that holds them."""
        num_rows, num_tokens = next(
            (num_rows, num_tokens)
            for num_rows, num_tokens in self.limits.shapes
            if num_rows >= len(rows) and num_tokens >= rows[0].size
        )
        batch = DecodeBatch.empty(num_rows, num_tokens, self.limits)
        for index, row in enumerate(rows):
            tokens = row.sequence.tokens
            stop = row.start + row.size
            # The slice is empty if the token to feed is still on the device. `LAST_SAMPLED` then stands for it.
            batch.tokens_BS[index, : row.size] = tokens[row.start : stop] or LAST_SAMPLED
            if next_tokens := tokens[row.start + 1 : stop + 1]:  # The labels with which a prompt is scored.
                batch.next_tokens_BS[index, : len(next_tokens)] = next_tokens
            batch.block_table_BP[index, : len(row.pages)] = row.pages
        # Filled by column, since the GPU may be waiting.
        columns = batch.start_B, batch.count_B, batch.length_B, batch.slot_B, *batch.sampling_params
        by_row = [(row.start, row.size, row.length, row.slot, *row.sequence.sampling_params) for row in rows]
        for column_B, values in zip(columns, zip(*by_row, strict=True), strict=True):
            column_B[: len(rows)] = values
        batch.wants_top_logprobs[...] = any(row.sequence.request.alternatives > 0 for row in rows)
        batch.wants_prompt_logprobs[...] = any(row.sequence.request.scores_prompt for row in rows)
        return batch

    def _launch(self, rows: _Rows, batch: DecodeBatch) -> _Launched:
        """Launches the step on a batch, after compiling it if the shape is new. On a GPU it returns at once."""
        shape = batch.tokens_BS.shape
        if shape not in self.compiled:
            self.compiled[shape] = self._decode_step.compile(self._weights, *shape)
        output, self._state = self.compiled[shape].launch(self._weights, self._state, batch)
        if not self._decode_step.kernels.target.gpu:
            # Simulated devices share a few threads, and could deadlock if two steps ran at once.
            jax.block_until_ready(output)
        return _Launched(rows, self.compiled[shape], output)

    def _read(self, rows: _Rows, output: StepOutput) -> Iterator[tuple[RunningRequest, OutputDelta]]:
        """Hands a batch's results to its requests, and yields their new output. Finished requests leave the batch."""
        for index, row in enumerate(rows):
            running = row.sequence
            request = running.request
            if running.finished:
                continue
            if not output.finite_B[index]:
                self.cancel(running)
                yield running, OutputDelta(text="", tokens=[], prompt=[], finish="error")
                continue
            if request.scores_prompt and output.prompt_scores:
                # A preempted request is prefilled again, and has some of these scores already.
                stop = min(row.start + row.size, len(request.prompt) - 1)
                for position in range(len(running.prompt_logprobs), stop):
                    # `prompt_scores` has an entry for each token of the prefill batch, whose only row is this one.
                    token = _token_at(output.prompt_scores, position - row.start, request.alternatives)
                    running.prompt_logprobs.append(token)
            if row.samples:  # A new token follows every row but an unfinished prefill's.
                running.num_unread -= 1  # The scheduler counted this token as on its way when it planned the step.
                delta = running.append_token(_token_at(output.sampled, index, request.alternatives))
                if delta.finish:
                    self.cancel(running)
                yield running, delta


def _token_at(scores: Scores, index: int, num_alternatives: int) -> Token:
    """Returns one entry of `scores` as a `Token`, with the likeliest `num_alternatives` tokens beside it."""
    alternatives = []
    if num_alternatives:
        top_tokens = scores.top_tokens_BN[index, :num_alternatives].tolist()
        top_logprobs = scores.top_logprobs_BN[index, :num_alternatives].tolist()
        alternatives = list(zip(top_tokens, top_logprobs, strict=True))
    return Token(int(scores.token_B[index]), float(scores.logprob_B[index]), alternatives)
