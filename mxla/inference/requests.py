"""The requests that the inference engine takes, and the output that it returns.

The server and `mxla generate` make a `Request` for each prompt, and the engine answers with a series of `OutputDelta`s.
`Sampling` checks a caller's sampling parameters, and fills in the rest from the model's generation_config.json.
"""

import dataclasses
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from mxla.errors import InputError

# Why a request has ended: at an end token or a stop string, at `max_tokens`, or for the reason `NOT_FINITE`.
type Finish = Literal["stop", "length", "error"]

NOT_FINITE = "The model's activations are not finite: its weights are damaged, or too large for float16."
# Each has the same name in a generation config, in `Sampling` and in `Request`.
_PARAMETERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Fields of a generation config that the engine does not implement, each with the values at which it has no effect.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "typical_p": (1,),
    "encoder_repetition_penalty": (1,),
    "guidance_scale": (1,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "min_new_tokens": (0,),
    "penalty_alpha": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "bad_words_ids": ([], {}),
    "suppress_tokens": ([], {}),
    "begin_suppress_tokens": ([], {}),
    "sequence_bias": ([], {}),
}
_REMEDY = "Set --no-generation-config (generation_config=False) to sample without that file's values."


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
    visible_special_tokens: Collection[int] = ()  # Their names appear in the text. Other special tokens are skipped.
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # Any other value needs an engine that was built to support the penalty.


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


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Sampling parameters from a caller or from a generation config. None means that a parameter is not set."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    greedy: bool = False  # Whether the generation config has `"do_sample": false`.

    def __post_init__(self) -> None:
        for name, value in self._set_values().items():
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{name}={value!r} must be a finite number, and not negative.")
            if name in ("top_p", "min_p") and float(value) > 1:
                raise InputError(f"{name}={value} must be from 0 to 1.")
        if self.repetition_penalty == 0:
            raise InputError("repetition_penalty=0 must be above 0; 1 is no penalty.")

    @classmethod
    def from_generation_config(cls, generation: Mapping[str, Any]) -> Self:
        """Reads a Hugging Face generation config. Refuses one that asks for what the engine cannot do."""
        for name, neutral_values in _UNSUPPORTED.items():
            if generation.get(name) not in (None, *neutral_values):
                shown = str(generation[name])[:40]
                raise InputError(f"The model's generation config has {name}={shown}, which mxla lacks. {_REMEDY}")
        values = {name: generation.get(name) for name in _PARAMETERS}
        if values["top_k"] == -1:  # vLLM's way to keep all tokens.
            values["top_k"] = 0
        try:
            return cls(**values, greedy=generation.get("do_sample") is False)
        except InputError as error:
            raise InputError(f"In the model's generation config, {error} {_REMEDY}") from None

    @property
    def penalizes(self) -> bool:
        """Whether a repetition penalty is in effect."""
        return self.repetition_penalty not in (None, 1)

    def over(self, defaults: "Sampling", *, temperature: float) -> dict[str, Any]:
        """Merges these parameters over `defaults`, and returns them as keyword arguments for a `Request`.

        `temperature` is used if neither has one. If `defaults` is greedy, the temperature becomes 0, unless `self`
        asks for sampling: by a temperature of its own, or by a top-k, top-p or min-p that filters tokens.
        """
        merged = {"temperature": temperature} | defaults._set_values()
        filters_tokens = self.top_k or self.min_p or self.top_p not in (None, 1)
        if defaults.greedy and not filters_tokens:
            merged["temperature"] = 0.0
        return merged | self._set_values()

    def _set_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PARAMETERS if getattr(self, name) is not None}
