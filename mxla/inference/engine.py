"""The inference engine, with continuous batching: requests join and leave the batch between steps.

In each step the scheduler picks the tokens to run, the `Runner` runs them on the model, and the sampled tokens are read
back and turned into text.

The design is vLLM's. A running request holds a *slot*, which indexes its state of a fixed size on the device, and
*pages* of the KV cache. A *row* of a batch is the tokens of one request. `limits` are the sizes that the engine was
built for. Array names end in their dimensions: B rows, R sampled tokens of all rows, and N top log probabilities.
"""

import concurrent.futures
import dataclasses
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.requests import OutputDelta, Request, Token
from mxla.inference.runner import Launched, Row, Runner
from mxla.inference.running import RunningRequest
from mxla.inference.sampling import Scores
from mxla.inference.scheduler import Fork, Scheduler
from mxla.inference.speculation import Budget, DraftModel
from mxla.inference.step import DecodeStep, StepOutput
from mxla.runtime.blocks import Arrays

type _Outputs = list[tuple[RunningRequest, OutputDelta]]

_MASK_THREADS = 4
_MASK_SECONDS = 0.005  # How long a step waits for the grammars' new masks. A later one misses that step alone.


@dataclasses.dataclass
class SpeculationCounts:
    """Totals over the rows of decode batches."""

    passes: int = 0
    drafted: int = 0
    accepted: int = 0


