"""The continuous-batching scheduler: decides which tokens run next, and allocates the KV cache. It touches no device.

A running sequence holds one slot and some pages. A slot is a place in the batch, with any state of a fixed size, such
as Mamba's. A page is a block of the KV cache, and a sequence's list of pages is its block table.

The engine (`engine.py`) calls `Scheduler.schedule` and runs the batches, as in vLLM. It may schedule the next ones
before it has read the sampled tokens back from the device, so a sequence can have tokens that are still *unread*. The
scheduler raises `num_unread`, and the engine lowers it as it appends each token to `tokens`.

Two things spare a prefill. The prefix cache (`pages.py`) shares whole pages. And sequences with the same prompt, such
as a request's `n` choices, *follow* the first: their *leader* computes all but the last token, and they get a copy.
"""

import collections
import dataclasses
from typing import NamedTuple

from mxla.inference.limits import Limits
from mxla.inference.pages import PagePool, page_key


@dataclasses.dataclass(eq=False)
class Sequence:
    """What the scheduler knows of a request."""

    tokens: list[int]  # The prompt, and the new tokens that the host has read back.
    end: int  # The most positions that will be fed to the model: the prompt, and all new tokens but the last.
    salt: bytes = b""  # Only sequences with the same salt share anything.
    may_skip: bool = True  # False if it needs the logits of its prompt, which it must then compute itself.
    is_held: bool = False  # While the engine sets this, it is not scheduled.
    in_lockstep: bool = False  # Whether each new token must be read before the next is scheduled.
    num_unread: int = 0  # New tokens that are sampled, or scheduled to be, but that the host has not read back.
    num_computed: int = 0  # Positions that are in the KV cache, or scheduled to be.
    num_skipped: int = 0  # Those that its first prefill did not have to compute.
    num_offered: int = 0  # Its first pages, which the prefix cache has been offered.
    admissions: int = 0  # How often it has been given a slot.
    slot: int | None = None  # None while it waits.
    pages: list[int] = dataclasses.field(default_factory=list)  # Replaced, never changed: earlier rows hold the list.
    computed_at: int = 0  # Its `length` when positions were last scheduled.
    leader: "Sequence | None" = None  # The one whose prefill it waits for.
    _keys: list[bytes] = dataclasses.field(default_factory=list)

    @property
    def length(self) -> int:
        """The number of positions whose tokens are known, on the host or on the device."""
        return min(len(self.tokens) + self.num_unread, self.end)

    @property
    def num_ready(self) -> int:
        """The number of positions that can be scheduled now: 1 during decode, and more during prefill."""
        return self.length - self.num_computed

    def page_key(self, index: int, size: int) -> bytes:
        """Returns the key of its page at this index, all of whose `size` tokens must be known."""
        for start in range(len(self._keys) * size, (index + 1) * size, size):
            self._keys.append(page_key(self._keys[-1] if self._keys else self.salt, self.tokens[start : start + size]))
        return self._keys[index]

    def skip_to(self, position: int) -> None:
        """Counts the positions before this one as computed, by another sequence."""
        if self.admissions == 1:
            self.num_skipped += position - self.num_computed
        self.num_computed = position
        self.computed_at = self.length


class ScheduledRow[S: Sequence](NamedTuple):
    """One row of a batch: `size` tokens of a sequence, from the position `start` on, and then any `drafts`.

    The row records the slot and the pages, because they may pass to another sequence in the very next batch.
    """

    sequence: S
    start: int
    size: int
    slot: int
    pages: list[int]
    samples: bool  # Whether a new token follows the row. False for all but the last chunk of a prefill.
    length: int  # Of the whole sequence, as far as it is known.
    drafts: tuple[int, ...] = ()  # Guesses of the tokens that follow, which the model verifies.


class Fork[S: Sequence](NamedTuple):
    """The copies that give a follower its leader's cache. Each pair is a source and a target."""

    leader: Sequence
    follower: S
    slots: tuple[int, int]
    pages: list[tuple[int, int]]


