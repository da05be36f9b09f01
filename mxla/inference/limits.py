"""The sizes that an engine is built for."""

import dataclasses

from mxla.kernels.paged.pages import PAGE
from mxla.runtime.blocks import CacheSpec

SHORTEST_PIECE = 16  # Tokens. Shorter pieces of a prompt are padded to it.


@dataclasses.dataclass(frozen=True)
class Limits:
    slots: int  # Sequences in flight.
    length: int  # Positions that one of them may feed to the model.
    chunk: int  # Tokens of prompts between two steps of decoding. At least 2.
    reach: int  # Positions that a token attends to: the window, or the length. 0 without attention.
    pages: int = 0  # For sequences to use.
    page: int = PAGE
    growth: int = 2  # From one compiled size to the next.
    penalized: int = 0  # The vocabulary's size, if each slot notes its tokens for a repetition penalty.

    @property
    def columns(self) -> int:
        """The most pages that a sequence holds. Under a window they are a ring, with room for a chunk."""
        return self.pages_for(self.length)

    def pages_for(self, positions: int) -> int:
        ring = self.reach + self.chunk + self.page - 2
        return -(-min(positions, ring) // self.page) if self.reach else 0

    @property
    def room(self) -> CacheSpec:
        return CacheSpec(self.slots, max(self.pages, 1), self.page)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The rows and tokens a row of every compiled step, from the smallest of each kind."""

        def sizes(least: int, most: int) -> list[int]:
            return [least, *sizes(least * self.growth, most)] if least < most else [most]

        pieces = sizes(SHORTEST_PIECE, max(min(self.chunk, self.length), SHORTEST_PIECE))
        return [(rows, 1) for rows in sizes(1, self.slots)] + [(1, tokens) for tokens in pieces]
