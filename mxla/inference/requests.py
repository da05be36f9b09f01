"""What an engine is asked, and what it answers."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

type Finish = Literal["stop", "length", "error"]

NOT_FINITE = "The model's activations are not finite: its weights are damaged, or too large for float16."


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all tokens.
    top_p: float = 1.0
    seed: int | Sequence[int] = 0
    end_tokens: Collection[int] = ()
    stops: Sequence[str] = ()
    alternatives: int = 0  # The likeliest tokens to list beside each.
    scores_prompt: bool = False
    named: Collection[int] = ()  # Special tokens that stay in the text.
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # Other values need `Limits.penalized`.


class Token(NamedTuple):
    id: int
    logprob: float
    alternatives: list[tuple[int, float]]
    place: int = 0  # Characters of new text before it.


class OutputDelta(NamedTuple):
    """A part of an answer, or all of it. Its text may lag behind its tokens."""

    text: str
    tokens: list[Token]  # With the one that ended the text.
    prompt: list[Token]  # If they were asked for: all but the first, in the first piece.
    finish: Finish | None  # An error means `NOT_FINITE`.

    @classmethod
    def joined(cls, pieces: Iterable["OutputDelta"]) -> "OutputDelta":
        texts, tokens, prompts, finishes = zip(*pieces, strict=True)
        return cls("".join(texts), [token for part in tokens for token in part], prompts[0], finishes[-1])
