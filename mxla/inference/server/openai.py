"""What the OpenAI-compatible routes `/v1/completions` and `/v1/chat/completions` share: fields and the form of a reply.

The server parses a body, gives its `requests` to the inference engine, and answers with `reply` or, when streaming,
with `chunks`. A `Request` is one sequence to generate, so a body has `n` of them for each prompt. An `OutputDelta` is
what a sequence has produced since its previous delta or, without streaming, its whole output. `served` is the model
that the server runs, with its tokenizer, its limits and its default sampling settings.

`Body.parse` in bodies.py refuses a field that a class does not declare, unless it is in `ignored`, or is in
`unsupported` and has one of the values listed there. A null counts as a missing field.
"""

import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, FailFast, Field, model_validator

from mxla.inference.requests import MAX_BIAS, MAX_PENALTY, OutputDelta, Request, Sampling
from mxla.inference.sampling import MAX_TOP_LOGPROBS
from mxla.inference.server.bodies import GenerationBody, ServedModel, StrictModel, sequence_seed
from mxla.inference.server.refusals import RefusalError

type Json = dict[str, Any]

TokenCount = Annotated[int, Field(ge=0)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_StopString = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-MAX_PENALTY, le=MAX_PENALTY)]
# Fields of OpenAI's and vLLM's that neither route implements, each with the values that ask for nothing.
UNSUPPORTED: dict[str, Sequence[Any]] = {
    **dict.fromkeys(("best_of", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("use_beam_search", "early_stopping", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
    **dict.fromkeys(("structured_outputs", "vllm_xargs"), ({},)),
    "priority": (0,),
}


def _as_list(value: Any) -> Any:
    """Wraps a single string in a list."""
    return [value] if isinstance(value, str) else value


def _as_biases(value: Any) -> Any:
    """Reads `logit_bias`, whose keys are token ids as text. It stops at the first entry that is wrong."""
    if not isinstance(value, dict):
        return value
    for token, bias in value.items():
        if not (token.isdecimal() and len(token) < 12 and type(bias) in (int, float) and abs(bias) <= MAX_BIAS):
            raise ValueError(f"give token ids with numbers from -{MAX_BIAS} to {MAX_BIAS}, which {token[:20]!r} is not")
    return {int(token): bias for token, bias in value.items()}


class _JsonSchema(StrictModel):
    name: str = ""
    description: str | None = None
    definition: Json = Field(alias="schema")
    strict: bool | None = None  # The schema is enforced either way.


class _ResponseFormat(StrictModel):
    """The field `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def answer_schema(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class _StreamOptions(StrictModel):
    """The field `stream_options`."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # Asks for padding against eavesdroppers, which is never sent.
    continuous_usage_stats: Literal[False] | None = None


class OpenAiBody(GenerationBody):
    """The fields and the reply format that completions and chat completions share."""

    # These fields are accepted with any value, and dropped.
    ignored = (
        "user",
        "metadata",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "service_tier",
        "request_id",
    )
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]  # The field `object` of a whole reply.
    chunk_object: ClassVar[str]  # The field `object` of a streamed chunk.

    model: str = ""  # Any name is accepted, since the server has one model.
    max_tokens: TokenCount | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # Both -1 and 0 keep all tokens.
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[int, float] | None, BeforeValidator(_as_biases)] = None
    min_tokens: TokenCount | None = None
    stop_token_ids: Annotated[list[int], FailFast(), Field(max_length=1024, default_factory=list)]
    response_format: _ResponseFormat = _ResponseFormat()
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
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
        usage = self._usage(
            requests, sum(len(output.tokens) for output in outputs), [output.num_cached for output in outputs]
        )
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
        num_cached = [0] * len(requests)
        async with contextlib.aclosing(deltas):
            async for index, delta in deltas:
                choice = self.choice(served, index, requests[index], delta, first=index not in started)
                yield header | {"choices": [choice]}
                started.add(index)
                completion_tokens += len(delta.tokens)
                num_cached[index] += delta.num_cached
        if self.stream_options.include_usage:
            yield header | {"choices": [], "usage": self._usage(requests, completion_tokens, num_cached)}

    def _requests_for_prompt(
        self,
        served: ServedModel,
        prompt: list[int],
        max_tokens: int,
        end_tokens: Sequence[int],
        **options: Any,
    ) -> list[Request]:
        """Returns `n` engine requests for one prompt, which differ only in their seeds. `options` are theirs too."""
        if self.ignore_eos and options["grammar"]:
            raise RefusalError(400, "A reply that follows a schema must be able to end.", param="ignore_eos")
        requested = Sampling(
            self.temperature,
            0 if self.top_k == -1 else self.top_k,
            self.top_p,
            self.min_p,
            self.repetition_penalty,
            self.presence_penalty,
            self.frequency_penalty,
            self.logit_bias,
            self.min_tokens,
        )
        options |= served.prompts.sampling_for(requested, max_tokens, temperature=1.0)
        stop_tokens = served.prompts.in_vocabulary(self.stop_token_ids, "stop_token_ids")
        return [
            Request(
                prompt,
                max_tokens,
                seed=sequence_seed(self.seed, index),
                end_tokens={*stop_tokens, *(() if self.ignore_eos else end_tokens)},
                stops=self.stop,
                cache_salt=self.cache_salt,
                **options,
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

    def _usage(self, requests: Sequence[Request], completion_tokens: int, num_cached: Sequence[int]) -> Json:
        """Returns the field `usage`, in which a prompt counts once, however many choices it has."""
        prompt_tokens = sum(len(request.prompt) for request in requests[:: self.n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(num_cached[:: self.n])},
        }
