"""Parses a Megatron command line without Megatron, from the table of all its flags in flags.tsv.

Each flag has a *kind*, which groups it by subject, such as "model" for --num-layers. verdicts.py says for each kind
whether mxla honours it, refuses it or ignores it. A *typed* flag is one that stands on the command line, as opposed to
one that has its default or a checkpoint's value.
"""

import argparse
import ast
import csv
import difflib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from mxla.errors import InputError
from mxla.formats.megatron.verdicts import HONOURED, NO_EFFECT, UNSUPPORTED

_MAX_LAYERS = 4096  # Bounds the list that a pattern such as `[1]*N` may build.
# The names in Megatron's `args` that have changed since release 0.12, old to new.
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "muon_use_nesterov": "muon_nesterov",
}
RELEASES = "0.12, 0.20 and 0.21"  # Those of Megatron-LM whose flags are in flags.tsv.


class Flag(NamedTuple):
    """One row of flags.tsv. For a flag without effect, only `flag`, `kind`, `values` and `releases` are filled in."""

    flag: str  # As it is typed, such as "--num-layers".
    kind: str  # A key of one of the tables in verdicts.py.
    values: str  # How many values it takes, as argparse's `nargs`.
    type: str  # A key of `_TYPES`, "on" for store_true or "off" for store_false. Any other is read as text.
    default: Any
    name: str  # Its attribute in Megatron's `args`.
    choices: list[str]
    refused: list[str]  # The choices that mxla does not support.
    releases: str  # "before 0.18" or "from 0.18" if only those releases of Megatron have it, and otherwise empty.


