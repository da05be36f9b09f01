"""From what a user writes to the tokens that a model is given."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from mxla.data.chat.conversations import ChatFormat
from mxla.data.chat.messages import BadEntryError, Conversation, as_messages
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.inference.defaults import Sampling


@dataclasses.dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    vocabulary: int
    start: Sequence[int]  # Before every text.
    end_tokens: Sequence[int]
    sampling: Sampling = Sampling()  # What the model's generation config asks for.

    def of_text(self, text: str) -> list[int]:
        ids, start = list(self.tokenizer.encode([_unicode(text)])[0]), list(self.start)
        return self.checked((ids if ids[: len(start)] == start else start + ids) or [self.tokenizer.end])

    def unwritten(self, text: str, ids: Sequence[int]) -> int:
        """How many of a prompt's tokens were put before those of its text."""
        return len(ids) - len(self.tokenizer.encode([text])[0])

    def of_chat(
        self,
        messages: Any,
        variables: Any = None,
        check_length: Callable[[int], object] = int,
        check_conversation: Callable[[Conversation], object] = bool,
    ) -> tuple[list[int], list[int]]:
        """A conversation up to where the reply begins, and the tokens that end a reply.

        `check_length` may refuse a number of characters, and `check_conversation` the parsed conversation, before the
        work on them is done.
        """
        try:
            conversation = Conversation.of(as_messages(messages), None, variables)
            check_conversation(conversation)
            check_length(len(json.dumps(vars(conversation), ensure_ascii=False)))
            chat = self._template.suiting(conversation)
            text = _unicode(chat.prompt(conversation))
        except BadEntryError as error:
            raise InputError(f"The conversation cannot be used: {error}") from None
        except RecursionError:
            raise InputError("The conversation is nested too deeply.") from None
        check_length(len(text))
        return self.checked(chat.encode(text)[0]), [*self.end_tokens, *([] if chat.stop is None else [chat.stop])]

    def checked(self, ids: list[int]) -> list[int]:
        """JAX would silently clamp a wrong id."""
        if not ids:
            raise InputError("The prompt has no token.")
        for place, token in enumerate(ids):
            if not 0 <= token < self.vocabulary:
                raise InputError(f"The prompt has the token {token} at {place}, outside 0 to {self.vocabulary - 1}.")
        return ids

    @functools.cached_property
    def _template(self) -> ChatFormat:
        if not self.tokenizer.description.get("chat_template"):
            raise InputError("The model has no chat template: set data.chat_template to a Jinja file or `plain`.")
        return ChatFormat(self.tokenizer)


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not UTF-8.") from None
    return text
