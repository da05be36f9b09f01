"""The requests that the inference engine takes, and the output that it returns."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

# Why a request has ended: at an end token or a stop string, at `max_tokens`, or for the reason `NOT_FINITE`.
type Finish = Literal["stop", "length", "error"]

NOT_FINITE = "The model's activations are not finite: its weights are damaged, or too large for float16."


@dataclasses.dataclass(frozen=True)
class Request:
    """One prompt to continue, with its sampling parameters."""

    prompt: Sequence[int]
    max_tokens: int  # The most new tokens. 0 only scores the prompt.
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps all tokens.
    top_p: float = 1.0
    seed: int | Sequence[int] = 0
    end_tokens: Collection[int] = ()
    stops: Sequence[str] = ()  # Stop strings. The text ends before the first.
    alternatives: int = 0  # How many of the likeliest tokens to list beside each token (OpenAI's `top_logprobs`).
    scores_prompt: bool = False  # Whether to return the log probabilities of the prompt's tokens.
    named: Collection[int] = ()  # Special tokens whose names appear in the text. Other special tokens are skipped.
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # Any other value needs an engine with `Limits.penalized`.


class Token(NamedTuple):
    """A token with its log probability."""

    id: int
    logprob: float
    alternatives: list[tuple[int, float]]  # The likeliest tokens at this position, with their log probabilities.
    text_offset: int = 0  # Characters of generated text before this token.


class OutputDelta(NamedTuple):
    """A request's output since its previous delta or, once `joined`, its whole output.

    The text may lag behind the tokens, while a character is incomplete or a stop string may be starting.
    """

    text: str
    tokens: list[Token]  # Includes the token that ended the text.
    prompt: list[Token]  # With `scores_prompt`, the first delta has all of the prompt's tokens but its first.
    finish: Finish | None  # None until the last delta.

    @classmethod
    def joined(cls, deltas: Iterable["OutputDelta"]) -> "OutputDelta":
        """Concatenates all of a request's deltas."""
        texts, tokens, prompts, finishes = zip(*deltas, strict=True)
        return cls("".join(texts), [token for part in tokens for token in part], prompts[0], finishes[-1])
