"""The request bodies and replies of the OpenAI-compatible routes, `/v1/completions` and `/v1/chat/completions`.

The server parses a body, gives its `requests` to the inference engine, and answers with `reply` or, when streaming,
with `chunks`. A `Request` is one sequence to generate, so a body has `n` of them for each prompt. An `OutputDelta` is
what a sequence has produced since its previous delta or, without streaming, its whole output. `served` is the model
that the server runs, with its tokenizer, its limits and its default sampling settings.

`Body.parse` in bodies.py refuses a field that a class does not declare, unless it is in `ignored`, or is in
`unsupported` and has one of the values listed there. A null counts as a missing field.
"""

import contextlib
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, FailFast, Field, model_validator

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.requests import OutputDelta, Request, Sampling, Token
from mxla.inference.sampling import MAX_TOP_LOGPROBS
from mxla.inference.server.bodies import Body, ServedModel, StrictModel, sequence_seed
from mxla.inference.server.refusals import check_chat_size, check_conversation
from mxla.inference.text import REPLACEMENT_CHARACTER, text_segments, token_text

type Json = dict[str, Any]

_TokenCount = Annotated[int, Field(ge=0)]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_StopString = Annotated[str, Field(min_length=1, max_length=256)]
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default for `max_tokens` in `/v1/completions`.
# Fields that neither route implements, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, Sequence[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
}


def _as_list(value: Any) -> Any:
    """Wraps a single string in a list."""
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    """Normalizes the field `prompt` to a list of prompts, each a string or a list of token ids."""
    is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
    prompts = value if is_batch else [value]
    for prompt in prompts:
        is_token_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)  # Not bool.
        if not (isinstance(prompt, str) or is_token_ids):
            raise ValueError("give a text, a list of token ids, or a list of either")
    return prompts


class _StreamOptions(StrictModel):
    """The field `stream_options`."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # Asks for padding against eavesdroppers, which is never sent.


class OpenAiBody(Body):
    """The fields and the reply format that completions and chat completions share."""

    # These fields are accepted with any value, and dropped.
    ignored = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]  # The field `object` of a whole reply.
    chunk_object: ClassVar[str]  # The field `object` of a streamed chunk.

    model: str = ""  # Any name is accepted, since the server has one model.
    max_tokens: _TokenCount | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # Both -1 and 0 keep all tokens.
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1  # Choices for each prompt.
    seed: int | None = None
    stop: Annotated[
        list[_StopString], FailFast(), Field(max_length=32, default_factory=list), BeforeValidator(_as_list)
    ]
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def choice(self, served: ServedModel, index: int, request: Request, delta: OutputDelta, *, first: bool) -> Json:
        """Formats a delta of sequence `index` as an entry of `choices`. `first` says that it is the first delta."""
        raise NotImplementedError

    def reply(self, served: ServedModel, requests: Sequence[Request], outputs: Sequence[OutputDelta]) -> Json:
        """Returns the reply without streaming, given the whole output of each request."""
        choices = [
            self.choice(served, index, requests[index], output, first=True) for index, output in enumerate(outputs)
        ]
        usage = self._usage(requests, sum(len(output.tokens) for output in outputs))
        return self._header(served) | {"choices": choices, "usage": usage}

    async def chunks(
        self, served: ServedModel, requests: Sequence[Request], deltas: AsyncGenerator[tuple[int, OutputDelta]]
    ) -> AsyncGenerator[Json]:
        """Yields a streamed reply: a chunk for each delta, and then one with the usage if that is asked for.

        `deltas` pairs each delta with its index in `requests`. Closing this generator closes `deltas`, which cancels
        the unfinished sequences.
        """
        header = self._header(served)
        started: set[int] = set()
        completion_tokens = 0
        async with contextlib.aclosing(deltas):
            async for index, delta in deltas:
                choice = self.choice(served, index, requests[index], delta, first=index not in started)
                yield header | {"choices": [choice]}
                started.add(index)
                completion_tokens += len(delta.tokens)
        if self.stream_options.include_usage:
            yield header | {"choices": [], "usage": self._usage(requests, completion_tokens)}

    def _requests_for_prompt(
        self,
        served: ServedModel,
        prompt: list[int],
        max_tokens: int,
        end_tokens: Sequence[int],
        *,
        alternatives: int,
        scores_prompt: bool = False,
    ) -> list[Request]:
        """Returns `n` engine requests for one prompt, which differ only in their seeds.

        `alternatives` is how many of the likeliest tokens to list beside each token. `scores_prompt` asks for the log
        probabilities of the prompt's own tokens too.
        """
        top_k = 0 if self.top_k == -1 else self.top_k
        # A field that is None takes the model's default.
        sampling = served.sampling(Sampling(self.temperature, top_k, self.top_p, self.min_p, self.repetition_penalty))
        return [
            Request(
                prompt,
                max_tokens,
                seed=sequence_seed(self.seed, index),
                end_tokens=() if self.ignore_eos else end_tokens,
                stops=self.stop,
                alternatives=alternatives,
                scores_prompt=scores_prompt,
                **sampling,
            )
            for index in range(self.n)
        ]

    def _header(self, served: ServedModel) -> Json:
        """Returns the fields that open a reply, and each of its chunks, with a new id."""
        return {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if self.stream else self.reply_object,
            "created": int(time.time()),
            "model": served.name,
        }

    def _usage(self, requests: Sequence[Request], completion_tokens: int) -> Json:
        """Returns the field `usage`, in which a prompt counts once, however many choices it has."""
        prompt_tokens = sum(len(request.prompt) for request in requests[:: self.n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


class CompletionBody(OpenAiBody):
    """The body of `POST /v1/completions`."""

    id_prefix = "cmpl"
    reply_object = "text_completion"
    chunk_object = "text_completion"
    unsupported = _UNSUPPORTED | {"best_of": [1], "suffix": [""]}

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: _TopLogprobs | None = None

    def num_sequences(self) -> int:
        """Returns how many sequences the body asks for: `n` for each prompt."""
        return len(self.prompt) * self.n

    def requests(self, served: ServedModel) -> list[Request]:
        """Tokenizes or checks each prompt, and returns the engine's requests, `n` in a row for each prompt."""
        requests: list[Request] = []
        for prompt in self.prompt:
            ids = served.encode(prompt) if isinstance(prompt, str) else served.prompts.checked(prompt)
            requests += self._requests_for_prompt(
                served,
                ids,
                served.max_tokens(ids, self.max_tokens, _DEFAULT_COMPLETION_TOKENS),
                served.prompts.end_tokens,
                alternatives=self.logprobs or 0,
                scores_prompt=self.echo and self.logprobs is not None,
            )
        return requests

    def choice(self, served: ServedModel, index: int, request: Request, delta: OutputDelta, *, first: bool) -> Json:
        """Formats a delta as a completion's choice. With `echo`, the first one begins with the prompt."""
        tokenizer = served.prompts.tokenizer
        prompt = self.prompt[index // self.n]
        echoes = self.echo and first
        prompt_text = ""
        if isinstance(prompt, str):
            prompt_text = prompt
        elif echoes or self.logprobs is not None:
            prompt_text = tokenizer.decode(prompt, special=True)

        logprobs: dict[str, list[Any]] | None = None
        if self.logprobs is not None:
            tokens = delta.prompt + delta.tokens
            logprobs = {
                "tokens": [token_text(tokenizer, token.id) for token in tokens],
                "token_logprobs": [token.logprob for token in tokens],
                "top_logprobs": [_top_logprobs(tokenizer, token) for token in tokens],
                "text_offset": [len(prompt_text) + token.text_offset for token in delta.tokens],
            }
            if echoes:
                # Nothing predicts the prompt's first token, so `delta.prompt` lacks it and it has no log probability.
                logprobs["tokens"].insert(0, tokenizer.decode(request.prompt[:1], special=True))
                logprobs["token_logprobs"].insert(0, None)
                logprobs["top_logprobs"].insert(0, None)
                logprobs["text_offset"] = _prompt_offsets(served, prompt, request.prompt) + logprobs["text_offset"]

        text = prompt_text + delta.text if echoes else delta.text
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}


