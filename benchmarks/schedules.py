"""Our pipeline schedules beside Megatron Core's recorded ones, in a model of time: `python -m benchmarks.schedules`.

A job is written as in `F3.1`, which is the forward pass of microbatch 3 through a rank's virtual stage (chunk) 1.
"""

import collections
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from mxla.runtime.pipeline.schedule import Schedule, schedule

_RECORDED = Path(__file__).parents[1] / "tests/reference/data/pipeline/order.json"
_DURATION = {"F": 1, "B": 2}  # A backward pass takes twice a forward one's time.


def _finish_time(orders: Sequence[Sequence[str]], chunks: int) -> int:
    """Simulates each rank's jobs in its order, each started as early as it can be, and returns when the last ends."""
    ranks = len(orders)
    ends: dict[tuple[str, int, int], int] = {}  # By a job's direction, microbatch and stage.
    clocks = [0] * ranks
    queues = [collections.deque(order) for order in orders]
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                direction = queue[0][0]
                microbatch, chunk = map(int, queue[0][1:].split("."))
                stage = chunk * ranks + rank
                sender = stage - 1 if direction == "F" else stage + 1
                awaited = (direction, microbatch, sender)
                if 0 <= sender < ranks * chunks and awaited not in ends:
                    break
                queue.popleft()
                clocks[rank] = max(clocks[rank], ends.get(awaited, 0)) + _DURATION[direction]
                ends[direction, microbatch, stage] = clocks[rank]
    return max(clocks)


def bubble_and_held(orders: Sequence[Sequence[str]], chunks: int) -> tuple[float, int]:
    """Returns the fraction of time that a rank is idle, and the most forward passes whose activations a rank holds."""
    busy = sum(_DURATION[job[0]] for job in orders[0])
    held = max(max(itertools.accumulate(1 if job[0] == "F" else -1 for job in order)) for order in orders)
    return 1 - busy / _finish_time(orders, chunks), held


def orders_of(table: Schedule) -> list[list[str]]:
    """Returns each rank's jobs in the order in which one of our schedules runs them."""
    ticks, ranks = table.forward.shape[:2]
    orders: list[list[str]] = [[] for _ in range(ranks)]
    for tick, rank in itertools.product(range(ticks), range(ranks)):
        for direction, jobs in (("F", table.forward), ("B", table.backward)):
            microbatch, stage = jobs[tick, rank, 0]
            if microbatch >= 0:  # A negative one marks an idle tick.
                orders[rank].append(f"{direction}{microbatch}.{stage // ranks}")
    return orders


def main() -> None:
    """Prints the rows of the table in `docs/pipelines.md`."""
    for case in json.loads(_RECORDED.read_text()):
        ranks = case["stages"]
        chunks = case["chunks"]
        microbatches = case["num_microbatches"]
        their_bubble, their_held = bubble_and_held(case["ranks"], chunks)
        ours = schedule(ranks, chunks, microbatches)
        zero_bubble = schedule(ranks, chunks, microbatches, "zero_bubble")
        _, our_held = bubble_and_held(orders_of(ours), chunks)
        bubbles = [f"{bubble:.0%}" for bubble in (their_bubble, ours.bubble, zero_bubble.bubble)]
        print("", ranks, chunks, microbatches, *bubbles, their_held, our_held, "", sep=" | ")


if __name__ == "__main__":
    main()
