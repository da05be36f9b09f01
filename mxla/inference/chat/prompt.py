"""A conversation that is ready for the model, with what it takes to read the reply."""

import dataclasses
import functools
import json
import re
from typing import Any

from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.inference.chat.markup import Markup
from mxla.inference.chat.replies import Splitter, TemplateSplitter
from mxla.inference.chat.wanted import Stage, Wanted
from mxla.inference.grammar import Grammar, Grammars


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    end_tokens: list[int]  # Those that end a reply.
    text: str
    begun: str  # The content of the last message, if the model is to continue that.
    markup: Markup

    @functools.cached_property
    def stage(self) -> Stage:
        """Where the prompt leaves the model. Many templates open the reasoning, or close it to prevent any."""
        opener, closer = self.markup.reasoning
        text, begun = self.text.rstrip(), self.begun.strip()
        before = text.removesuffix(begun).rstrip()
        is_opened = before.endswith(opener) or begun.startswith(opener)
        if is_opened and closer not in begun:
            return "reasoning"
        is_closed = before.endswith(closer) and not self.markup.answer_opener
        return "answer" if begun or is_closed else "start"

    def grammar(self, wanted: Wanted, grammars: Grammars) -> Grammar | None:
        """Returns the grammar of the reply's new text. If the reply has begun as JSON, the new text completes that."""
        grammar = wanted.grammar(grammars, self.markup, self.stage)
        begun = self.begun if self.text.endswith(self.begun) else self.begun.rstrip()  # A template may trim it.
        answer = begun.rpartition(self.markup.reasoning[1])[2].lstrip()
        if grammar and self.stage == "answer" and answer.startswith(("{", "[", '"')):
            if wanted.tools:
                raise InputError("A reply that has begun as JSON cannot be continued with tools: leave them out.")
            return grammars.after(grammar, answer)
        return grammar

    def splitter(self, wanted: Wanted) -> Splitter | TemplateSplitter:
        """Returns a new splitter for one reply."""
        if self.markup.calls.constrained.between is None:  # The template would refuse a reply with more.
            wanted = dataclasses.replace(wanted, many_calls=False)
        if template := self._response_template(wanted):
            return TemplateSplitter(template, wanted, self.text)
        return Splitter(self.markup, wanted, self.stage)

    def visible_tokens(self, wanted: Wanted, tokenizer: Tokenizer) -> frozenset[int]:
        """Returns the special tokens that the splitter must see in the text."""
        markup = self.markup
        texts = [*markup.reasoning, markup.answer_opener]
        if template := self._response_template(wanted):
            texts = [json.dumps(template, ensure_ascii=False).replace("\\\\", "").replace('\\"', '"')]
        elif wanted.tools:
            texts += markup.calls.texts
        mentioned = " ".join(texts)
        return frozenset(index for name, index in tokenizer.special.items() if name in mentioned)

    def _response_template(self, wanted: Wanted) -> dict[str, Any] | None:
        """Returns the tokenizer's, unless a grammar dictates the markup or the chat template is no longer its own."""
        template = self.markup.response_template
        if not template or wanted.is_constrained:
            return None
        anchors = template.get("start_anchor", [])
        patterns = map(re.escape, [anchors] if isinstance(anchors, str) else anchors)
        return template if re.search(template.get("start_anchor_pattern") or "|".join(patterns), self.text) else None
