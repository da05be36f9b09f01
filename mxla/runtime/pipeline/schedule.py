"""What each rank does in each tick: a stage's forward pass, a stage's backward pass, and any weight gradients put off.

What a rank sends in one tick is used in the next, so no queue is needed.
"""

import collections
import heapq
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

IDLE = (-1, 0)


class Schedule(NamedTuple):
    """Tables [tick, rank, n, (microbatch, stage)]. Only `weights` has more or fewer than one job a tick."""

    forward: np.ndarray
    backward: np.ndarray
    weights: np.ndarray

    @property
    def bubble(self) -> float:
        """The share of the time that ranks idle, if a forward pass and each half of a backward take as long."""
        forward, backward, weights = ((table[..., 0] >= 0).sum(axis=2) for table in self)
        load = forward + backward + (weights if self.weights.size else backward)
        return 1 - load.mean() / load.max(axis=1).mean()


def schedule(ranks: int, chunks: int, microbatches: int, name: str = "1f1b") -> Schedule:
    """1F1B, interleaved as in Narayanan et al., 2021: microbatches pass through the chunks in groups of `ranks`."""
    stages = ranks * chunks
    forward, backward = np.full((2, (microbatches + ranks) * chunks + stages + ranks, ranks, 1, 2), IDLE, np.int32)
    for microbatch, stage in itertools.product(range(microbatches), range(stages)):
        start = microbatch // ranks * stages + microbatch % ranks
        forward[start + stage, stage % ranks] = microbatch, stage
        backward[start + 2 * (stages - 1) - stage, stage % ranks] = microbatch, stage
    ticks = last_tick(backward, microbatches)
    forward, backward = forward[:ticks], backward[:ticks]
    return Schedule(forward, backward, _put_off(forward, backward) if name == "zero_bubble" else backward[:, :, :0])


def last_tick(table: np.ndarray, microbatches: int) -> int:
    """How many ticks it takes for this table's jobs on so many microbatches."""
    return int(np.nonzero((table[..., 0] >= 0) & (table[..., 0] < microbatches))[0].max(initial=-1)) + 1


def _put_off(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
    """After ZB-H1 (Qi et al., 2024): weight gradients run while a rank would idle, or when its memory is full.

    No rank holds more microbatches than the first one does anyway.
    """
    starts, returns = (table[:, :, 0, 0] >= 0 for table in (forward, backward))
    limit = (starts.cumsum(axis=0) - returns.cumsum(axis=0) + returns).max()
    waiting: list[collections.deque[np.ndarray]] = [collections.deque() for _ in starts[0]]
    held, jobs = np.zeros(len(waiting), int), {}
    for tick, coming in enumerate([*starts[1:], limit]):
        held += starts[tick]
        for rank in np.flatnonzero(returns[tick]).tolist():
            waiting[rank].append(backward[tick, rank, 0])
        load = starts[tick].astype(int) + returns[tick]
        length = (load + np.maximum(held + coming - limit, 0)).max()
        for rank, queue in enumerate(waiting):
            for n in range(min(len(queue), length - load[rank])):
                jobs[tick, rank, n] = queue.popleft()
                held[rank] -= 1
    table = np.full((*starts.shape, 1 + max(n for *_, n in jobs), 2), IDLE, np.int32)
    for place, job in jobs.items():
        table[place] = job
    return table


def lend_places(
    fills: np.ndarray, frees: np.ndarray, stages: Sequence[Sequence[int]], kinds: Sequence[Hashable]
) -> tuple[np.ndarray, dict[Hashable, int]]:
    """Where each [microbatch, layer] keeps its arrays between two tables' jobs, and the size of each kind's pool."""
    places, sizes = np.zeros((fills[..., 0].max() + 1, len(kinds)), np.int32), dict.fromkeys(kinds, 0)
    for rank in range(fills.shape[1]):
        free: dict[Hashable, list[int]] = {kind: [] for kind in sizes}
        made = dict.fromkeys(sizes, 0)
        for filled, freed in zip(fills[:, rank], frees[:, rank], strict=True):
            for microbatch, stage in filled[filled[:, 0] >= 0]:
                for layer in stages[stage]:
                    if not free[kind := kinds[layer]]:
                        free[kind].append(made[kind])
                        made[kind] += 1
                    places[microbatch, layer] = heapq.heappop(free[kind])
            for microbatch, stage in freed[freed[:, 0] >= 0]:
                for layer in stages[stage]:
                    heapq.heappush(free[kinds[layer]], places[microbatch, layer])
        sizes = {kind: max(size, made[kind]) for kind, size in sizes.items()}
    return places, sizes
