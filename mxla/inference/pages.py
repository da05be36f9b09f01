"""Allocates the pages of the KV cache, and keeps those of finished sequences as a prefix cache.

A full page has a *key*, which is a digest of its tokens and of all tokens before them. Any sequence that begins with
the same tokens may hold that page too. A page that nobody holds stays cached until it is needed for something else.
"""

import collections
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Returns the key of a page with these tokens, which follows the page with the key `previous`."""
    return hashlib.sha256(previous + np.array(tokens, np.int32).tobytes()).digest()


class PagePool:
    """A set of pages with reference counts. Its length is the number of those that no sequence holds."""

    def __init__(self, pages: Iterable[int]) -> None:
        self._empty = list(pages)
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # Cached, longest unused first.
        self._holders: collections.Counter[int] = collections.Counter()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._empty) + len(self._idle)

    def take(self) -> int:
        """Returns a page to write into. Only if there is no empty one, a cached page is forgotten for it."""
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def share(self, page: int) -> int:
        """Adds a holder to a page that is cached or held, and returns it. That holder must not write into it."""
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._keys:
            self._idle[page] = None
        else:
            self._empty.append(page)

    def register(self, key: bytes, page: int) -> None:
        """Offers a held page, which is full and will not be written again, to later sequences."""
        if key not in self._pages and page not in self._keys:
            self._pages[key] = page
            self._keys[page] = key

    def forget(self) -> None:
        """Empties the prefix cache."""
        self._empty += self._idle
        for table in (self._idle, self._pages, self._keys):
            table.clear()
