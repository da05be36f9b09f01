"""Turns a user's text or conversation into the token ids of a prompt."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from mxla.data.chat.conversations import ChatFormat
from mxla.data.chat.messages import BadEntryError, Conversation, as_messages
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.inference.requests import Sampling


@dataclasses.dataclass(frozen=True)
class Prompts:
    """Encodes prompts for one model, and holds that model's end tokens and default sampling parameters."""

    tokenizer: Tokenizer
    vocabulary: int  # The size of the model's vocabulary.
    start: Sequence[int]  # The tokens that precede every text, such as BOS.
    end_tokens: Sequence[int]  # The tokens that end generation, such as EOS.
    sampling: Sampling = Sampling()  # From the model's generation config.

    def of_text(self, text: str) -> list[int]:
        """Encodes plain text, and adds the start tokens unless it has them.

        A prompt that would have no token at all becomes the tokenizer's end-of-document token.
        """
        ids = list(self.tokenizer.encode([_require_utf8(text)])[0])
        start = list(self.start)
        if ids[: len(start)] != start:
            ids = start + ids
        return self.checked(ids or [self.tokenizer.end])

    def num_prepended(self, text: str, ids: Sequence[int]) -> int:
        """Returns how many of the prompt's tokens `ids` were put before those of `text`."""
        return len(ids) - len(self.tokenizer.encode([text])[0])

    def of_chat(
        self,
        messages: Any,
        variables: Any = None,
        check_length: Callable[[int], object] = lambda characters: None,
        check_conversation: Callable[[Conversation], object] = lambda conversation: None,
    ) -> tuple[list[int], list[int]]:
        """Applies the chat template. Returns the ids up to where the reply begins, and the tokens that end a reply.

        `variables` go to the template, as Hugging Face's `chat_template_kwargs` do. The two checks let a server refuse
        an oversized request before the work on it is done. `check_conversation` gets the parsed conversation.
        `check_length` gets its length in characters, first as JSON and then as rendered text.
        """
        try:
            conversation = Conversation.of(as_messages(messages), tools=None, variables=variables)
            check_conversation(conversation)
            check_length(len(json.dumps(vars(conversation), ensure_ascii=False)))
            chat = self._template.for_conversation(conversation)
            text = _require_utf8(chat.prompt(conversation))
        except BadEntryError as error:
            raise InputError(f"The conversation cannot be used: {error}") from None
        except RecursionError:
            raise InputError("The conversation is nested too deeply.") from None
        check_length(len(text))
        ids, _ = chat.encode(text)  # The second result is the spans with a loss, of which a prompt has none.
        ids = self.checked(ids)
        end_tokens = list(self.end_tokens)
        if chat.stop is not None:  # The token with which the template ends a reply.
            end_tokens.append(chat.stop)
        return ids, end_tokens

    def checked(self, ids: list[int]) -> list[int]:
        """Returns `ids`, or refuses an empty prompt or an id outside the vocabulary, which JAX would silently clamp."""
        if not ids:
            raise InputError("The prompt has no token.")
        for position, token in enumerate(ids):
            if not 0 <= token < self.vocabulary:
                raise InputError(f"The prompt has the token {token} at {position}, outside 0 to {self.vocabulary - 1}.")
        return ids

    @functools.cached_property
    def _template(self) -> ChatFormat:
        if not self.tokenizer.description.get("chat_template"):  # See `TokenizerDescription`.
            raise InputError("The model has no chat template: set data.chat_template to a Jinja file or `plain`.")
        return ChatFormat(self.tokenizer)


def _require_utf8(text: str) -> str:
    """Returns `text`, or refuses it if it has a lone surrogate, as JSON and command lines allow."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not UTF-8.") from None
    return text