class Engine:
    """Runs many requests at once on one model. It is not thread-safe.

    `add` requests, then call `step` while `busy`; `complete` does both. The engine empties the dictionary `weights`
    as it rearranges them, so that the model is not held twice. With `ahead` (asynchronous scheduling), each step is
    launched before the previous one's results are read, so that a GPU never waits for the host. Speculation and
    grammars need each token at once, and suspend that.

    It speculates if the step's limits have `draft_tokens`: with `draft`, or else with the step's MTP layer. Its
    `budget` pauses that while it does not pay, and may be set to None.
    """

    def __init__(
        self,
        decode_step: DecodeStep,
        weights: Arrays,
        tokenizer: Tokenizer,
        *,
        ahead: bool,
        draft: Runner | None = None,
    ) -> None:
        self.limits = decode_step.limits
        self.scheduler = Scheduler[RunningRequest](self.limits)
        self.runner = Runner(decode_step, weights, self.limits.shapes)
        self.draft = DraftModel(draft) if draft else None
        self.budget: Budget | None = Budget()
        self.speculation = SpeculationCounts()
        self._tokenizer = tokenizer
        self._ahead = ahead
        self._in_flight: list[Launched] = []  # Batches that are launched but not yet read.
        self._mask_threads = concurrent.futures.ThreadPoolExecutor(_MASK_THREADS, "grammar")
        self._pending_masks: dict[concurrent.futures.Future[np.ndarray], RunningRequest] = {}
        self._new_masks: list[concurrent.futures.Future[np.ndarray]] = []  # Those that no step has waited for.

    @property
    def busy(self) -> bool:
        """Whether `step` has any work left."""
        return bool(self.scheduler.waiting or self.scheduler.running or self._in_flight)

    @property
    def runners(self) -> list[Runner]:
        return [self.runner, self.draft.runner] if self.draft else [self.runner]

    @property
    def num_compiled(self) -> int:
        return sum(len(runner.compiled) for runner in self.runners)

    def warm_up(self) -> Iterator[None]:
        """Compiles and runs every batch shape, and yields after each. Without it, a shape is compiled on first use."""
        for runner in self.runners:
            yield from runner.warm_up()

    def sleep(self) -> None:
        """Frees the weights and the KV cache, as vLLM's `sleep` does. The engine must be idle."""
        if self.busy:
            raise RuntimeError("the engine has requests whose caches were computed with its present weights")
        self.runner.unload()
        self.scheduler.free_pages.forget()

    def wake(self, weights: Arrays) -> None:
        """Takes new weights after `sleep`, and empties that dictionary. The compiled steps are kept."""
        self.runner.load(weights)

    def add(self, request: Request) -> RunningRequest:
        """Queues a request, and returns its handle. The caller must check that its ids are in the vocabulary.

        Raises `ValueError` if the prompt is empty, or if the request may need more than `limits.length` positions.
        """
        running = RunningRequest.of(request, self._tokenizer)
        if not len(request.prompt) or running.end > self.limits.length:
            raise ValueError(f"a request for {running.end} positions needs a prompt, and at most {self.limits.length}")
        running.in_lockstep = bool(running.matcher or self.limits.draft_tokens)
        if running.matcher:
            self._ask_for_mask(running)
        elif request.min_tokens:
            running.mask = running.next_mask(self.limits.vocabulary)
        self.scheduler.waiting.append(running)
        return running

    def cancel(self, running: RunningRequest) -> None:
        """Ends a request and frees its slot and pages. Does nothing if it has already finished."""
        if not running.finished:
            running.finished = True
            self.scheduler.remove(running)

    def step(self) -> _Outputs:
        """Runs one scheduling round of prefill and decode, and returns the new output of each request that has some.

        With `ahead`, the output is that of the previous round. A request whose delta has a `finish` has left the
        engine. Activations that are not finite, and a grammar that fails, raise nothing. They end their request with
        `finish="error"`.
        """
        outputs = self._collect_masks()
        began, num_compiled = time.perf_counter(), self.num_compiled
        planned = self.scheduler.schedule()
        launched = []
        speculates = False
        for work in planned:
            if isinstance(work, Fork):
                work.follower.forked_from = work.leader
                self.runner.fork(work)
                continue
            if speculates := self._speculates(work):
                work = self._with_drafts(work)
            self.runner.prepare(work)
            launched.append(self.runner.launch(work))
        if self._ahead and not any(running.in_lockstep for running in self.scheduler.running):
            to_read, self._in_flight = self._in_flight, launched
        else:
            to_read, self._in_flight = self._in_flight + launched, []
        for batch in to_read:
            outputs += self._read(batch)
        if self.budget and len(planned) == len(launched) == 1 and self.num_compiled == num_compiled:
            self._record(self.budget, launched[0].rows, time.perf_counter() - began, outputs, speculated=speculates)
        return outputs

    def complete(self, requests: Iterable[Request]) -> list[OutputDelta]:
        """Runs the requests to their ends, and returns each one's whole output, in order. The engine must be idle."""
        deltas: dict[RunningRequest, list[OutputDelta]] = {self.add(request): [] for request in requests}
        while self.busy:
            for running, delta in self.step():
                deltas[running].append(delta)
        return [OutputDelta.joined(parts) for parts in deltas.values()]

    def _ask_for_mask(self, running: RunningRequest) -> None:
        """Holds a request back while another thread finds what its grammar allows next."""
        running.is_held = True
        future = self._mask_threads.submit(running.next_mask, self.limits.vocabulary)
        self._pending_masks[future] = running
        self._new_masks.append(future)

    def _collect_masks(self) -> _Outputs:
        """Releases the requests whose masks are ready, and ends those whose grammar has failed."""
        outputs: _Outputs = []
        if not self._pending_masks:
            return outputs
        if all(running.is_held for running in self.scheduler.running):
            concurrent.futures.wait(self._pending_masks, _MASK_SECONDS, concurrent.futures.FIRST_COMPLETED)
        concurrent.futures.wait(self._new_masks, _MASK_SECONDS)
        self._new_masks = []
        for future in [future for future in self._pending_masks if future.done()]:
            running = self._pending_masks.pop(future)
            try:
                running.mask = future.result()
                running.is_held = False
            except Exception as error:  # Whatever a grammar does, the other requests go on.
                outputs += self._fail(running, OutputDelta.failed(str(error)))
        return outputs

    def _fail(self, running: RunningRequest, failure: OutputDelta) -> _Outputs:
        if running.finished:
            return []
        self.cancel(running)
        return [(running, failure)]

    def _speculates(self, rows: Sequence[Row]) -> bool:
        is_decode = all(row.samples and row.size == 1 for row in rows)
        fits = is_decode and len(rows) <= self.limits.speculating_rows
        return fits and (self.budget is None or self.budget.allows(len(rows)))

    def _with_drafts(self, rows: list[Row]) -> list[Row]:
        """Adds draft tokens to decode rows. A grammar's mask is for one position, so its row gets none."""
        counts = [0 if row.sequence.matcher else self.scheduler.room_for_drafts(row.sequence) for row in rows]
        rows = [row._replace(pages=row.sequence.pages) for row in rows]
        proposals = self.draft.propose(rows, counts) if self.draft else [row.sequence.drafts for row in rows]
        # A draft model's vocabulary may be padded further.
        vocabulary = self.limits.vocabulary
        return [
            row._replace(drafts=tuple(min(token, vocabulary - 1) for token in drafts[:count]))
            for row, drafts, count in zip(rows, proposals, counts, strict=True)
        ]

    def _record(
        self, budget: Budget, rows: Sequence[Row], seconds: float, outputs: _Outputs, *, speculated: bool
    ) -> None:
        """Tells the budget the time of a round that had one batch."""
        if speculated:
            budget.record_speculation(len(rows), seconds, tokens=len(outputs))
        elif rows[0].size == 1 and len(rows) <= self.limits.speculating_rows:
            budget.record_plain(len(rows), seconds)

    def _read(self, batch: Launched) -> _Outputs:
        """Hands a batch's results to its requests, and returns their new output. Finished requests leave the batch."""
        output = batch.read()
        # This loop runs once for each token while a GPU may be waiting, and lists are quicker to index than arrays.
        finite = output.finite_B.tolist()
        columns_R = output.sampled.token_B, output.sampled.logprob_B, output.sampled_logprob_R
        sampled = list(zip(*(column_R.tolist() for column_R in columns_R), strict=True))
        outputs: _Outputs = []
        for index, row in enumerate(batch.rows):
            running = row.sequence
            if not finite[index]:
                # Those that have copied its cache would not notice, since the cache holds no NaN.
                forks = [other for other in self.scheduler.running if other.forked_from is running]
                for failed in (running, *forks):
                    outputs += self._fail(failed, OutputDelta.failed())
            if running.finished:
                continue
            if output.routes_BSLK is not None:
                running.routes.append((row.start, output.routes_BSLK[index, : row.size].astype(np.int16)))
            if running.request.scores_prompt and output.prompt_scores:
                _score_prompt(row, output.prompt_scores)
            deltas = self._append(row, output, sampled, index * batch.places) if row.samples else []
            self.scheduler.offer(row, stop=row.start + row.size + max(len(deltas) - 1, 0))
            if deltas and deltas[-1].finish:
                self.cancel(running)
            elif deltas and running.matcher:
                self._ask_for_mask(running)
            outputs += [(running, delta) for delta in deltas]
        return outputs

    def _append(
        self, row: Row, output: StepOutput, sampled: Sequence[tuple[int, float, float]], first: int
    ) -> list[OutputDelta]:
        """Appends a row's new token, and one more for each draft that was right. `first` is its place in the output.

        `sampled` has the output's tokens, each with its two log probabilities.
        """
        running = row.sequence
        running.num_unread -= 1  # The scheduler counted one token as on its way when it planned the step.
        deltas = []
        for place, draft in enumerate((*row.drafts, None), first):
            token, logprob, sampled_logprob = sampled[place]
            alternatives = _alternatives(output.sampled, place, running.request.alternatives)
            deltas.append(running.append_token(token, logprob, alternatives, sampled_logprob))
            if output.draft_R is not None:
                running.drafts = (int(output.draft_R[place]),)
            if deltas[-1].finish or token != draft:
                break
            running.num_computed += 1
        self.speculation.passes += 1
        self.speculation.drafted += len(row.drafts)
        self.speculation.accepted += len(deltas) - 1
        return deltas


def _score_prompt(row: Row, scores: Scores) -> None:
    """Keeps the scores of a prefill row's prompt tokens. A preempted request has some of them already."""
    running = row.sequence
    stop = min(row.start + row.size, len(running.request.prompt) - 1)
    for position in range(len(running.prompt_logprobs), stop):
        index = position - row.start
        alternatives = _alternatives(scores, index, running.request.alternatives)
        running.prompt_logprobs.append(Token(int(scores.token_B[index]), float(scores.logprob_B[index]), alternatives))


def _alternatives(scores: Scores, index: int, count: int) -> list[tuple[int, float]]:
    """Returns the likeliest `count` tokens of one entry of `scores`, with their log probabilities."""
    if not count:
        return []
    tokens = scores.top_tokens_BN[index, :count].tolist()
    return list(zip(tokens, scores.top_logprobs_BN[index, :count].tolist(), strict=True))
