"""Decides what runs next, and who holds which slot and pages. It knows no device."""

import collections
import dataclasses
from typing import NamedTuple

from mxla.inference.limits import Limits


@dataclasses.dataclass(eq=False)
class Sequence:
    tokens: list[int]  # The prompt, and the new tokens that the host has read.
    end: int  # Positions to feed at most.
    unread: int = 0  # New tokens that are drawn, or about to be, but still on the device.
    fed: int = 0  # Positions that are in the caches, or about to be.
    slot: int | None = None
    pages: list[int] = dataclasses.field(default_factory=list)

    @property
    def ready(self) -> int:
        """Positions that can be fed now."""
        return min(len(self.tokens) + self.unread, self.end) - self.fed


class ScheduledRow[S: Sequence](NamedTuple):
    """A sequence's part in a step. Its slot and pages may pass to another for the very next step."""

    sequence: S
    first: int
    size: int
    slot: int
    pages: list[int]
    draws: bool  # Whether the token that follows is new.


class Scheduler[S: Sequence]:
    """First come, first served.

    When the pages run out, the youngest sequence gives up its own and waits at the head of the queue, to be fed again
    from its start. The oldest therefore always advances.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self.preemptions = limits, 0
        self.waiting: collections.deque[S] = collections.deque()
        self.running: list[S] = []
        self.free_slots, self.free_pages = list(range(limits.slots)), list(range(limits.pages))

    def remove(self, sequence: S) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        self.free_pages += sequence.pages
        sequence.slot, sequence.pages, sequence.fed = None, [], 0

    def plan(self) -> list[list[ScheduledRow[S]]]:
        """The next steps: pieces of prompts, up to a chunk in all, and then a token of each other sequence."""
        self._admit()
        steps, left = [], self.limits.chunk
        for sequence in self.running:
            if sequence.ready > 1:
                size = min(sequence.ready, self.limits.chunk)
                if (left := left - size) < 0:
                    break
                steps.append([self._row(sequence, size)])
        decoding = [x for x in self.running if x.ready == 1]
        rows = [self._row(sequence, 1) for sequence in decoding if self._grow(sequence)]
        return steps + [rows] * bool(rows)

    def _admit(self) -> None:
        pages_for = self.limits.pages_for
        while self.waiting and self.free_slots and not self.waiting[0].unread:
            # A page to spare for each sequence that will need one, or a newcomer would soon be turned out again.
            spare = sum(len(x.pages) < pages_for(x.end) for x in self.running)
            needed = pages_for(self.waiting[0].ready)
            if needed + spare > len(self.free_pages):
                break
            self.running.append(sequence := self.waiting.popleft())
            sequence.slot, sequence.pages = self.free_slots.pop(), [self.free_pages.pop() for _ in range(needed)]

    def _grow(self, sequence: S) -> bool:
        """Finds room for one more token. False if the sequence has had to go itself."""
        while sequence.slot is not None and len(sequence.pages) < self.limits.pages_for(sequence.fed + 1):
            if self.free_pages:
                sequence.pages = [*sequence.pages, self.free_pages.pop()]
            else:
                self.remove(youngest := self.running[-1])
                self.waiting.appendleft(youngest)
                self.preemptions += 1
        return sequence.slot is not None

    def _row(self, sequence: S, size: int) -> ScheduledRow[S]:
        assert sequence.slot is not None
        draws = sequence.fed + size == len(sequence.tokens) + sequence.unread
        row = ScheduledRow(sequence, sequence.fed, size, sequence.slot, sequence.pages, draws)
        sequence.fed, sequence.unread = sequence.fed + size, sequence.unread + draws
        return row
