"""Turns a stream of tokens into a stream of text that never has half a character or any part of a stop string.

The inference engine keeps one `IncrementalDetokenizer` and one `StopStringMatcher` for each request.
"""

import functools
from collections.abc import Sequence

from mxla.data.tokenizers.tokenizer import REPLACEMENT_CHARACTER, Tokenizer

_MAX_CONTEXT_TOKENS = 20  # How far back a prompt is searched for the context of the first new token.
_MAX_PARTIAL_TOKENS = 3  # A character has up to four bytes, so an incomplete one spans up to three tokens.


class IncrementalDetokenizer:
    """Decodes tokens one at a time, and releases only whole characters.

    Each token is decoded in a window with a few before it: alone, it could lose its leading space. `prompt` gives the
    first token that context. With `special`, special tokens appear in the text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), *, special: bool = False) -> None:
        self._decode = functools.partial(tokenizer.decode, special=special)
        self._has_text = (lambda _: True) if special else tokenizer.is_plain
        prompt = list(prompt[-_MAX_CONTEXT_TOKENS:])
        num_complete = self._count_complete_tokens(prompt)

        # The context is the shortest run of the last complete tokens that has text and starts at a character's start.
        context: list[int] = []
        context_text = ""
        for token in reversed(prompt[:num_complete]):
            context.insert(0, token)
            context_text = self._decode(context)
            if context_text and context_text[0] != REPLACEMENT_CHARACTER:
                break

        self._window = context + prompt[num_complete:]
        self._num_context_tokens = len(context)  # The leading tokens of the window, dropped when it next slides.
        self._num_released = len(context_text)  # The leading characters of the window's text that are not new.
        # The replacement characters that the prompt's own last bytes decode to.
        self._num_prompt_replacements = len(self._decode(self._window)) - self._num_released

    def add(self, token: int) -> str:
        """Adds a token, and returns the characters that it completes."""
        if self._window and not self._has_text(token) and not self._has_text(self._window[-1]):
            return ""  # It changes no text. Kept, a run of such tokens would be decoded again at every step.
        self._window.append(token)
        text = self._decode(self._window)
        new_text = text.rstrip(REPLACEMENT_CHARACTER)[self._num_released :]
        self._num_released += len(new_text)
        if new_text and not text.endswith(REPLACEMENT_CHARACTER):
            # Slide the window: the tokens that were just released become the context.
            self._window = self._window[self._num_context_tokens :]
            self._num_context_tokens = len(self._window)
            self._num_released = len(self._decode(self._window))
        return self._drop_prompt_replacements(new_text)

    def flush(self) -> str:
        """Returns the text of the last bytes, if they never became a character. Call it after the last token."""
        return self._drop_prompt_replacements(self._decode(self._window)[self._num_released :])

    def _count_complete_tokens(self, prompt: list[int]) -> int:
        """Returns the prompt's length, without any last tokens that begin a character for new tokens to complete."""
        for num_partial in range(min(_MAX_PARTIAL_TOKENS, len(prompt)) + 1):
            length = len(prompt) - num_partial
            if not self._decode(prompt[:length]).endswith(REPLACEMENT_CHARACTER):
                return length
        return len(prompt)

    def _drop_prompt_replacements(self, new_text: str) -> str:
        """Removes from the first text that is released any bytes of the prompt that never became a character."""
        count = self._num_prompt_replacements
        if new_text:
            self._num_prompt_replacements = 0
        return new_text[:count].lstrip(REPLACEMENT_CHARACTER) + new_text[count:]


class StopStringMatcher:
    """Ends a stream of text before its first stop string. Text that may be the start of one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held_back = ""

    def add(self, text: str, *, last: bool, may_stop: bool = True) -> str:
        """Adds text, and returns what is safe to release. With `last`, nothing is held back.

        At a stop string, it returns the text before it and sets `stopped`. The caller must then add no more.
        Without `may_stop`, a stop string that ends within this text is passed over.
        """
        if not self._stops:
            return text
        num_old = len(self._held_back)
        text = self._held_back + text
        matches = []
        for stop in self._stops if may_stop else ():
            start = text.find(stop, max(num_old - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            # The match that ends first wins, so that the result does not depend on how the text was cut into tokens.
            _, start = min(matches)
            self.stopped = True
            return text[:start]
        safe_length = len(text) if last else partial_match_start(text, self._stops)
        self._held_back = text[safe_length:]
        return text[:safe_length]


def partial_match_start(text: str, markers: Sequence[str]) -> int:
    """Returns where the longest ending of `text` that begins a marker starts, or else `len(text)`."""
    for start in range(max(len(text) - max(map(len, markers), default=0), 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)


def special_token_in_stops(tokenizer: Tokenizer, token: int, stops: Sequence[str]) -> str:
    """Returns the name of a special token if a stop string contains it, and "" for any other token.

    Special tokens normally have no text, so such a stop string could not match without this.
    """
    if not stops or tokenizer.decode([token]):
        return ""
    name = tokenizer.decode([token], special=True)
    return name if any(name in stop for stop in stops) else ""


def text_segments(tokenizer: Tokenizer, tokens: Sequence[int], num_skipped: int = 0) -> list[str]:
    """Returns the text that each token completes, special tokens included. The first `num_skipped` tokens get ""."""
    detokenizer = IncrementalDetokenizer(tokenizer, special=True)
    segments = [""] * num_skipped + [detokenizer.add(token) for token in tokens[num_skipped:]]
    segments[-1] += detokenizer.flush()
    return segments
