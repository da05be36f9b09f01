"""Turns new tokens into text as they come: never half a character, and nothing of a stop string."""

import functools
from collections.abc import Sequence

from mxla.data.tokenizers.tokenizer import Tokenizer

BROKEN = "\ufffd"  # What every tokenizer makes of a character's first bytes.


class IncrementalDetokenizer:
    """Decodes each token after a few before it. Alone, it could lose its leading space."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), *, special: bool = False) -> None:
        self._decode, self._window, shown = functools.partial(tokenizer.decode, special=special), list[int](), ""
        before = list(before[-20:])
        # The last three tokens may begin a character, which new ones complete.
        ends = range(len(before), max(len(before) - 4, -1), -1)
        whole = next((n for n in ends if not self._decode(before[:n]).endswith(BROKEN)), len(before))
        for token in reversed(before[:whole]):  # Back to the start of a character.
            self._window.insert(0, token)
            if (shown := self._decode(self._window)) and shown[0] != BROKEN:
                break
        self._shown, self._settled = len(shown), len(self._window)
        self._window += before[whole:]
        self._open = len(self._decode(self._window)) - self._shown

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(BROKEN)[self._shown :]
        self._shown += len(new)
        if new and not text.endswith(BROKEN):
            self._window = self._window[self._settled :]
            self._shown, self._settled = len(self._decode(self._window)), len(self._window)
        return self._past_the_prompt(new)

    def rest(self) -> str:
        """Bytes that never became a character."""
        return self._past_the_prompt(self._decode(self._window)[self._shown :])

    def _past_the_prompt(self, new: str) -> str:
        """Without the prompt's own bytes, if they stay broken."""
        size, self._open = self._open, 0 if new else self._open
        return new[:size].lstrip(BROKEN) + new[size:]


class StopStringMatcher:
    """Holds text back for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.stopped = stops, "", False

    def add(self, text: str, *, last: bool) -> str:
        text = self._held + text
        # Of several, the one that is complete first counts, however the text was cut into tokens.
        if found := [(place + len(stop), place) for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        opens = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops))
        safe = len(text) if last else next(opens, len(text))
        self._held = text[safe:]
        return text[:safe]


def spelling(tokenizer: Tokenizer, token: int) -> str:
    """One token as it reads in the middle of a text."""
    anchor = list(tokenizer.encode(["a"])[0])
    return tokenizer.decode([*anchor, token], special=True).removeprefix(tokenizer.decode(anchor, special=True))


def hidden_stop(tokenizer: Tokenizer, token: int, stops: Sequence[str]) -> str:
    """A special token's name, if a stop string has it. Otherwise such a token has no text."""
    name = tokenizer.decode([token], special=True) if stops and not tokenizer.decode([token]) else ""
    return name if any(name in stop for stop in stops) else ""


def spelt(tokenizer: Tokenizer, tokens: Sequence[int], unwritten: int = 0) -> list[str]:
    """The text that each token completes, special ones too. The first `unwritten` have none."""
    speller = IncrementalDetokenizer(tokenizer, special=True)
    parts = [""] * unwritten + list(map(speller.add, tokens[unwritten:]))
    return [*parts[:-1], parts[-1] + speller.rest()]
