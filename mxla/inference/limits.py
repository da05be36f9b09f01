"""The fixed sizes of an inference engine: its batch, its context, its KV cache and the shapes that it compiles."""

import dataclasses
import math

from mxla.kernels.paged.pages import PAGE
from mxla.runtime.blocks import CacheSpec

_MIN_PREFILL_TOKENS = 16  # A shorter prefill chunk is padded to this.


@dataclasses.dataclass(frozen=True)
class Limits:
    """The sizes that an engine is built for. A page is a block of the KV cache."""

    slots: int  # The most sequences that run at once (vLLM's `max_num_seqs`).
    length: int  # The most positions that one sequence may feed to the model.
    chunk: int  # The most prompt tokens that are prefilled between two decode steps. At least 2.
    reach: int  # The most positions that a token attends to: the sliding window, or `length`. 0 without attention.
    pages: int = 0  # Pages that the scheduler can allocate.
    page: int = PAGE  # Tokens in a page.
    growth: int = 2  # The ratio of one compiled batch size to the one before.
    penalized: int = 0  # The vocabulary size if the engine supports a repetition penalty, and otherwise 0.

    @property
    def columns(self) -> int:
        """The width of the block table: the most pages that one sequence holds."""
        return self.pages_for(self.length)

    def pages_for(self, positions: int) -> int:
        """Returns how many pages a sequence of this many positions needs.

        Under a sliding window the pages are a ring buffer, which holds the window and one prefill chunk.
        """
        if not self.reach:
            return 0
        # A chunk sees `reach + chunk - 1` positions, and the first of them may be the last of its page.
        ring_size = (self.reach + self.chunk - 1) + (self.page - 1)
        return math.ceil(min(positions, ring_size) / self.page)

    @property
    def cache_spec(self) -> CacheSpec:
        """The sizes from which each layer allocates its cache."""
        return CacheSpec(self.slots, max(self.pages, 1), self.page)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The batch shapes that are compiled, as (rows, tokens a row): decode, then prefill, each smallest first."""
        longest_prefill = max(min(self.chunk, self.length), _MIN_PREFILL_TOKENS)
        decode = [(rows, 1) for rows in self._buckets(1, self.slots)]
        prefill = [(1, tokens) for tokens in self._buckets(_MIN_PREFILL_TOKENS, longest_prefill)]
        return decode + prefill

    def _buckets(self, smallest: int, largest: int) -> list[int]:
        """Returns sizes that start at `smallest`, grow by the factor `growth` and end with `largest`."""
        if smallest >= largest:
            return [largest]
        return [smallest, *self._buckets(smallest * self.growth, largest)]
