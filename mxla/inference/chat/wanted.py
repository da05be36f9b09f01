"""What a request asks of a reply's form, and the grammar that holds the model to it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal

from mxla.errors import InputError
from mxla.inference.chat.calls import JsonCalls, Schemas
from mxla.inference.chat.markup import Markup
from mxla.inference.grammar import MAX_SCHEMA_CHARACTERS, Grammar, Grammars, json_expression

type Stage = Literal["start", "reasoning", "answer"]  # Where in its reply the prompt leaves the model.

_ANY_TEXT = "/(?s:.*)/"


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The tools that a reply may call, and the form of its answer."""

    tools: Schemas = dataclasses.field(default_factory=dict)
    strict: frozenset[str] = frozenset()  # The tools whose arguments must match their schemas.
    must_call: bool = False
    many_calls: bool = True
    answer_schema: Any = None

    @property
    def is_constrained(self) -> bool:
        return self.must_call or bool(self.strict) or self.answer_schema is not None

    def grammar(self, grammars: Grammars, markup: Markup | None = None, stage: Stage = "answer") -> Grammar | None:
        """Returns the grammar of such a reply, or None if any will do. Without `markup`, it is an answer alone."""
        if not self.is_constrained:
            return None
        lark = _Lark(grammars)
        bodies = []
        opener = markup.answer_opener if markup and stage != "answer" else ""
        if self.answer_schema is not None and not self.must_call:
            bodies.append(f"{grammars.literal(opener)} {lark.rule(json_expression(self.answer_schema))}")
        if self.tools:
            assert markup
            bodies += self._bodies_with_calls(lark, markup.calls.constrained, opener)
        reasoning = ""
        if markup and (stage == "reasoning" or (stage == "start" and markup.reasons)):
            begin, end = markup.reasoning
            reasoning = lark.text_through(end) + ("" if opener else " /\\n{0,2}/")
            if stage == "start":
                reasoning = f"({grammars.literal(begin)} {reasoning})?"
        text = "\n".join([f"start: {reasoning} ({' | '.join(bodies)})", *lark.rules])
        if len(text) > 2 * MAX_SCHEMA_CHARACTERS:
            raise InputError(
                f"The schemas have more than {2 * MAX_SCHEMA_CHARACTERS:,} characters, which is the limit."
            )
        return grammars.compile(text)

    def _bodies_with_calls(self, lark: "_Lark", form: JsonCalls, answer_opener: str) -> list[str]:
        """Returns the expressions for calls and, if the reply may be free text, for that too."""
        literal = lark.grammars.literal
        choices = []
        for name, schema in self.tools.items():
            arguments = _closed(schema) if self.must_call or name in self.strict else {"type": "object"}
            choices.append(f"{literal(name + form.middle)} {lark.rule(json_expression(arguments))}")
        call = lark.rule(" | ".join(choices))
        more = f"({literal(form.between)} {call})*" if form.between and self.many_calls else ""
        after_head = f"{call} {more} {literal(form.tail)}"
        calls = f"{literal(form.head)} {after_head}"
        if self.must_call or self.answer_schema is not None:
            return [calls]
        if answer_opener:
            return [calls, f"{literal(answer_opener)} {lark.rule(_ANY_TEXT)}"]
        if not form.opener:
            return [calls, lark.rule("/\\s*[^\\s{\\[](?s:.*)/")]
        rest_of_head = literal(form.head.partition(form.opener)[2])
        return [f"{lark.text_through(form.opener)} {rest_of_head} {after_head}", lark.text_without(form.opener)]


class _Lark:
    """The rules of a grammar that is being written. Each method returns an expression."""

    def __init__(self, grammars: Grammars) -> None:
        self.grammars = grammars
        self.rules: list[str] = []

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name

    def text_without(self, tag: str) -> str:
        """Matches any text that does not spell out the tag."""
        name = f"TEXT{len(self.rules)}"
        self.rules.append(f"{name}: {_ANY_TEXT} & ~({_ANY_TEXT} {json.dumps(tag, ensure_ascii=False)} {_ANY_TEXT})")
        return name

    def text_through(self, tag: str) -> str:
        """Matches any text up to and including the first such tag."""
        first, *others = self.grammars.pieces(tag)
        if self.grammars.is_marker(first):
            return f"{self.text_without(first)} {self.grammars.literal(tag)}"
        lazy = self.rule(f"{_ANY_TEXT} {self.grammars.literal(first)}", "[lazy]")
        return f"{lazy} {self.grammars.literal(''.join(others))}"


def _closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the schema of a tool's arguments, narrowed to those that it declares unless it speaks of others."""
    is_plain = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    declares_all = (
        isinstance(properties, dict) and isinstance(required, list) and all(str(x) in properties for x in required)
    )
    is_free_form = bool(schema) and "properties" not in schema
    return {"type": "object", **schema} | (
        {"additionalProperties": False} if is_plain and declares_all and not is_free_form else {}
    )
