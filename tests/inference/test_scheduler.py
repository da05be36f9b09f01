"""Any arrivals and departures, against a cache that only records who wrote where."""

import dataclasses

from hypothesis import given, settings
from hypothesis import strategies as st

from mxla.inference.scheduler import Limits, Scheduler, Sequence

ARRIVALS = st.tuples(st.integers(1, 20), st.integers(0, 20), st.integers(0, 30), st.none() | st.integers(0, 25))


@settings(max_examples=300)
@given(
    st.builds(Limits, st.integers(1, 5), st.just(40), st.integers(2, 9), st.integers(0, 40), page=st.integers(1, 5)),
    st.integers(0, 10),
    st.lists(ARRIVALS, min_size=1, max_size=12),
    st.booleans(),
)
def test_every_sequence_sees_its_own_positions_and_ends(limits, spare, arrivals, ahead):
    limits = dataclasses.replace(limits, pages=limits.max_pages_per_sequence + spare)
    scheduler, cells, states, unread, over = Scheduler(limits), {}, {}, [], set()
    sequences = {Sequence([0] * size, size + more): (size, more, *times) for size, more, *times in arrivals}

    def end(sequence):
        over.add(sequence)
        scheduler.remove(sequence)

    def run(row):
        def cell(place):
            return row.pages[place // limits.page % limits.max_pages_per_sequence], place % limits.page

        assert row.start == 0 or states[row.slot] == (row.sequence, row.start)
        states[row.slot] = row.sequence, row.start + row.size
        if limits.attention_span:
            cells.update({cell(place): (row.sequence, place) for place in range(row.start, row.start + row.size)})
            for place in range(max(row.start + 1 - limits.attention_span, 0), row.start + row.size):
                assert cells[cell(place)] == (row.sequence, place)

    for now in range(1000):
        for sequence, (_, _, arrival, stay) in sequences.items():
            if now == arrival:
                scheduler.waiting.append(sequence)
            if stay is not None and now == arrival + stay and sequence not in over:
                end(sequence)
        steps = scheduler.schedule()
        assert all(len(rows) == 1 or {row.size for row in rows} == {1} for rows in steps)
        assert sum(rows[0].size for rows in steps if rows[0].size > 1) <= limits.chunk
        started = [row for rows in steps for row in rows]
        for row in started:
            run(row)
        read, unread = (unread, started) if ahead else (started, [])
        for sequence in (row.sequence for row in read if row.samples and row.sequence not in over):
            sequence.num_unread -= 1
            sequence.tokens.append(0)
            if len(sequence.tokens) > sequence.end:
                end(sequence)
        if len(over) == len(sequences):
            break
    assert all(x in over and (len(x.tokens) == x.end + 1 or y[3] is not None) for x, y in sequences.items())
    assert sorted(scheduler.free_pages) == list(range(limits.pages)) and len(set(scheduler.free_slots)) == limits.slots
