"""Speculative decoding: a cheap guess of the next tokens, which the model verifies in one pass.

The guesses (*drafts*) come from a smaller model, or from the model's own multi-token prediction (MTP) layer. At each
position the model samples its own token, with the noise that it would have had there anyway, and a draft is accepted
only if it is that token. So the text is that of plain decoding with the same seed, whatever the drafts are. The draft
model samples with the same noise, which makes the two agree far more often than independent draws would.
"""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from mxla.inference.limits import Limits
from mxla.inference.runner import Row, Runner
from mxla.inference.running import RunningRequest

_CONFIDENCE = math.log(0.4)  # After a token that the draft model finds less likely than this, it guesses no further.


def draft_shapes(limits: Limits) -> list[tuple[int, int]]:
    """Returns a draft model's batch shapes. It feeds two tokens if it has not yet seen its own last guess."""
    return limits.short_shapes(1) + limits.short_shapes(2) + limits.prefill_shapes


class _Fed(NamedTuple):
    """What a draft model's cache has of one sequence."""

    admission: int
    known: int  # The first positions, whose tokens were certain.
    guesses: tuple[int, ...]  # The drafts that were fed after those.


class DraftModel:
    """Guesses with a second model. Its cache has the same pages as the first's, and is filled only when needed."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._limits = runner.decode_step.limits
        self._fed: weakref.WeakKeyDictionary[RunningRequest, _Fed] = weakref.WeakKeyDictionary()
        self._page_keys: dict[int, bytes] = {}  # The key of what this model has last written into each page, if full.

    def propose(self, rows: Sequence[Row], counts: Sequence[int]) -> list[tuple[int, ...]]:
        """Returns up to `counts` drafts for each of these decode rows."""
        drafts: list[tuple[int, ...]] = [() for _ in rows]
        # A row that this model runs has all its tokens in `drafts`.
        active = {index: self._caught_up(row) for index, row in enumerate(rows) if counts[index]}
        while active:
            launched = self.runner.launch(list(active.values()), adjusts=False)
            sampled = launched.read().sampled
            for number, (index, row) in enumerate(list(active.items())):
                place = number * launched.places + len(row.drafts) - 1
                token = int(sampled.token_B[place])
                self._fed[row.sequence] = _Fed(row.sequence.admissions, rows[index].start + 1, drafts[index])
                drafts[index] += (token,)
                active[index] = row._replace(start=row.start + len(row.drafts), drafts=(token,))
                if len(drafts[index]) == counts[index] or not sampled.logprob_B[place] > _CONFIDENCE:
                    del active[index]
        return drafts

    def _caught_up(self, row: Row) -> Row:
        """Feeds what the cache lacks of a sequence, but for its last one or two tokens, and returns those as a row."""
        running = row.sequence
        size = self._limits.page
        first = start = self._num_fed(row)
        while row.start - start > 1:
            count = min(row.start - start, self._limits.chunk)
            self.runner.launch([row._replace(start=start, size=count)], adjusts=False)
            start += count
        for page in row.pages[first // size :]:
            self._page_keys.pop(page, None)
        if self._limits.prefix_cache:
            self._page_keys |= {row.pages[n]: running.page_key(n, size) for n in range(first // size, start // size)}
        return row._replace(start=start, size=0, drafts=tuple(running.tokens[start : row.start + 1]))

    def _num_fed(self, row: Row) -> int:
        """Counts the first positions of the row's sequence that the cache has, without the row's own."""
        running = row.sequence
        fed = self._fed.get(running)
        if fed and fed.admission == running.admissions:
            pairs = zip(fed.guesses, running.tokens[fed.known : row.start], strict=False)
            return fed.known + sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        size = self._limits.page
        index = 0
        while self._limits.prefix_cache and index < row.start // size:
            if self._page_keys.get(row.pages[index]) != running.page_key(index, size):
                break
            index += 1
        return index * size


class Budget:
    """Keeps speculation from costing more time than it saves, by the measured times of the rounds with and without it.

    Its *balance* is the seconds that speculation has saved, and it speculates while that is positive. Each plain round
    adds a little, so that a draft that has failed is tried again.
    """

    _ALLOWANCE = 0.02  # Of a plain round's time.
    _MOST = 8  # The balance's bound, in plain rounds. It also begins there.
    _REFRESH = 64  # After so many rounds of speculation, a plain one is timed again.

    def __init__(self) -> None:
        self._plain_seconds: dict[int, float] = {}  # By the batch's rows.
        self._balance = math.inf
        self._since_plain = 0

    def allows(self, rows: int) -> bool:
        return rows in self._plain_seconds and self._balance > 0 and self._since_plain < self._REFRESH

    def record_plain(self, rows: int, seconds: float) -> None:
        self._plain_seconds[rows] = plain = (self._plain_seconds.get(rows, seconds) + seconds) / 2
        self._balance = min(self._balance + self._ALLOWANCE * plain, self._MOST * plain)
        self._since_plain = 0

    def record_speculation(self, rows: int, seconds: float, tokens: int) -> None:
        plain = self._plain_seconds[rows]
        self._balance = min(self._balance + tokens / rows * plain - seconds, self._MOST * plain)
        self._since_plain += 1
