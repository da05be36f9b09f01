"""Makes sure that only the chat template produces control tokens, and never the text of a message.

If a message spells out `<|im_end|>`, that must be encoded as ordinary text, and not end the turn. So before rendering,
`ControlTokens.tagged` inserts `TAG`, a string of random digits, after the first character of each such token. After
rendering, `untagged` removes the tags and reports where they were, so that the tokenizer can tell a message's
`<|im_end|>` from the template's. A token's *name* is its text.
"""

import bisect
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

from mxla.data.chat.messages import Conversation
from mxla.data.tokenizers.tokenizer import TextSpan, Tokenizer, any_of

# The keywords that templates look for in a message's text, and may cut out of it.
KEYWORDS = re.compile(r"(<image>|</?(?:think|tool_call|tool_response)>|/(?:no_?)?think)")
# The tokens that any message may contain, and those that an assistant's reply may contain as well.
_IN_ANY_MESSAGE = re.compile(r"<image>|</?(think|thinking|tools|tool_calls?|tool_response)>")
_IN_A_REPLY = re.compile(r"think|tool.?(call|sep)|python_tag|\[(ARGS|CALL_ID)\]", re.IGNORECASE)


def new_tag() -> str:
    """Returns random digits that no text has. They survive a template's filters, and cannot overlap themselves."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(23))


TAG = new_tag()


class ControlTokens:
    """The tokens that only a template may produce: special tokens, and added ones that are its markup.

    Tokens that messages may contain, such as `<think>` and `<image>`, are not among them. `templates` is the templates'
    sources and trial renderings, as one text. The tokens in `ends` close a turn or a document. `ids` maps each
    control token's name to its id.
    """

    def __init__(self, tokenizer: Tokenizer, templates: str, ends: Collection[str]) -> None:
        # In a `TokenizerDescription`, `content_tokens` are the user's `data.added_tokens`, and `named_tokens` has the
        # text of each special token by its role, such as `bos_token`.
        content_tokens = {name for name in tokenizer.description.get("content_tokens", ()) if name not in templates}
        mentioned = " ".join([templates, *tokenizer.description.get("named_tokens", {}).values()])
        # `whole_tokens` are the special and other added tokens, which are matched before a text is split. One is
        # markup if it starts like `<|user|>` or `[INST]`, and a template or a role mentions it.
        markup = {name for name in tokenizer.whole_tokens if name[0] in "<[" and name[1:] and name in mentioned}
        names = {name for name in {*tokenizer.special, *markup} - content_tokens if not _IN_ANY_MESSAGE.fullmatch(name)}
        ids = {**tokenizer.whole_tokens, tokenizer.end_token: tokenizer.end}
        if not tokenizer.special and not tokenizer.vocabulary:  # The tokenizer `numbers:N`, whose text is bare ids.
            ends = ()
        self.ids = {name: ids[name] for name in {*names, *ends} if name in ids}
        self._anywhere = _Tagger(self.ids)
        self._in_replies = _Tagger([name for name in self.ids if name in ends or not _IN_A_REPLY.search(name)])

    def tagged(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with a tag in each control token that its texts spell out.

        A reply may keep the tokens of reasoning and of tool calls, since the model must learn to write them.
        """
        messages = [self._anywhere.within(message) for message in conversation.messages]
        for message, original in zip(messages, conversation.messages, strict=True):
            if original["role"] == "assistant":
                message["content"] = self._in_replies.within(original["content"])
        tools = self._anywhere.within(conversation.tools)
        variables = self._anywhere.within(conversation.variables)
        return Conversation(messages, tools, variables)


class _Tagger:
    """Puts `TAG` behind the first character of each of these token names in a text."""

    def __init__(self, names: Collection[str]) -> None:
        # This matches one character, and looks back to check that a whole name starts at it. Testing for an initial
        # first spares most characters the comparison with every name.
        initials = any_of({name[0] for name in names})
        self._initial_of_name = re.compile(f"(?:{initials})(?<=(?={any_of(names)}).)", re.DOTALL)
        # The incomplete names, such as `<|im`. Names that start with a letter or a digit have none.
        self._beginnings = {name[:size] for name in names for size in range(1, len(name)) if not name[0].isalnum()}
        self._longest = max(map(len, self._beginnings), default=0)

    def within(self, value: Any) -> Any:
        """Tags every text in a JSON value, keys included."""
        if isinstance(value, dict):
            return {self.within(key): self.within(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.within, value))
        return self._tagged(value) if isinstance(value, str) else value

    def _tagged(self, text: str) -> str:
        """Tags each whole name in a text, and each incomplete one at its end or before one of `KEYWORDS`.

        A template may cut a keyword out, which would join the texts on its two sides.
        """
        pieces = KEYWORDS.split(self._initial_of_name.sub(rf"\g<0>{TAG}", text))
        pieces[::2] = map(self._with_tagged_end, pieces[::2])  # The odd pieces are the keywords themselves.
        return "".join(pieces)

    def _with_tagged_end(self, text: str) -> str:
        """Tags the beginning of a control token at the end of a text, since what follows could complete the token."""
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start:end] in self._beginnings:
                return text[: start + 1] + TAG + text[start + 1 :]
        return text


def untagged(text: str, spans: Sequence[TextSpan]) -> tuple[str, list[TextSpan], list[int]]:
    """Returns the text and its spans without the tags, and the place of the character before each tag.

    A span is a (start, stop) in characters. The places count in the returned text.
    """
    tags = [match.start() for match in re.finditer(TAG, text)]

    def moved(place: int) -> int:
        return place - len(TAG) * bisect.bisect_left(tags, place)

    return (
        text.replace(TAG, ""),
        [(moved(start), moved(stop)) for start, stop in spans],
        [moved(place) - 1 for place in tags],
    )