class Scheduler[S: Sequence]:
    """Schedules sequences first come, first served, with chunked prefill and preemption by recomputation.

    When the pages run out, the youngest sequence gives up its pages and waits at the head of the queue, to be prefilled
    again. The oldest therefore always advances. To add a sequence, append it to `waiting`.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting: collections.deque[S] = collections.deque()
        self.running: list[S] = []  # Oldest first.
        self.free_slots = list(range(limits.slots))
        self.free_pages = PagePool(range(limits.window_pages, limits.pages))
        self.free_window_pages = PagePool(range(limits.window_pages))
        self.preemptions = 0

    def remove(self, sequence: S) -> None:
        """Removes a waiting or running sequence, and frees its slot and pages."""
        if sequence.slot is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        # From the last, so that the prefix cache forgets a text's end before its beginning.
        for index, page in reversed(list(enumerate(sequence.pages))):
            self._pool(index).release(page)
        sequence.slot = sequence.leader = None
        sequence.pages = []
        sequence.num_computed = sequence.num_offered = 0
        followers = self._followers(sequence)
        for follower in followers:
            follower.leader = None if follower is followers[0] else followers[0]

    def schedule(self) -> list[list[ScheduledRow[S]] | Fork[S]]:
        """Returns the next batches and forks, which must run in order.

        Prefill comes first: a batch for each sequence, with at most `limits.chunk` tokens among them all. Any forks
        follow, and then one decode batch, with a token of every sequence that has exactly one ready.

        The call admits and preempts sequences, and counts the returned rows as computed, so the caller must run them
        all. A finished sequence keeps its slot and pages until the caller calls `remove`.
        """
        self._admit()
        self._restart_expired()
        work: list[list[ScheduledRow[S]] | Fork[S]] = [[row] for row in self._prefill()]
        for follower in self.running:
            if follower.leader and follower.leader.num_ready == 1:
                work.append(self._fork(follower.leader, follower))
        decoding = [sequence for sequence in self.running if sequence.num_ready == 1 and not self._expired(sequence)]
        decode_rows = []
        for sequence in decoding:
            waits = sequence.is_held or (sequence.in_lockstep and sequence.num_unread)
            if not waits and self._reserve_next_position(sequence):
                decode_rows.append(self._schedule_row(sequence, 1))
        if decode_rows:
            work.append(decode_rows)
        return work

    def room_for_drafts(self, sequence: S) -> int:
        """Gives a sequence that has just been scheduled the pages for draft tokens, and returns how many it may have.

        Nothing is preempted for them. The caller must raise `num_computed` by those that the model accepts.
        """
        count = min(self.limits.draft_tokens, sequence.end - sequence.num_computed)
        while len(sequence.pages) < self.limits.pages_for(sequence.num_computed + count):
            if not (pool := self._pool(len(sequence.pages))):
                return 0
            sequence.pages = [*sequence.pages, pool.take()]
        return count

    def offer(self, row: ScheduledRow[S], stop: int) -> None:
        """Offers the pages before the position `stop` to the prefix cache, once the row has proved to be finite."""
        sequence = row.sequence
        if not self.limits.prefix_cache:
            return
        for index in range(sequence.num_offered, min(stop, sequence.num_computed) // self.limits.page):
            if sequence.pages[index] != row.pages[index]:  # It has been preempted since.
                break
            self.free_pages.register(sequence.page_key(index, self.limits.page), row.pages[index])
            sequence.num_offered = index + 1

    def _admit(self) -> None:
        """Starts waiting sequences, in order, while there is a slot and there are pages for a whole prefill."""
        if not (self.waiting and self.free_slots):
            return
        pages_for = self.limits.pages_for
        num_in_window = self.limits.window_pages_per_sequence
        # One page is kept for each running sequence that will grow, or the newcomer would soon be preempted.
        reserved = collections.Counter(self._growing(self.running))
        while self.waiting and self.free_slots:
            sequence = self.waiting[0]
            if sequence.num_unread:  # It was preempted, and its prefill needs a token that is still on the device.
                break
            cached = list(map(self.free_pages.share, self._cached_pages(sequence)))
            needed = range(len(cached), pages_for(sequence.num_ready))
            in_window = sum(index < num_in_window for index in needed) + reserved[True]
            beyond = len(needed) + reserved.total() - in_window
            if in_window > len(self.free_window_pages) or beyond > len(self.free_pages):
                for page in reversed(cached):
                    self.free_pages.release(page)
                break
            sequence.admissions += 1
            sequence.slot = self.free_slots.pop()
            sequence.pages = cached + [self._pool(index).take() for index in needed]
            sequence.skip_to(len(cached) * self.limits.page)
            sequence.leader = self._leader_for(sequence)
            self.running.append(self.waiting.popleft())
            reserved.update(self._growing([sequence]))

    def _growing(self, sequences: list[S]) -> list[bool]:
        """Returns, for each of these that will need another page, whether that is one of the window's."""
        return [
            len(sequence.pages) < self.limits.window_pages_per_sequence
            for sequence in sequences
            if len(sequence.pages) < self.limits.pages_for(sequence.end)
        ]

    def _cached_pages(self, sequence: S) -> list[int]:
        """Returns the cached pages that go on from its whole computed ones. They leave its last token to compute."""
        size = self.limits.page
        pages = []
        if self.limits.prefix_cache and sequence.may_skip:
            for index in range(sequence.num_computed // size, (sequence.length - 1) // size):
                if (page := self.free_pages.find(sequence.page_key(index, size))) is None:
                    break
                pages.append(page)
        return pages

    def _leader_for(self, sequence: S) -> S | None:
        """Returns a running sequence that is still prefilling the same tokens, if this one could use its result."""
        if not sequence.may_skip or sequence.num_ready == 1:
            return None
        for other in self.running:
            is_prefilling = not other.leader and other.num_ready > 1
            if is_prefilling and (other.salt, other.tokens) == (sequence.salt, sequence.tokens):
                return other
        return None

    def _followers(self, leader: S) -> list[S]:
        return [sequence for sequence in self.running if sequence.leader is leader]

    def _prefill(self) -> list[ScheduledRow[S]]:
        """Schedules this round's chunks of prompts, after taking from the prefix cache what it has by now."""
        rows = []
        token_budget = self.limits.chunk
        for sequence in self.running:
            if sequence.num_ready <= 1 or sequence.leader or sequence.is_held:
                continue
            self._adopt(sequence, self._cached_pages(sequence))
            if sequence.num_ready == 1 or self._awaits_a_page(sequence):
                continue
            size = min(sequence.num_ready - bool(self._followers(sequence)), self.limits.chunk)
            if size > token_budget:
                break
            token_budget -= size
            rows.append(self._schedule_row(sequence, size))
        return rows

    def _adopt(self, sequence: S, pages: list[int]) -> None:
        """Gives a sequence these full pages of another, in place of its own next ones."""
        if not pages:
            return
        first = sequence.num_computed // self.limits.page
        stop = first + len(pages)
        for own, shared in zip(sequence.pages[first:stop], pages, strict=True):
            self.free_pages.share(shared)
            self.free_pages.release(own)
        sequence.pages = [*sequence.pages[:first], *pages, *sequence.pages[stop:]]
        sequence.skip_to(stop * self.limits.page)

    def _awaits_a_page(self, sequence: S) -> bool:
        """Whether the page that it would compute next is on its way to the prefix cache, in a row that is unread."""
        size = self.limits.page
        index = sequence.num_computed // size
        stop = (index + 1) * size
        if not (self.limits.prefix_cache and sequence.may_skip and stop < sequence.length):
            return False
        return any(
            other.num_offered <= index
            and stop <= min(other.num_computed, len(other.tokens))
            and other.page_key(index, size) == sequence.page_key(index, size)
            for other in self.running
        )

    def _fork(self, leader: Sequence, follower: S) -> Fork[S]:
        """Brings a follower to where its leader stands, before the last token of their prompt."""
        assert leader.slot is not None and follower.slot is not None
        shared = leader.num_computed // self.limits.page if self.limits.prefix_cache else 0
        if shared:
            self._adopt(follower, leader.pages[follower.num_computed // self.limits.page : shared])
        copied = slice(shared, self.limits.pages_for(leader.num_computed))
        follower.skip_to(leader.num_computed)
        follower.leader = None
        pages = list(zip(leader.pages[copied], follower.pages[copied], strict=True))
        return Fork(leader, follower, (leader.slot, follower.slot), pages)

    def _pool(self, index: int) -> PagePool:
        """Returns the free pages from which a sequence takes the page at this index of its block table."""
        return self.free_window_pages if index < self.limits.window_pages_per_sequence else self.free_pages

    def _expired(self, sequence: S) -> bool:
        """Whether the sequence has outgrown its cache's contents, as when LongRoPE changes its frequencies."""
        if not self.limits.expiries:
            return False
        crossed = any(sequence.computed_at <= expiry < sequence.length for expiry in self.limits.expiries)
        return crossed and sequence.num_computed > 0

    def _restart_expired(self) -> None:
        """Has each expired sequence prefilled again in place, once the host has read all its tokens."""
        for sequence in list(self.running):
            if self._expired(sequence) and not sequence.num_unread and self._reserve_next_position(sequence):
                sequence.num_computed = 0

    def _reserve_next_position(self, sequence: S) -> bool:
        """Makes room in the cache for one more token, by preemption if need be. False if `sequence` was preempted."""
        while sequence.slot is not None and len(sequence.pages) < self.limits.pages_for(sequence.num_computed + 1):
            if pool := self._pool(len(sequence.pages)):
                sequence.pages = [*sequence.pages, pool.take()]
            else:
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
        return sequence.slot is not None

    def _schedule_row(self, sequence: S, size: int) -> ScheduledRow[S]:
        """Returns a row with the sequence's next `size` tokens, and counts them as computed."""
        assert sequence.slot is not None
        samples = sequence.num_computed + size == len(sequence.tokens) + sequence.num_unread
        row = ScheduledRow(
            sequence, sequence.num_computed, size, sequence.slot, sequence.pages, samples, sequence.length
        )
        sequence.computed_at = sequence.length
        sequence.num_computed += size
        if samples:
            sequence.num_unread += 1
        return row