@functools.cache
def table() -> dict[str, Flag]:
    """Returns all of Megatron's flags, by their spelling on the command line."""
    flags = {}
    with Path(__file__).with_name("flags.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE, restval=""):
            parsed: dict[str, Any] = {
                "default": json.loads(row["default"] or "null"),
                "name": row["name"] or row["flag"][2:].replace("-", "_"),
            }
            parsed |= {column: row[column].split() for column in ("choices", "refused")}
            flags[row["flag"]] = Flag(**{**row, **parsed})
    return flags


def flag_of(name: str) -> str:
    """Returns the flag, such as "--num-layers", that sets this attribute of Megatron's `args`."""
    return next(flag.flag for flag in table().values() if flag.name == name)


# argparse's errors name a type by its function, so users see the names `pattern` and `pair`.
def _pattern(text: str) -> int | list[int]:
    """Parses `--moe-layer-freq` without `eval`: a number, or lists added and repeated as in `[0]*3+[1]*58`."""

    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.List(items) if all(getattr(item, "value", None) in (0, 1) for item in items):
                return list(map(evaluate, items))
            case ast.BinOp(left, ast.Add(), right):
                return evaluate(left) + evaluate(right)
            case ast.BinOp(left, ast.Mult(), right):
                factors = [evaluate(left), evaluate(right)]
                sizes = [factor if isinstance(factor, int) else len(factor) for factor in factors]
                if sizes[0] * sizes[1] <= _MAX_LAYERS:
                    return factors[0] * factors[1]
        raise ValueError(text)

    try:
        return evaluate(ast.parse(text.strip("'\" "), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError(text) from None


def _pair(text: str) -> tuple[int, int]:
    """Parses two integers with a comma between them, with or without parentheses."""
    first, second = map(int, text.strip("()").split(","))
    return first, second


_TYPES: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "pattern": _pattern, "pair": _pair}


class Arguments(argparse.Namespace):
    """Megatron's `args`, without the flags that have no effect. `given` maps each typed flag to its value."""

    def __init__(self) -> None:
        super().__init__(**{flag.name: flag.default for flag in table().values() if flag.kind not in NO_EFFECT})
        self.given: dict[str, Any] = {}

    @staticmethod
    def renamed(saved: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a checkpoint's saved `args` under the names of Megatron's current release."""
        return {_RENAMED.get(name, name): value for name, value in saved.items()}

    def copy_from_checkpoint(self, saved: Mapping[str, Any], *, kinds: Sequence[str]) -> None:
        """Copies the values of all flags of these kinds from a checkpoint's saved `args`."""
        saved = self.renamed(saved)
        for flag in table().values():
            if flag.kind in kinds and flag.name in saved:
                setattr(self, flag.name, saved[flag.name])

    def refusals(self) -> dict[str, str]:
        """Returns the flags whose present values mxla does not support, each with the reason.

        An unsupported flag is refused unless it has its default. Any other is refused for a choice in its `refused`.
        """
        reasons = {}
        for flag in table().values():
            value = getattr(self, flag.name, None)
            # Several flags can set one attribute. Only the one that was typed is blamed.
            set_by_other = flag.flag not in self.given and any(table()[typed].name == flag.name for typed in self.given)
            if flag.kind in UNSUPPORTED and value not in (flag.default, None) and not set_by_other:
                reasons[flag.flag] = UNSUPPORTED[flag.kind]
            elif refused := [choice for choice in as_list(value) if choice in flag.refused]:
                supported = ", ".join(choice for choice in flag.choices if choice not in flag.refused)
                reasons[flag.flag] = f"{refused[0]} is not supported (these are: {supported})."
        return reasons

    def verdicts(self, refusals: Mapping[str, str]) -> dict[str, tuple[str, str]]:
        """Returns "honoured", "no_effect" or "unsupported", with a reason, for each typed or refused flag.

        `refusals` maps each refused flag to its reason. Only those are "unsupported": no value is checked here.
        """
        verdicts = {}
        for flag in self.given:
            kind = table()[flag].kind
            why = NO_EFFECT.get(kind, "It has its default, which asks for nothing.")
            verdicts[flag] = ("honoured", "") if kind in HONOURED else ("no_effect", why)
        return verdicts | {flag: ("unsupported", why) for flag, why in refusals.items()}


def as_list(value: Any) -> list[Any]:
    """Returns a flag's value as a list: empty for None, and with one item for a single value."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


class _RecordFlag(argparse.Action):
    """Records a flag in `given` and, unless it has no effect, sets its attribute."""

    def __call__(self, parser: Any, arguments: Any, values: Any, option_string: str | None = None) -> None:
        flag = table()[self.option_strings[0]]
        value = {"on": True, "off": False}.get(flag.type, values)
        arguments.given[flag.flag] = value
        if flag.kind not in NO_EFFECT:
            setattr(arguments, flag.name, value)


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        """Raises `InputError` with the message of argparse, which calls this for a bad command line."""
        raise InputError(message.removeprefix("argument ").replace("invalid _", "invalid "))


def parse(words: Sequence[str]) -> Arguments:
    """Parses the words that follow the name of Megatron's script.

    As in Megatron, a flag cannot be abbreviated, and a repeated one keeps its last value. An unknown flag or a
    malformed value raises `InputError`. A flag that mxla does not support is accepted: `Arguments.refusals` finds it.
    """
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag in table().values():
        nargs: Any = flag.values
        if flag.values == "1":
            nargs = None  # A single value, where nargs=1 would give a list.
        elif flag.values.isdigit():
            nargs = int(flag.values)
        convert = _TYPES.get(flag.type, str)
        parser.add_argument(flag.flag, action=_RecordFlag, nargs=nargs, type=convert, choices=flag.choices or None)
    arguments, unparsed = parser.parse_known_args(words, Arguments())
    unknown = [word.partition("=")[0] for word in unparsed if word.startswith("--")]
    if unknown:
        nearest = (difflib.get_close_matches(word[:100], table(), n=1, cutoff=0)[0] for word in unknown)
        pairs = zip(unknown, nearest, strict=True)
        known = f"Megatron-LM {RELEASES}, whose flags mxla knows, have"
        raise InputError("\n".join(f"{known} no flag {word}. Did you mean {near}?" for word, near in pairs))
    if unparsed:
        raise InputError(f"{unparsed[0]!r} belongs to no flag. Give only what follows the name of Megatron's script.")
    return arguments
