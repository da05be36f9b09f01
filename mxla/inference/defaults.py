"""The values of sampling: a caller's, over those of the model's generation config."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

from mxla.errors import InputError

_VALUES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Fields of a generation config that would change the text and that the engine lacks, with the values that do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_new_tokens", "penalty_alpha"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), ([], {})),
}
_WAY_OUT = "Set --no-generation-config (generation_config=False) to sample without that file's values."


@dataclasses.dataclass(frozen=True)
class Sampling:
    """None stands for a value that is not given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    greedy: bool = False  # A generation config's `do_sample` is false.

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{name}={value!r} must be a finite number, and not negative.")
            if name in ("top_p", "min_p") and float(value) > 1:
                raise InputError(f"{name}={value} must be from 0 to 1.")
        if self.repetition_penalty == 0:
            raise InputError("repetition_penalty=0 must be above 0; 1 is no penalty.")

    @classmethod
    def published(cls, generation: Mapping[str, Any]) -> Self:
        """Of a generation config. One that asks for what the engine cannot do is refused."""
        for name, idle in _UNSUPPORTED.items():
            if generation.get(name) not in (None, *idle):
                shown = str(generation[name])[:40]
                raise InputError(f"The model's generation config has {name}={shown}, which mxla lacks. {_WAY_OUT}")
        values = {name: generation.get(name) for name in _VALUES}
        if values["top_k"] == -1:  # vLLM's spelling of no cut.
            values["top_k"] = 0
        try:
            return cls(**values, greedy=generation.get("do_sample") is False)
        except InputError as error:
            raise InputError(f"In the model's generation config, {error} {_WAY_OUT}") from None

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty not in (None, 1)

    def over(self, defaults: "Sampling", *, temperature: float) -> dict[str, Any]:
        """Fields of a `Request`. `temperature` holds if neither has one. A caller's cut asks for sampling."""
        cuts = self.top_k or self.min_p or self.top_p not in (None, 1)
        greedy = {"temperature": 0.0} if defaults.greedy and not cuts else {}
        return {"temperature": temperature} | defaults._given() | greedy | self._given()

    def _given(self) -> dict[str, Any]:
        return {name: value for name in _VALUES if (value := getattr(self, name)) is not None}
