"""Turns a user's text or conversation into the token ids of a prompt."""

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

from mxla.data.chat.control_tokens import TAG
from mxla.data.chat.conversations import ChatFormat
from mxla.data.chat.messages import BadEntryError, Conversation, as_messages
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.inference.chat.markup import Markup, markup_of
from mxla.inference.chat.prompt import ChatPrompt
from mxla.inference.chat.tools_as_text import with_tools_as_text
from mxla.inference.grammar import Grammars
from mxla.inference.requests import Sampling

# How a chat's prompt ends: where a new reply begins, after the last message, or within that message.
type Ending = Literal["reply", "message", "unfinished"]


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
        return self.checked(self.encoded(text) or [self.tokenizer.end])

    def encoded(self, text: str, *, adds_start: bool = True) -> list[int]:
        ids = list(self.tokenizer.encode([_require_utf8(text)])[0])
        start = list(self.start)
        return start + ids if adds_start and ids[: len(start)] != start else ids

    def num_prepended(self, text: str, ids: Sequence[int]) -> int:
        """Returns how many of the prompt's tokens `ids` were put before those of `text`."""
        return len(ids) - len(self.tokenizer.encode([text])[0])

    def of_chat(
        self,
        messages: Any,
        variables: Any = None,
        *,
        tools: Any = None,
        ending: Ending = "reply",
        check_length: Callable[[int], object] = lambda characters: None,
        check_conversation: Callable[[Conversation], object] = lambda conversation: None,
    ) -> ChatPrompt:
        """Applies the chat template.

        `variables` go to the template, as Hugging Face's `chat_template_kwargs` do. The two checks let a server refuse
        an oversized request before the work on it is done. `check_conversation` gets the parsed conversation.
        `check_length` gets its length in characters, first as JSON and then as rendered text.
        """
        try:
            conversation = Conversation.of(as_messages(messages), tools, variables)
            check_conversation(conversation)
            check_length(len(json.dumps(vars(conversation), ensure_ascii=False)))
            chat = self._template.for_conversation(conversation)
            markup = self._markup_of(chat)
            conversation = with_tools_as_text(conversation, markup)
            if ending == "unfinished":
                text = chat.unfinished(conversation)
            else:
                text = chat.prompt(conversation, opens_reply=ending == "reply")
        except BadEntryError as error:
            raise InputError(f"The conversation cannot be used: {error}") from None
        except RecursionError:
            raise InputError("The conversation is nested too deeply.") from None
        check_length(len(_require_utf8(text)))
        ids, _ = chat.encode(text)  # The second result is the spans with a loss, of which a prompt has none.
        whole_tokens = self.tokenizer.whole_tokens
        end_tokens = [*self.end_tokens, *(whole_tokens[name] for name in markup.end_tokens if name in whole_tokens)]
        if chat.stop is not None:  # The token with which the template ends a reply.
            end_tokens.append(chat.stop)
        begun = conversation.messages[-1]["content"] if ending == "unfinished" else ""
        return ChatPrompt(self.checked(ids), end_tokens, text.replace(TAG, ""), begun, markup)

    def sampling_for(self, requested: Sampling, max_tokens: int, *, temperature: float) -> dict[str, Any]:
        """Checks a caller's parameters, and returns them over the model's as arguments for a `Request`.

        `temperature` is used if neither has one.
        """
        self.in_vocabulary(list(requested.logit_bias or ()), "logit_bias")
        if (requested.min_tokens or 0) > max_tokens:
            raise InputError(f"min_tokens={requested.min_tokens} is more than the {max_tokens} tokens that may follow.")
        return requested.over(self.sampling, temperature=temperature)

    def checked(self, ids: list[int]) -> list[int]:
        """Returns `ids`, or refuses an empty prompt or an id outside the vocabulary, which JAX would silently clamp."""
        if not ids:
            raise InputError("The prompt has no token.")
        return self.in_vocabulary(ids, "The prompt")

    def in_vocabulary(self, ids: list[int], what: str) -> list[int]:
        """Returns `ids`, or refuses one outside the vocabulary. `what` names them in the error."""
        for position, token in enumerate(ids):
            if not (isinstance(token, numbers.Integral) and 0 <= token < self.vocabulary):
                raise InputError(f"{what} has the token {token!r} at {position}, outside 0 to {self.vocabulary - 1}.")
        return ids

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.vocabulary)

    @functools.cached_property
    def _markup_of(self) -> Callable[[ChatFormat], Markup]:
        return functools.cache(functools.partial(markup_of, tokenizer=self.tokenizer))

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