def _top_logprobs(tokenizer: Tokenizer, token: Token) -> dict[str, float]:
    """Maps the texts of a token's alternatives, and its own, to log probabilities. Equal texts keep the highest."""
    by_text: dict[str, float] = {}
    for token_id, logprob in [*token.alternatives, (token.id, token.logprob)]:
        by_text.setdefault(token_text(tokenizer, token_id), logprob)
    return by_text


def _prompt_offsets(served: ServedModel, prompt: str | list[int], ids: Sequence[int]) -> list[int]:
    """Returns where each of the tokens `ids` starts in the text of the prompt that the client sent."""
    # Tokens that were put before the text, such as BOS, take up none of its characters.
    num_prepended = served.prompts.num_prepended(prompt, ids) if isinstance(prompt, str) else 0
    segments = text_segments(served.prompts.tokenizer, ids, num_prepended)
    return list(itertools.accumulate((len(segment) for segment in segments[:-1]), initial=0))


class ChatBody(OpenAiBody):
    """The body of `POST /v1/chat/completions`."""

    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    unsupported = _UNSUPPORTED | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "store": [False],
    }

    messages: Annotated[list[Json], FailFast(), Field(min_length=1)]
    chat_template_kwargs: Json | None = None
    max_completion_tokens: _TokenCount | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        has_both_limits = self.max_tokens is not None and self.max_completion_tokens is not None
        if has_both_limits and self.max_tokens != self.max_completion_tokens:
            raise ValueError("max_tokens and max_completion_tokens differ: give one")
        return self

    def num_sequences(self) -> int:
        """Returns how many sequences the body asks for: `n` replies to its one conversation."""
        return self.n

    def requests(self, served: ServedModel) -> list[Request]:
        """Checks the conversation's size, applies the chat template, and returns `n` engine requests."""
        variables = self.chat_template_kwargs
        served.check_messages(len(self.messages))
        check_chat_size(self.messages, variables)
        ids, end_tokens = served.prompts.of_chat(self.messages, variables, served.check_length, check_conversation)
        requested = self.max_completion_tokens if self.max_tokens is None else self.max_tokens
        max_tokens = served.max_tokens(ids, requested, default=served.context)
        return self._requests_for_prompt(served, ids, max_tokens, end_tokens, alternatives=self.top_logprobs)

    def choice(self, served: ServedModel, index: int, request: Request, delta: OutputDelta, *, first: bool) -> Json:
        """Formats a delta as a chat's choice. Only the first one names the role."""

        def logprob_entry(token_id: int, logprob: float) -> Json:
            text = token_text(served.prompts.tokenizer, token_id)
            # A token that is only a part of a character decodes to U+FFFD, which does not give its bytes.
            utf8 = None if REPLACEMENT_CHARACTER in text else list(text.encode())
            return {"token": text, "logprob": logprob, "bytes": utf8}

        logprobs = None
        if self.logprobs:
            entries = []
            for token in delta.tokens:
                alternatives = [logprob_entry(token_id, logprob) for token_id, logprob in token.alternatives]
                entries.append(logprob_entry(token.id, token.logprob) | {"top_logprobs": alternatives})
            logprobs = {"content": entries}
        message = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        message_key = "delta" if self.stream else "message"
        return {"index": index, message_key: message, "logprobs": logprobs, "finish_reason": delta.finish}
