"""What the routes' request bodies share, and the model that they are checked against."""

import dataclasses
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import pydantic

from mxla.inference.defaults import Sampling
from mxla.inference.prompts import Prompts
from mxla.inference.requests import OutputDelta, Request
from mxla.inference.server.refusals import RefusalError

_LONGEST_TOKEN = 128  # Characters. A text with more for each position is refused without being tokenized.


@dataclasses.dataclass(frozen=True)
class Served:
    name: str
    prompts: Prompts
    context: int  # Tokens of a prompt and its answer together.

    def ids(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        self.check_length(len(text))
        return encode(text)

    def check_length(self, characters: int) -> None:
        if characters > _LONGEST_TOKEN * self.context:
            raise self._too_long(f"The prompt has {characters:,} characters")

    def check_messages(self, count: int) -> None:
        if count > self.context:
            raise self._too_long(f"The prompt has {count:,} messages")

    def sampling(self, asked: Sampling) -> dict[str, Any]:
        """A request's fields of sampling, with the model's values for those that it leaves out."""
        if asked.penalizes and not self.prompts.sampling.penalizes:
            message = "repetition_penalty is not supported, as the model's generation config has none: leave it out."
            raise RefusalError(400, message, param="repetition_penalty")
        return asked.over(self.prompts.sampling, temperature=1.0)

    def room(self, prompt: Sequence[int], asked: int | None, default: int) -> int:
        """New tokens. A default shrinks to fit."""
        count = max(min(default, self.context - len(prompt)), 1) if asked is None else asked
        if len(prompt) + count > self.context:
            raise self._too_long(f"The prompt has {len(prompt):,} tokens, and {count:,} more are asked for")
        return count

    def _too_long(self, fact: str) -> RefusalError:
        message = f"{fact}, but the context is {self.context:,} tokens. Shorten the prompt, or ask for fewer."
        return RefusalError(400, message, code="context_length_exceeded")


class Fields(pydantic.BaseModel):
    """pydantic reports every fault, at a cost for each. So every list among these fields must be `FailFast`."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_few_unknown_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        first_unknown = next((name for name in given if name not in known), None)
        return {name: value for name, value in given.items() if name in known or name == first_unknown}


class Body(Fields):
    """A null field has its default."""

    idle: ClassVar[Mapping[str, Sequence[Any]]] = {}  # Fields that are not supported, and values that ask for nothing.
    ignored: ClassVar[Sequence[str]] = ()  # Fields that do not concern the answer.

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise RefusalError(400, f"The body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise RefusalError(400, "The body must be a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None and name not in cls.ignored}
        for name, values in cls.idle.items():
            if name in fields and fields.pop(name) not in values:
                raise RefusalError(400, f"{name} is not supported: leave it out.", param=name)
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            path = [str(part)[:80] for part in first["loc"]]
            why = "This field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            message = f"{'.'.join(path) or 'The body'}: {why}."
            raise RefusalError(400, message, param=path[0] if path else None) from None

    def sequences(self) -> int:
        raise NotImplementedError

    def requests(self, served: Served) -> list[Request]:
        raise NotImplementedError

    def reply(self, served: Served, requests: Sequence[Request], answers: Sequence[OutputDelta]) -> dict[str, Any]:
        raise NotImplementedError


def seeds(seed: int | None, number: int) -> list[int]:
    """For one of a request's draws from the same prompt. The first is that of `mxla generate --seed`."""
    return [secrets.randbits(64) if seed is None else seed % 2**64, *[0, number] * bool(number)]
