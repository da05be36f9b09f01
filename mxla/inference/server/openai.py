"""OpenAI's completions and chat completions."""

import contextlib
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, FailFast, Field, model_validator

from mxla.inference.defaults import Sampling
from mxla.inference.requests import OutputDelta, Request, Token
from mxla.inference.sampling import ALTERNATIVES
from mxla.inference.server.bodies import Body, Fields, Served, seeds
from mxla.inference.server.chat_limits import check_conversation, check_request
from mxla.inference.text import BROKEN, spelling, spelt

type Json = dict[str, Any]

_Natural = Annotated[int, Field(ge=0)]
_Alternatives = Annotated[int, Field(ge=0, le=ALTERNATIVES)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_IDLE: dict[str, Sequence[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    prompts = value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]
    if not all(isinstance(x, str) or (isinstance(x, list) and set(map(type, x)) <= {int}) for x in prompts):
        raise ValueError("give a text, a list of token ids, or a list of either")
    return prompts


class _StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # Padding against eavesdroppers, which is never sent.


class Generation(Body):
    ignored = "user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"
    kind: ClassVar[tuple[str, str, str]]  # The prefix of its id, and the `object` of a reply and of a chunk.

    model: str = ""  # There is one, whatever it is called.
    max_tokens: _Natural | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: int | None = None
    stop: Annotated[list[_Stop], FailFast(), Field(max_length=32, default_factory=list), BeforeValidator(_as_list)]
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def choice(self, served: Served, number: int, request: Request, piece: OutputDelta, *, first: bool) -> Json:
        raise NotImplementedError

    def reply(self, served: Served, requests: Sequence[Request], answers: Sequence[OutputDelta]) -> Json:
        choices = [self.choice(served, n, requests[n], answer, first=True) for n, answer in enumerate(answers)]
        usage = self._usage(requests, sum(len(answer.tokens) for answer in answers))
        return self._heading(served) | {"choices": choices, "usage": usage}

    async def chunks(
        self, served: Served, requests: Sequence[Request], pieces: AsyncGenerator[tuple[int, OutputDelta]]
    ) -> AsyncGenerator[Json]:
        heading, begun, count = self._heading(served), set(), 0
        async with contextlib.aclosing(pieces):
            async for number, piece in pieces:
                yield heading | {
                    "choices": [self.choice(served, number, requests[number], piece, first=number not in begun)]
                }
                begun.add(number)
                count += len(piece.tokens)
        if self.stream_options.include_usage:
            yield heading | {"choices": [], "usage": self._usage(requests, count)}

    def _draws(
        self, served: Served, prompt: list[int], count: int, end_tokens: Sequence[int], **scoring: Any
    ) -> list[Request]:
        top_k = 0 if self.top_k == -1 else self.top_k
        sampling = served.sampling(Sampling(self.temperature, top_k, self.top_p, self.min_p, self.repetition_penalty))
        fields = {"end_tokens": () if self.ignore_eos else end_tokens, "stops": self.stop, **sampling, **scoring}
        return [Request(prompt, count, seed=seeds(self.seed, n), **fields) for n in range(self.n)]

    def _heading(self, served: Served) -> Json:
        name, kind = f"{self.kind[0]}-{uuid.uuid4().hex}", self.kind[1 + self.stream]
        return {"id": name, "object": kind, "created": int(time.time()), "model": served.name}

    def _usage(self, requests: Sequence[Request], new: int) -> Json:
        given = sum(len(request.prompt) for request in requests[:: self.n])
        return {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}


class Completion(Generation):
    kind = "cmpl", "text_completion", "text_completion"
    idle = _IDLE | {"best_of": [1], "suffix": [""]}

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: _Alternatives | None = None

    def sequences(self) -> int:
        return len(self.prompt) * self.n

    def requests(self, served: Served) -> list[Request]:
        prompts, requests = served.prompts, list[Request]()
        scoring = {"alternatives": self.logprobs or 0, "scores_prompt": self.echo and self.logprobs is not None}
        for prompt in self.prompt:
            ids = served.ids(prompt, prompts.of_text) if isinstance(prompt, str) else prompts.checked(prompt)
            requests += self._draws(served, ids, served.room(ids, self.max_tokens, 16), prompts.end_tokens, **scoring)
        return requests

    def choice(self, served: Served, number: int, request: Request, piece: OutputDelta, *, first: bool) -> Json:
        tokenizer, prompt, echoes = served.prompts.tokenizer, self.prompt[number // self.n], self.echo and first
        needed = echoes or self.logprobs is not None
        given = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, special=True) if needed else ""
        found = {"index": number, "text": given * echoes + piece.text, "logprobs": None, "finish_reason": piece.finish}
        if self.logprobs is None:
            return found
        tokens = piece.prompt + piece.tokens
        columns: dict[str, list[Any]] = {
            "tokens": [spelling(tokenizer, token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._likeliest(served, token) for token in tokens],
            "text_offset": [len(given) + token.place for token in piece.tokens],
        }
        if echoes:  # Nothing predicts the first token.
            unwritten = served.prompts.unwritten(prompt, request.prompt) if isinstance(prompt, str) else 0
            places = list(itertools.accumulate(map(len, spelt(tokenizer, request.prompt, unwritten)[:-1]), initial=0))
            opening = tokenizer.decode(request.prompt[:1], special=True)
            before: list[list[Any]] = [[opening], [None], [None], places]
            columns = {name: head + column for head, (name, column) in zip(before, columns.items(), strict=True)}
        return found | {"logprobs": columns}

    def _likeliest(self, served: Served, token: Token) -> dict[str, float]:
        """With the token itself. Of those that read alike, the likeliest stands."""
        found: dict[str, float] = {}
        for other, logprob in [*token.alternatives, (token.id, token.logprob)]:
            found.setdefault(spelling(served.prompts.tokenizer, other), logprob)
        return found


class Chat(Generation):
    kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    idle = _IDLE | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "store": [False],
    }

    messages: Annotated[list[Json], FailFast(), Field(min_length=1)]
    chat_template_kwargs: Json | None = None
    max_completion_tokens: _Natural | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ: give one")
        return self

    def sequences(self) -> int:
        return self.n

    def requests(self, served: Served) -> list[Request]:
        asked = self.max_completion_tokens if self.max_tokens is None else self.max_tokens
        served.check_messages(len(self.messages))
        variables = self.chat_template_kwargs
        check_request(self.messages, variables)
        ids, ends = served.prompts.of_chat(self.messages, variables, served.check_length, check_conversation)
        return self._draws(served, ids, served.room(ids, asked, served.context), ends, alternatives=self.top_logprobs)

    def choice(self, served: Served, number: int, request: Request, piece: OutputDelta, *, first: bool) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = spelling(served.prompts.tokenizer, token)
            return {"token": text, "logprob": logprob, "bytes": None if BROKEN in text else list(text.encode())}

        entries = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
            for token in piece.tokens * self.logprobs
        ]
        return {
            "index": number,
            "delta" if self.stream else "message": ({"role": "assistant"} if first else {}) | {"content": piece.text},
            "logprobs": {"content": entries} if self.logprobs else None,
            "finish_reason": piece.finish,
        }
