"""The requests that the inference engine takes, and the output that it returns.

The server and `mxla generate` make a `Request` for each prompt, and the engine answers with a series of `OutputDelta`s.
`Sampling` checks a caller's sampling parameters, and fills in the rest from the model's generation_config.json.
"""

import dataclasses
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from mxla.errors import InputError

if TYPE_CHECKING:
    from mxla.inference.grammar import Grammar

# Why a request has ended: at an end token or a stop string, at `max_tokens`, or for the reason in its `error`.
type Finish = Literal["stop", "length", "error"]

NOT_FINITE = "The model's activations are not finite: its weights are damaged, or too large for float16."
# Each has the same name in a generation config, in `Sampling` and in `Request`.
_PARAMETERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
MAX_BIAS = 100  # OpenAI's bounds on a token's bias and on its two penalties.
MAX_PENALTY = 2
# Fields of a generation config that the engine does not implement, each with the values at which it has no effect.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "typical_p": (1,),
    "encoder_repetition_penalty": (1,),
    "guidance_scale": (1,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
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
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    min_tokens: int = 0  # So many tokens come before any end token or stop string.
    grammar: "Grammar | None" = None  # What the text must match. It needs `end_tokens`.
    cache_salt: str = ""  # It shares cached pages only with requests of the same salt.
    detokenize: bool = True  # Without it the output has no text, and so no stop string can end it.


class Token(NamedTuple):
    """A token with its log probability."""

    id: int
    logprob: float  # The model's own, before any bias, penalty, mask, temperature or cut.
    alternatives: list[tuple[int, float]]  # The likeliest tokens at this position, with their log probabilities.
    text_offset: int = 0  # Characters of generated text before this token.
    sampled_logprob: float = 0.0  # After all of those: under the distribution that a new token was sampled from.


class OutputDelta(NamedTuple):
    """A request's output since its previous delta or, once `joined`, its whole output.

    The text may lag behind the tokens, while a character is incomplete or a stop string may be starting.
    """

    text: str
    tokens: list[Token]  # Includes the token that ended the text.
    prompt: list[Token]  # With `scores_prompt`, the first delta has all of the prompt's tokens but its first.
    finish: Finish | None  # None until the last delta.
    num_cached: int = 0  # In the first delta: the prompt's tokens that did not have to be computed.
    error: str | None = None

    @classmethod
    def failed(cls, error: str = NOT_FINITE) -> "OutputDelta":
        return cls(text="", tokens=[], prompt=[], finish="error", error=error)

    @classmethod
    def joined(cls, deltas: Iterable["OutputDelta"]) -> "OutputDelta":
        """Concatenates all of a request's deltas."""
        texts, tokens, prompts, finishes, cached, errors = zip(*deltas, strict=True)
        all_tokens = [token for part in tokens for token in part]
        return cls("".join(texts), all_tokens, prompts[0], finishes[-1], cached[0], errors[-1])


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Sampling parameters from a caller or from a generation config. None means that a parameter is not set."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int | None = None
    greedy: bool = False  # Whether the generation config has `"do_sample": false`.

    def __post_init__(self) -> None:
        for name, value in self._set_values().items():
            if name in ("presence_penalty", "frequency_penalty"):
                _require_within(name, value, MAX_PENALTY)
            elif name == "min_tokens" and not isinstance(value, numbers.Integral):
                raise InputError(f"{name}={value!r} must be a whole number.")
            elif name == "logit_bias":
                for token, bias in value.items():
                    _require_within(f"logit_bias[{token}]", bias, MAX_BIAS)
            elif not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{name}={value!r} must be a finite number, and not negative.")
            elif name in ("top_p", "min_p") and float(value) > 1:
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
        values["min_tokens"] = generation.get("min_new_tokens")
        if values["top_k"] == -1:  # vLLM's way to keep all tokens.
            values["top_k"] = 0
        try:
            return cls(**values, greedy=generation.get("do_sample") is False)
        except InputError as error:
            raise InputError(f"In the model's generation config, {error} {_REMEDY}") from None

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
        return {name: value for name, value in vars(self).items() if value is not None and name != "greedy"}


def _require_within(name: str, value: Any, bound: float) -> None:
    if not (isinstance(value, numbers.Real) and abs(float(value)) <= bound):
        raise InputError(f"{name}={value!r} must be a number from -{bound} to {bound}.")
