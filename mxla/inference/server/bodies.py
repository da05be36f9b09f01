"""The base classes of the routes' request bodies, and the served model that they are checked against.

The OpenAI and Megatron routes each subclass `GenerationBody`. A body is what the client sends. A `Request` is one
sequence for the inference engine to generate, so one body may give several. A `RefusalError` becomes an HTTP error.
"""

import dataclasses
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import pydantic

from mxla.inference.prompts import Prompts
from mxla.inference.requests import OutputDelta, Request
from mxla.inference.server.refusals import RefusalError

# A text with more characters than this for each position of the context is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 128


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """The model that a server offers. Its methods raise `RefusalError` for a request that the model cannot take."""

    name: str
    prompts: Prompts  # Encodes prompts, and has the model's end tokens and default sampling parameters.
    context: int  # The most tokens of a prompt and its output together.

    def encode(self, text: str) -> list[int]:
        """Returns the token ids of a plain-text prompt."""
        self.check_length(len(text))
        return self.prompts.of_text(text)

    def check_length(self, characters: int) -> None:
        """Refuses a prompt that has far too many characters to fit the context."""
        if characters > _MAX_CHARACTERS_PER_TOKEN * self.context:
            raise self._too_long(f"The prompt has {characters:,} characters")

    def check_messages(self, count: int) -> None:
        """Refuses a conversation that has more messages than the context has tokens."""
        if count > self.context:
            raise self._too_long(f"The prompt has {count:,} messages")

    def max_tokens(self, prompt: Sequence[int], requested: int | None, default: int) -> int:
        """Returns the most new tokens for a prompt: `requested`, or else `default`.

        A default that exceeds the context is lowered to fit, but such a `requested` count is refused.
        """
        count = requested
        if count is None:
            count = max(min(default, self.context - len(prompt)), 1)
        if len(prompt) + count > self.context:
            raise self._too_long(f"The prompt has {len(prompt):,} tokens, and {count:,} more are asked for")
        return count

    def _too_long(self, cause: str) -> RefusalError:
        message = f"{cause}, but the context is {self.context:,} tokens. Shorten the prompt, or ask for fewer."
        return RefusalError(400, message, code="context_length_exceeded")


class StrictModel(pydantic.BaseModel):
    """A JSON object from a client, with strict types and no unknown fields.

    pydantic builds a report for every error, which a large body could make costly. So every list field of a subclass
    must be `FailFast`, and only the first unknown field is passed on to be reported.
    """

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _keep_one_unknown_field(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name for name, field in cls.model_fields.items()}
        first_unknown = next((name for name in fields if name not in known), None)
        return {name: value for name, value in fields.items() if name in known or name == first_unknown}


class Body(StrictModel):
    """The body of a request."""

    # Fields that are not implemented, each with the values that are accepted because they ask for nothing.
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {}
    # Fields that are accepted with any value, because they do not affect the reply.
    ignored: ClassVar[Sequence[str]] = ()

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Parses and validates a JSON body, in which a null field takes its default. The first error gives a 400."""
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise RefusalError(400, f"The body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise RefusalError(400, "The body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None and name not in cls.ignored}
        for name, neutral_values in cls.unsupported.items():
            if name in fields and fields.pop(name) not in neutral_values:
                raise RefusalError(400, f"{name} is not supported: leave it out.", param=name)
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            path = [str(part)[:80] for part in first_error["loc"]]
            reason = "This field is not supported" if first_error["type"] == "extra_forbidden" else first_error["msg"]
            message = f"{'.'.join(path) or 'The body'}: {reason}."
            raise RefusalError(400, message, param=path[0] if path else None) from None


class GenerationBody(Body):
    """The body of a request to generate. Each route's subclass turns it into engine requests and formats the reply."""

    def num_sequences(self) -> int:
        """Returns how many sequences the body asks for, without tokenizing anything."""
        raise NotImplementedError

    def requests(self, served: ServedModel) -> list[Request]:
        """Tokenizes the prompts, and returns an engine request for each sequence."""
        raise NotImplementedError

    def reply(self, served: ServedModel, requests: Sequence[Request], outputs: Sequence[OutputDelta]) -> dict[str, Any]:
        """Returns the JSON reply, given each request's whole output."""
        raise NotImplementedError


def sequence_seed(seed: int | None, index: int) -> list[int]:
    """Returns the seed of one of a body's sequences, which is random if `seed` is None.

    Sequence 0 samples as `mxla generate --seed` does.
    """
    base = secrets.randbits(64) if seed is None else seed % 2**64
    # The list goes to NumPy's `SeedSequence`, as 32-bit words. Without the 0, [base, index] could equal the two words
    # of another 64-bit seed.
    return [base] if index == 0 else [base, 0, index]
