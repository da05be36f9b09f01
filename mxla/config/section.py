"""The base class of every section of settings, and the constrained types that the settings share.

A section is one top-level key of the YAML config, such as `train` or `model`, or a group within one, such as
`model.moe`. Sections are pydantic models, and take the place of Megatron's argparse groups and config dataclasses.
"""

import os
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_bool(value: Any) -> Any:
    """Refuses a boolean, which pydantic would take for 0 or 1. YAML reads `yes` and `on` as booleans."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _as_list(value: Any) -> list[Any]:
    """Turns a single value into a list of one, None into an empty list, and paths into strings."""
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


# The first two are validators, which go into a field's `Annotated[...]`. The others are complete types.
OneOrMany = BeforeValidator(_as_list)
Number = BeforeValidator(_refuse_bool)
Count = Annotated[int, Field(gt=0), Number]
Natural = Annotated[int, Field(ge=0), Number]
# A duration in steps. It may be fractional, since one that was given in samples may end within a step.
Span = Annotated[int | float, Field(ge=0), Number]
Positive = Annotated[float, Field(gt=0), Number]
NonNegative = Annotated[float, Field(ge=0), Number]
Fraction = Annotated[float, Field(ge=0, lt=1), Number]


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys.

    The docstring under a field is the setting's description in the manual. The field's type holds an `OnResume` marker,
    which says whether the setting may change when a run resumes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def _only_with(self, condition: bool, needs: str, *names: str) -> Self:
        """Refuses settings that differ from their defaults, but have no effect because `condition` is false.

        `names` are the settings that depend on the condition, and `needs` describes it in the error message. It returns
        the section, so that a pydantic validator can end with this call.
        """
        if not condition and (name := self._first_changed(names)):
            raise ValueError(
                f"{name} has no effect without {needs}: set that too, or reset {name} to {self._default_text(name)}"
            )
        return self

    def _first_changed(self, names: Iterable[str]) -> str | None:
        """Returns the first of these settings that differs from its default, if any."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                return name
        return None

    def _default_text(self, name: str) -> str:
        """Returns a setting's default as an error message should write it."""
        default = type(self).model_fields[name].default
        if default is None:
            return "null"
        if isinstance(default, Section):
            return "its defaults"
        return str(default)
