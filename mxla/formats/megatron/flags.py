"""Reads a Megatron command line against flags.tsv."""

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

_MOST_LAYERS = 4096
_RENAMED = {"norm_epsilon": "layernorm_epsilon", "apply_layernorm_1p": "layernorm_zero_centered_gamma"}  # Since 0.12.


class Flag(NamedTuple):
    """Of one that has no effect, only the first three and `releases` are known."""

    flag: str
    kind: str
    values: str  # How many, as argparse counts them.
    type: str
    default: Any
    name: str  # Of its value in Megatron's `args`.
    choices: list[str]
    refused: list[str]
    releases: str  # "before 0.18" or "from 0.18" if only those have it, and else empty.


@functools.cache
def table() -> dict[str, Flag]:
    found = {}
    with Path(__file__).with_name("flags.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE, restval=""):
            read: dict[str, Any] = {
                "default": json.loads(row["default"] or "null"),
                "name": row["name"] or row["flag"][2:].replace("-", "_"),
            }
            read |= {column: row[column].split() for column in ("choices", "refused")}
            found[row["flag"]] = Flag(**{**row, **read})
    return found


def flag_of(name: str) -> str:
    return next(flag.flag for flag in table().values() if flag.name == name)


def _pattern(text: str) -> int | list[int]:
    """A number, or lists that are added and repeated: `[0]*3+[1]*58`."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.List(items) if all(getattr(item, "value", None) in (0, 1) for item in items):
                return list(map(value, items))
            case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
                a, b = value(left), value(right)
                sizes = [x if isinstance(x, int) else len(x) for x in (a, b)]
                if isinstance(operator, ast.Add) or sizes[0] * sizes[1] <= _MOST_LAYERS:
                    return a + b if isinstance(operator, ast.Add) else a * b
        raise ValueError(text)

    try:
        return value(ast.parse(text.strip("'\" "), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError(text) from None


def _pair(text: str) -> tuple[int, int]:
    first, second = map(int, text.strip("()").split(","))
    return first, second


_TYPES: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "pattern": _pattern, "pair": _pair}


class Arguments(argparse.Namespace):
    """Megatron's `args`, as far as they matter here. `given` has the flags that were typed."""

    def __init__(self) -> None:
        super().__init__(**{flag.name: flag.default for flag in table().values() if flag.kind not in NO_EFFECT})
        self.given: dict[str, Any] = {}

    @staticmethod
    def renamed(saved: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint's `args` under today's names."""
        return {_RENAMED.get(name, name): value for name, value in saved.items()}

    def take(self, saved: Mapping[str, Any], *kinds: str) -> None:
        """From a checkpoint's `args`."""
        saved = self.renamed(saved)
        vars(self).update({x.name: saved[x.name] for x in table().values() if x.kind in kinds and x.name in saved})

    def refusals(self) -> dict[str, str]:
        """The flags that are unsupported as they stand, and why."""
        found = {}
        for flag in table().values():
            value = getattr(self, flag.name, None)
            twin = flag.flag not in self.given and any(table()[x].name == flag.name for x in self.given)
            if flag.kind in UNSUPPORTED and value not in (flag.default, None) and not twin:
                found[flag.flag] = UNSUPPORTED[flag.kind]
            elif refused := [x for x in as_list(value) if x in flag.refused]:
                others = ", ".join(x for x in flag.choices if x not in flag.refused)
                found[flag.flag] = f"{refused[0]} is not supported (these are: {others})."
        return found

    def verdicts(self, refusals: Mapping[str, str]) -> dict[str, tuple[str, str]]:
        """Of each flag that was typed or is refused, with the reason."""
        found = {}
        for flag in self.given:
            kind = table()[flag].kind
            why = NO_EFFECT.get(kind, "It has its default, which asks for nothing.")
            found[flag] = ("honoured", "") if kind in HONOURED else ("no_effect", why)
        return found | {flag: ("unsupported", why) for flag, why in refusals.items()}


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


class _Keep(argparse.Action):
    def __call__(self, parser: Any, arguments: Any, values: Any, typed: str | None = None) -> None:
        flag = table()[self.option_strings[0]]
        arguments.given[flag.flag] = value = {"on": True, "off": False}.get(flag.type, values)
        if flag.kind not in NO_EFFECT:
            setattr(arguments, flag.name, value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument ").replace("invalid _", "invalid "))


def parse(words: Sequence[str]) -> Arguments:
    """As in Megatron, a flag cannot be abbreviated, and a repeated one keeps its last value."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag in table().values():
        count: Any = None if flag.values == "1" else int(flag.values) if flag.values.isdigit() else flag.values
        convert = _TYPES.get(flag.type, str)
        parser.add_argument(flag.flag, action=_Keep, nargs=count, type=convert, choices=flag.choices or None)
    arguments, others = parser.parse_known_args(words, Arguments())
    unknown = [word.partition("=")[0] for word in others if word.startswith("--")]
    if unknown:
        nearest = (difflib.get_close_matches(word[:100], table(), 1, 0)[0] for word in unknown)
        pairs = zip(unknown, nearest, strict=True)
        raise InputError("\n".join(f"Megatron has no flag {word}. Did you mean {near}?" for word, near in pairs))
    if others:
        raise InputError(f"{others[0]!r} belongs to no flag. Give only what follows the name of Megatron's script.")
    return arguments
