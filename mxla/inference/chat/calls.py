"""The formats in which models write tool calls, and how to read them.

A format is a few fixed texts around each call's name and arguments. `markup.py` finds them in the chat template.
Reading tolerates other white space. Each `read` stops before the first call that is not whole and valid.
"""

import ast
import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

type Schemas = Mapping[str, Mapping[str, Any]]  # The JSON schema of each tool's arguments, by its name.

_NAME = r"([\w.:/-]+)"
_KEY = r"""([^\s<>=(),"']+)"""
# The words NaN and Infinity are not JSON. Both are read as NaN, so only a valid number, such as 1e999, is infinite.
_DECODER = json.JSONDecoder(parse_constant=lambda _: math.nan)
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"|Infinity|NaN')


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def checked(cls, name: Any, arguments: Any, schemas: Schemas) -> "Call":
        """Raises `ValueError` unless the name is a tool's and the arguments are an object, or its JSON."""
        if isinstance(arguments, str):
            arguments = _DECODER.decode(arguments)
        if not (isinstance(name, str) and name in schemas and isinstance(arguments, dict)):
            raise ValueError("this is no call of a known tool")
        arguments_json(arguments)
        return cls(name, arguments)


def arguments_json(arguments: Mapping[str, Any]) -> str:
    """Returns a call's arguments as valid JSON, with 1e999 for a number beyond float64. NaN raises `ValueError`."""

    def valid(match: re.Match[str]) -> str:
        if match[0] == "NaN":
            raise ValueError("NaN is not JSON")
        return "1e999" if match[0] == "Infinity" else match[0]

    return _STRING_OR_CONSTANT.sub(valid, json.dumps(arguments, ensure_ascii=False))


