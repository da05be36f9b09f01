"""Our pipeline schedules beside Megatron Core's recorded ones, in a model of time: `python -m benchmarks.schedules`."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from mxla.runtime.pipeline.schedule import Schedule, schedule


def bubble_and_held(orders: Sequence[Sequence[str]], chunks: int) -> tuple[float, int]:
    """For jobs such as `F3.1`, each started as early as it can be. A backward pass takes twice a forward one's time."""
    ranks, ends = len(orders), dict[tuple[str, int, int], int]()
    clocks, queues = [0] * ranks, [list(order) for order in orders]
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                kind, (microbatch, chunk) = queue[0][0], map(int, queue[0][1:].split("."))
                stage = chunk * ranks + rank
                before = stage + (-1 if kind == "F" else 1)
                if 0 <= before < ranks * chunks and (kind, microbatch, before) not in ends:
                    break
                start = max(clocks[rank], ends.get((kind, microbatch, before), 0))
                clocks[rank] = ends[kind, microbatch, stage] = start + (1 if queue.pop(0)[0] == "F" else 2)
    held = max(max(itertools.accumulate(1 if job[0] == "F" else -1 for job in order)) for order in orders)
    return 1 - 1.5 * len(orders[0]) / max(clocks), held


def orders_of(plan: Schedule) -> list[list[str]]:
    ranks = plan.forward.shape[1]
    return [
        [
            f"{kind}{microbatch}.{stage // ranks}"
            for jobs in zip(plan.forward[:, rank, 0], plan.backward[:, rank, 0], strict=True)
            for kind, (microbatch, stage) in zip("FB", jobs, strict=True)
            if microbatch >= 0
        ]
        for rank in range(ranks)
    ]


if __name__ == "__main__":
    for case in json.loads((Path(__file__).parents[1] / "tests/reference/data/pipeline/order.json").read_text()):
        sizes = case["stages"], case["chunks"], case["num_microbatches"]
        (theirs, their_held), ours = bubble_and_held(case["ranks"], sizes[1]), schedule(*sizes)
        bubbles = (f"{x:.0%}" for x in (theirs, ours.bubble, schedule(*sizes, "zero_bubble").bubble))
        print("", *sizes, *bubbles, their_held, bubble_and_held(orders_of(ours), sizes[1])[1], "", sep=" | ")
