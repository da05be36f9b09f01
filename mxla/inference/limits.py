"""The fixed sizes within which the scheduler works, and for which the engine compiles its step."""

import dataclasses
import math

from mxla.config.blocks.spec import CacheSpec
from mxla.kernels.paged.pages import PAGE

# A shorter prefill chunk is padded to this. So a row of fewer tokens is for decoding, with any draft tokens.
MIN_PREFILL_TOKENS = 16


@dataclasses.dataclass(frozen=True)
class Limits:
    """The sizes that an engine is built for. A page is a block of the KV cache."""

    slots: int  # The most sequences that run at once (vLLM's `max_num_seqs`).
    length: int  # The most positions that one sequence may feed to the model.
    chunk: int  # The most prompt tokens that are prefilled between two decode steps. At least 2.
    # The most positions that a token attends to: the sliding window, or `length`. It is 0 without attention.
    attention_span: int
    pages: int = 0  # Pages that the scheduler can allocate.
    page: int = PAGE  # Tokens in a page. The Pallas kernels of paged attention work only with `PAGE`.
    growth: int = 2  # The ratio of one compiled batch size to the one before.
    vocabulary: int = 0  # The logits of a token.
    window: int = 0  # The sliding window, if only some of the layers have one.
    window_pages: int = 0  # So many of the `pages` exist in those layers too, and come first in the numbering.
    expiries: tuple[int, ...] = ()  # A sequence that grows past one of these lengths is prefilled again.
    # Whether sequences share the pages of a common prefix. Every layer must then keep all positions, and nothing else.
    prefix_cache: bool = False
    draft_tokens: int = 0  # The most tokens that are proposed for one sequence in a step of speculative decoding.

    @property
    def max_pages_per_sequence(self) -> int:
        """The width of the block table: the most pages that one sequence holds."""
        return self.pages_for(self.length)

    @property
    def window_pages_per_sequence(self) -> int:
        """How many of a sequence's first pages are among the `window_pages`. The windowed layers use those alone."""
        return self._ring_pages(self.length, self.window)

    def pages_for(self, positions: int) -> int:
        """Returns how many pages a sequence of this many positions needs."""
        return self._ring_pages(positions, self.attention_span)

    def _ring_pages(self, positions: int, span: int) -> int:
        """Counts the pages of a ring buffer that holds the last `span` positions and one prefill chunk."""
        if not span:
            return 0
        # A chunk sees `span + chunk - 1` positions, and the first of them may be the last of its page.
        ring_size = (span + self.chunk - 1) + (self.page - 1)
        return math.ceil(min(positions, ring_size) / self.page)

    @property
    def cache_spec(self) -> CacheSpec:
        """The sizes from which each layer allocates its cache."""
        return CacheSpec(self.slots, max(self.pages, 1), self.page, self.window_pages if self.window else None)

    @property
    def speculating_rows(self) -> int:
        """The largest batch that speculates. A larger one keeps the device busy with its own tokens."""
        return min(self.slots, self.growth**2) if self.draft_tokens else 0

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The batch shapes that are compiled, as (rows, tokens per row): decode, then prefill, smallest first."""
        decode = [(rows, 1) for rows in self._buckets(1, self.slots)]
        return decode + self.short_shapes(1 + self.draft_tokens) + self.prefill_shapes

    @property
    def prefill_shapes(self) -> list[tuple[int, int]]:
        longest = max(min(self.chunk, self.length), MIN_PREFILL_TOKENS)
        return [(1, tokens) for tokens in self._buckets(MIN_PREFILL_TOKENS, longest)]

    def short_shapes(self, tokens: int) -> list[tuple[int, int]]:
        """Returns the shapes of this many tokens for each batch size that speculates."""
        return [(rows, tokens) for rows in self._buckets(1, self.speculating_rows) if rows]

    def _buckets(self, smallest: int, largest: int) -> list[int]:
        """Returns sizes that start at `smallest`, grow by the factor `growth` and end with `largest`."""
        if smallest >= largest:
            return [largest]
        return [smallest, *self._buckets(smallest * self.growth, largest)]
