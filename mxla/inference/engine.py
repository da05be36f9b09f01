"""In-flight batching: requests join and leave between steps."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.requests import Finish, OutputDelta, Request, Token
from mxla.inference.sampling import Draws, Scores
from mxla.inference.scheduler import ScheduledRow, Scheduler, Sequence
from mxla.inference.step import LATEST, DecodeBatch, DecodeStep, Result
from mxla.inference.text import IncrementalDetokenizer, StopStringMatcher, hidden_stop
from mxla.runtime.blocks import Arrays

_FLOAT32 = np.finfo(np.float32)


@dataclasses.dataclass(eq=False, kw_only=True)
class RunningRequest(Sequence):
    request: Request
    tokenizer: Tokenizer
    key: np.ndarray
    speller: IncrementalDetokenizer
    stopper: StopStringMatcher
    scored: list[Token] = dataclasses.field(default_factory=list)  # Of the prompt.
    spelt: int = 0  # Characters.
    over: bool = False

    @classmethod
    def of(cls, request: Request, tokenizer: Tokenizer) -> "RunningRequest":
        return cls(
            list(request.prompt),
            len(request.prompt) + max(request.max_tokens - 1, 0),
            request=request,
            tokenizer=tokenizer,
            key=np.random.SeedSequence(request.seed).generate_state(2),
            speller=IncrementalDetokenizer(tokenizer, request.prompt),
            stopper=StopStringMatcher(request.stops),
        )

    @property
    def draws(self) -> Draws:
        temperature, top_k = min(self.request.temperature, float(_FLOAT32.max)), min(self.request.top_k, 2**30)
        penalty = min(max(self.request.repetition_penalty, 1e-6), 1e6)  # Logits must stay finite.
        top_p, min_p = np.float32(self.request.top_p), np.float32(self.request.min_p)
        return Draws(np.float32(temperature), np.int32(top_k), top_p, self.key, min_p, np.float32(penalty))

    def append_token(self, token: Token) -> OutputDelta:
        request = self.request
        count = len(self.tokens) - len(request.prompt) + 1
        prompt, new = self.scored if count == 1 else [], [token._replace(place=self.spelt)][: request.max_tokens]
        self.tokens.append(token.id)
        ended = bool(new) and token.id in request.end_tokens
        last = ended or count >= request.max_tokens
        text = ""
        if new and not ended:
            name = self.tokenizer.decode([token.id], special=True) if token.id in request.named else ""
            text = self.speller.add(token.id) + (name or hidden_stop(self.tokenizer, token.id, request.stops))
        text += self.speller.rest() if last else ""
        self.spelt += len(text)
        text = self.stopper.add(text, last=last)
        finish: Finish | None = "stop" if ended or self.stopper.stopped else "length" if last else None
        return OutputDelta(text, new, prompt, finish)


class Engine:
    """For one thread. With `ahead`, the next steps are queued before the last are read, so a GPU never waits."""

    def __init__(self, program: DecodeStep, weights: Arrays, tokenizer: Tokenizer, *, ahead: bool) -> None:
        self.limits, self.scheduler = program.limits, Scheduler[RunningRequest](program.limits)
        self.compiled: dict[tuple[int, int], jax.stages.Compiled] = {}
        self._program, self._tokenizer, self._ahead = program, tokenizer, ahead
        self._weights = program.arranged(weights)
        self._unread: list[tuple[list[ScheduledRow[RunningRequest]], Result]] = []
        with jax.set_mesh(program.network.mesh):
            self._memory = program.empty()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._unread)

    def warm_up(self) -> Iterator[None]:
        """Compiles and runs each shape, and yields after each. Otherwise a shape is compiled when it is first met."""
        for shape in self.limits.shapes:
            jax.block_until_ready(self._run(DecodeBatch.empty(*shape, self.limits)))
            yield

    def add(self, request: Request) -> RunningRequest:
        """The prompt's ids must be in the vocabulary."""
        job = RunningRequest.of(request, self._tokenizer)
        if not len(request.prompt) or job.end > self.limits.length:
            raise ValueError(f"a request for {job.end} positions needs a prompt, and at most {self.limits.length}")
        if request.repetition_penalty != 1 and not self.limits.penalized:
            raise ValueError("a repetition penalty needs an engine whose limits are `penalized`")
        self.scheduler.waiting.append(job)
        return job

    def cancel(self, job: RunningRequest) -> None:
        if not job.over:
            job.over = True
            self.scheduler.remove(job)

    def step(self) -> list[tuple[RunningRequest, OutputDelta]]:
        """Advances every running job."""
        started = [(rows, self._run(self._batch(rows))) for rows in self.scheduler.plan()]
        done, self._unread = (self._unread, started) if self._ahead else (started, [])
        return [piece for rows, result in done for piece in self._read(rows, jax.device_get(result))]

    def complete(self, requests: Iterable[Request]) -> list[OutputDelta]:
        pieces: dict[RunningRequest, list[OutputDelta]] = {self.add(request): [] for request in requests}
        while self.busy:
            for job, piece in self.step():
                pieces[job].append(piece)
        return list(map(OutputDelta.joined, pieces.values()))

    def _batch(self, rows: list[ScheduledRow[RunningRequest]]) -> DecodeBatch:
        shape = next((n, size) for n, size in self.limits.shapes if n >= len(rows) and size >= rows[0].size)
        batch = DecodeBatch.empty(*shape, self.limits)
        for n, (job, first, size, slot, pages, _) in enumerate(rows):
            request, following = job.request, job.tokens[first + 1 : first + size + 1]
            batch.tokens_BS[n, :size] = job.tokens[first : first + size] or LATEST
            batch.following_BS[n, : len(following)] = following
            batch.first_B[n], batch.count_B[n], batch.slot_B[n] = first, size, slot
            batch.table_BP[n, : len(pages)] = pages
            for column, x in zip(batch.draws, job.draws, strict=True):
                column[n] = x
            batch.alternatives[...] |= request.alternatives > 0
            batch.scores_prompts[...] |= request.scores_prompt
        return batch

    def _run(self, batch: DecodeBatch) -> Result:
        if (shape := batch.tokens_BS.shape) not in self.compiled:
            self.compiled[shape] = self._program.compile(self._weights, *shape)
        result, self._memory = self.compiled[shape](self._weights, self._memory, batch)
        # Simulated devices share a few threads, and could wait for each other in two steps at once.
        return result if self._program.kernels.target.gpu else jax.block_until_ready(result)

    def _read(
        self, rows: list[ScheduledRow[RunningRequest]], result: Result
    ) -> Iterator[tuple[RunningRequest, OutputDelta]]:
        for n, row in enumerate(rows):
            job, request = row.sequence, row.sequence.request
            if job.over:
                continue
            if not result.finite_B[n]:
                self.cancel(job)
                yield job, OutputDelta("", [], [], "error")
                continue
            if request.scores_prompt and result.prompts:  # A job that is fed again has some of them already.
                places = range(len(job.scored), min(row.first + row.size, len(request.prompt) - 1))
                job.scored += [_token(result.prompts, place - row.first, request.alternatives) for place in places]
            if row.draws:
                job.unread -= 1
                piece = job.append_token(_token(result.drawn, n, request.alternatives))
                if piece.finish:
                    self.cancel(job)
                yield job, piece


def _token(scores: Scores, row: int, alternatives: int) -> Token:
    top = zip(*(x[row, :alternatives].tolist() for x in scores[2:]), strict=True)
    return Token(int(scores.token_B[row]), float(scores.logprob_B[row]), list(top))
