"""Any arrivals and departures, against a cache that only records who wrote where."""

import dataclasses

from hypothesis import given, settings
from hypothesis import strategies as st

from mxla.inference.building import _shrunk
from mxla.inference.limits import Limits
from mxla.inference.scheduler import Fork, Scheduler, Sequence

# A prompt's text and length, its new tokens, when it comes, and how long until it is cancelled.
ARRIVALS = st.tuples(
    st.integers(0, 2),
    st.sampled_from([1, 2, 7, 12, 20]),
    st.integers(0, 20),
    st.integers(0, 9),
    st.none() | st.integers(0, 25),
)


class Cache:
    """Each cell holds the tokens that it was computed from, so a sequence may read any other's with the same."""

    def __init__(self, limits):
        self.limits, self.cells, self.states = limits, {}, {}

    def run(self, row):
        limits, ring = self.limits, self.limits.window_pages_per_sequence
        tokens = [*row.sequence.tokens, 9, 9]  # Every new token is a 9.
        is_long = any(row.length > x for x in limits.expiries)  # Nothing from before the expiry may be read after it.
        assert row.start == 0 or limits.prefix_cache or self.states[row.slot] == (tokens[: row.start], is_long)
        self.states[row.slot] = tokens[: row.start + row.size], is_long
        assert all(page < limits.window_pages for page in row.pages[:ring])
        layers = ("full", limits.attention_span, limits.max_pages_per_sequence), ("windowed", limits.window, ring)
        for layer, span, width in layers:
            places = range(max(row.start + 1 - span, 0), row.start + row.size) if span else ()
            where = {place: (layer, row.pages[place // limits.page % width], place % limits.page) for place in places}
            self.cells.update({cell: tokens[: place + 1] for place, cell in where.items() if place >= row.start})
            assert all(self.cells[cell] == tokens[: place + 1] for place, cell in where.items())

    def copy(self, fork):
        self.states[fork.slots[1]] = self.states.get(fork.slots[0])
        for source, target in fork.pages:
            self.cells |= {(x, target, y): value for (x, page, y), value in self.cells.items() if page == source}


@settings(max_examples=400)
@given(
    st.builds(Limits, st.integers(1, 5), st.just(40), st.integers(2, 9), st.integers(0, 40), page=st.integers(1, 5)),
    st.integers(0, 20),
    st.lists(ARRIVALS, min_size=1, max_size=12),
    st.booleans(),
    st.none() | st.tuples(st.integers(0, 12), st.integers(0, 4), st.integers(1, 50)),
)
def test_every_sequence_sees_its_own_tokens_and_ends(limits, spare, arrivals, ahead, by_layer):
    window, spare_in_window, expiry = by_layer or (0, 0, 0)
    if by_layer:
        limits = dataclasses.replace(limits, window=window * (limits.attention_span > window), expiries=(expiry,))
    else:
        limits = dataclasses.replace(limits, attention_span=40, prefix_cache=True)
    ring, spare_in_window = limits.window_pages_per_sequence, spare_in_window * bool(limits.window)
    pages = limits.max_pages_per_sequence + spare + spare_in_window
    limits = dataclasses.replace(limits, pages=pages, window_pages=ring + spare_in_window)
    scheduler, cache, unread, over = Scheduler(limits), Cache(limits), [], set()
    sequences = {Sequence(([0] * 6 + [text] * 14)[:size], size + more): times for text, size, more, *times in arrivals}

    def end(sequence):
        over.add(sequence)
        scheduler.remove(sequence)

    for now in range(1000):
        for sequence, (arrival, stay) in sequences.items():
            if now == arrival:
                scheduler.waiting.append(sequence)
            if stay is not None and now == arrival + stay and sequence not in over:
                end(sequence)
        started = []
        for work in scheduler.schedule():
            if isinstance(work, Fork):
                cache.copy(work)
                continue
            assert len(work) == 1 or {row.size for row in work} == {1}
            started += work
            for row in work:
                cache.run(row)
        assert sum(row.size for row in started if row.size > 1) <= limits.chunk
        read, unread = (unread, started) if ahead else (started, [])
        for row in (row for row in read if row.sequence not in over):
            sequence = row.sequence
            if row.samples:
                sequence.num_unread -= 1
                sequence.tokens.append(9)
            scheduler.offer(row, row.start + row.size)
            if len(sequence.tokens) > sequence.end:
                end(sequence)
        if len(over) == len(sequences):
            break
    assert all(x in over and (len(x.tokens) == x.end + 1 or stay is not None) for x, (_, stay) in sequences.items())
    assert len(scheduler.free_window_pages) + len(scheduler.free_pages) == limits.pages
    assert len(set(scheduler.free_slots)) == limits.slots


@given(st.integers(1, 400), st.integers(0, 30), st.integers(1, 6))
def test_a_smaller_cache_stays_within_its_budget_and_holds_one_longest_sequence(budget, window, window_page_cost):
    limits = Limits(slots=4, length=100, chunk=8, attention_span=100, page=4, window=window)
    limits = dataclasses.replace(limits, pages=100, window_pages=4 * limits.window_pages_per_sequence)
    shrunk = _shrunk(limits, budget, page_cost=1, window_page_cost=window_page_cost)
    others = shrunk.pages - shrunk.window_pages
    assert others + window_page_cost * shrunk.window_pages <= budget
    assert shrunk.window_pages >= shrunk.window_pages_per_sequence
    assert others >= shrunk.max_pages_per_sequence - shrunk.window_pages_per_sequence