@dataclasses.dataclass(frozen=True)
class JsonCalls:
    """`head` NAME `middle` JSON, any more calls with `between` in place of `head`, and `tail`."""

    head: str
    middle: str
    between: str | None  # None if a reply has one call at most.
    tail: str

    @property
    def opener(self) -> str:
        """The tag that shows where calls begin. It is "" if they are bare JSON, which must then be the whole answer."""
        match = re.match(r"\s*(<[^>]*>|\[[A-Z_]+\]|[^\s\[{]\S*|)", self.head)
        assert match
        return match[1]

    @property
    def texts(self) -> list[str]:
        return [self.head, self.middle, self.between or "", self.tail]

    @property
    def constrained(self) -> "JsonCalls":
        """The format that a grammar enforces."""
        return self

    def write(self, calls: Sequence[Call]) -> str:
        texts = [name + self.middle + json.dumps(arguments, ensure_ascii=False) for name, arguments in calls]
        return self.head + (self.between or self.tail + self.head).join(texts) + self.tail

    def read(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """Returns the calls with which the text begins, and the text after them."""
        if self.head.endswith('{"name": "'):
            return self._read_objects(text, schemas)
        calls = []
        place = 0
        lead = self.head
        with contextlib.suppress(ValueError):
            while match := re.compile(rf"\s*{_loose(lead)}{_NAME}{_loose(self.middle)}\s*").match(text, place):
                arguments, stop = _DECODER.raw_decode(text, match.end())
                calls.append(Call.checked(match[1], arguments, schemas))
                place, lead = stop, self.between or self.tail + self.head
        return calls, re.sub(rf"\A\s*{_loose(self.tail)}", "", text[place:]) if calls else text

    def _read_objects(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """Reads calls that are each one JSON object, with its keys in any order, in a list or not."""
        tags = re.findall(r"<[^>]*>|\[[A-Z_]+\]", " ".join(self.texts))
        closers = [re.escape(tag) for tag in tags if tag != self.opener]
        before_call = re.compile(rf"(?:\s*{re.escape(self.opener)})?[\s\[]*(?={{)")
        after_call = re.compile(rf"(?:{'|'.join([*closers, r'[\s\],;]'])})*")
        calls = []
        place = 0
        with contextlib.suppress(ValueError):
            while match := before_call.match(text, place):
                call, stop = _DECODER.raw_decode(text, match.end())
                arguments = call.get("arguments", call.get("parameters", {} if self.opener else None))
                calls.append(Call.checked(call.get("name"), arguments, schemas))
                place = after.end() if (after := after_call.match(text, stop)) else stop
        return calls, text[place:]


def tagged_json(opener: str, closer: str) -> JsonCalls:
    """Returns the format of Hermes and Qwen, which has each call's JSON object between two tags."""
    head, tail = opener + '\n{"name": "', "}\n" + closer
    return JsonCalls(head, '", "arguments": ', f"{tail}\n{head}", tail)


@dataclasses.dataclass(frozen=True)
class PairCalls:
    """`head` NAME `first` KEY `equals` VALUE, with `next` before each further key, as in XML or a Python call.

    `betweens` and `tails` each have the text that follows a value, and then the one that follows a bare name.
    """

    head: str
    first: str
    equals: str
    next: str
    betweens: tuple[str, ...]
    tails: tuple[str, ...]
    quotes_strings: bool  # Whether every value is JSON. If not, only the tool's schema tells "7" from 7.

    @property
    def opener(self) -> str:
        return JsonCalls(self.head, "", None, "").opener

    @property
    def texts(self) -> list[str]:
        return [self.head, self.first, self.equals, self.next, *self.betweens, *self.tails]

    @property
    def constrained(self) -> JsonCalls:
        """A schema is for JSON, so a grammar has the model write that between this format's outer tags."""
        closer = re.search(r"<[^<]*>\s*\Z|\Z", self.tails[0])
        assert closer
        return tagged_json(self.opener, closer[0].strip())

    def read(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """Returns the calls with which the text begins, and the text after them."""
        calls = []
        done = 0
        lead = re.compile(rf"\s*{_loose(self.head)}{_NAME}").match(text)
        with contextlib.suppress(ValueError):
            while lead:
                name = lead[1]
                arguments, place = self._read_arguments(text, lead.end(), schemas.get(name, {}))
                is_bare = not arguments
                lead = re.compile(_loose(self.betweens[is_bare]) + _NAME).match(text, place) if self.betweens else None
                tail = re.compile(_loose(self.tails[is_bare])).match(text, place)
                if lead or tail:
                    calls.append(Call.checked(name, arguments, schemas))
                    done = tail.end() if tail else place
        return calls, text[done:]

    def _read_arguments(self, text: str, place: int, schema: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        key_and_equals = _KEY + _loose(self.equals)
        value_end = re.compile(
            "|".join([_loose(self.next) + key_and_equals, *map(_loose, self.betweens[:1] + self.tails[:1])])
        )
        arguments: dict[str, Any] = {}
        while key := re.compile(_loose(self.next if arguments else self.first) + key_and_equals).match(text, place):
            if self.quotes_strings and text[key.end() : key.end() + 1] in '"[{':
                arguments[key[1]], place = _DECODER.raw_decode(text, key.end())
            elif end := value_end.search(text, key.end()):
                own = schema.get("properties", {}).get(key[1], {"type": "string"})
                types = set() if self.quotes_strings else _types(own, schema)
                arguments[key[1]], place = _typed(text[key.end() : end.start()], types), end.start()
            else:
                raise ValueError("a value has no end")
        return arguments, place


type CallFormat = JsonCalls | PairCalls


def read_calls(text: str, form: CallFormat, schemas: Schemas) -> tuple[list[Call], str]:
    """Returns the calls in a text that begins with one, and the text between and after them.

    From a call that is malformed or is for an unknown tool, all is text. Bare JSON is calls only if all of it is.
    """
    calls: list[Call] = []
    texts = []
    rest = text
    with contextlib.suppress(RecursionError):
        while rest:
            found, rest = max((x.read(rest, schemas) for x in (form, form.constrained)), key=lambda read: len(read[0]))
            calls += found
            if not (found and form.opener and form.opener in rest):
                break
            start = rest.index(form.opener)
            texts.append(rest[:start].strip())
            rest = rest[start:]
    if not calls or (rest.strip() and not form.opener):
        return [], text
    if rest.lstrip().startswith("<") and rest.strip() in form.constrained.tail:  # The closing tag is cut short.
        rest = ""
    return calls, "\n".join(filter(None, [*texts, rest.strip()]))


def _loose(text: str) -> str:
    """Returns a regular expression for this text with any white space inside, and with or without that at its ends."""
    inner = text.strip()
    before, _, after = text.partition(inner) if inner else (text, "", "")
    return rf"(?:{re.escape(before)})?" + r"\s*".join(map(re.escape, inner.split())) + rf"(?:{re.escape(after)})?"


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """Returns the types that a schema names, also through its choices, constants and `$ref`s into `root`."""
    types: set[str] = set()
    seen = {id(schema)}
    reached = [schema]
    for part in reached:  # The loop also visits what it appends.
        if not isinstance(part, dict):
            continue
        types.update(map(str, _as_list(part.get("type", []))))
        constants = [*_as_list(part.get("enum", [])), part.get("const", 0)]
        types.update("null" if x is None else "string" for x in constants if isinstance(x, str | None))
        target: Any = root if "$ref" in part else None
        for key in str(part.get("$ref")).split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        inner = [target, *(x for key in ("anyOf", "oneOf", "allOf") for x in _as_list(part.get(key)))]
        reached += [x for x in inner if id(x) not in seen]
        seen.update(map(id, inner))
    return types


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _typed(text: str, types: set[str]) -> Any:
    """Returns the value that unquoted text stands for, if it is to have one of these types."""
    is_null = "null" in types and text in ("null", "None")
    if "string" in types and not is_null:
        return text
    with contextlib.suppress(ValueError):
        return _DECODER.decode(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):  # Some templates print Python's `repr`.
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text
