"""Checks the values that a checkpoint has saved against the type and the choices of their flags in flags.tsv."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from mxla.errors import InputError
from mxla.formats.megatron.flags import Flag, as_list, table

_MAY_BE_FRACTIONS = "rotary_base", "rotary_seq_len_interpolation_factor"  # Only their flags ask for integers.
_WANTED = {
    "int": "an integer",
    "float": "a number",
    "on": "true or false",
    "off": "true or false",
    "pair": "a list of two integers",
    "pattern": "an integer, or a list of 0 and 1",
    "str": "text",
}


@functools.cache
def flags_by_name() -> dict[str, Flag]:
    """Returns the first flag that sets each attribute of Megatron's `args`."""
    return {flag.name: flag for flag in reversed(table().values())}


def checked_values(saved: Mapping[str, Any], kinds: Collection[str], *, choices: bool = True) -> dict[str, Any]:
    """Returns `saved`, after `checked_value` has seen each value that is set and whose flag has one of these kinds."""
    result = dict(saved)
    for name, value in saved.items():
        flag = flags_by_name().get(name)
        if flag and flag.kind in kinds and value is not None:
            result[name] = checked_value(flag if choices else flag._replace(choices=[]), value, key=name)
    return result


def checked_value(flag: Flag, value: Any, *, key: str) -> Any:
    """Returns the value in its flag's type, or raises an `InputError` that names its `key`."""
    takes_several = flag.values not in ("0", "1")
    try:
        if takes_several and isinstance(value, list | tuple):
            return [_converted(flag, item) for item in value]
        return _converted(flag, value)
    except (ValueError, TypeError):
        wanted = f"one of {', '.join(flag.choices)}" if flag.choices else _WANTED[flag.type]
        raise InputError(f"{key} is {value!r:.60}, but must be {wanted}, as for {flag.flag}.") from None


def _converted(flag: Flag, value: Any) -> Any:
    """Converts one value, or raises `ValueError` or `TypeError`."""
    items = as_list(value)
    match flag.type:
        case "int" | "float" if not isinstance(value, bool):
            number = value if isinstance(value, int) else float(value)  # YAML reads 1e-5 as text.
            if flag.type == "float" or flag.name in _MAY_BE_FRACTIONS:
                return number
            if number % 1 == 0:
                return int(number)
        case "on" | "off" if value in (False, True):
            return bool(value)
        case "pair" if len(items) == 2 and all(isinstance(item, int) for item in items):
            return value
        case "pattern" if isinstance(value, int):
            return value
        case "pattern" if all(item in (0, 1) for item in items):
            return items
        case "str" if isinstance(value, str) and (value in flag.choices or not flag.choices):
            return value
    raise ValueError(value)
