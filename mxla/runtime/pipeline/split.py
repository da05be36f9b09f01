"""How many layers each stage gets."""

import itertools
import math
from collections.abc import Sequence

from mxla.config.machine import ParallelConfig
from mxla.errors import InputError

_NEAR = 1.02  # An even split has no padding and compiles one loop, which is worth this much imbalance.


def split_layers(parallel: ParallelConfig, costs: Sequence[float], head: float) -> list[int]:
    """`costs` are those of the layers. The first stage also has the embedding, and the last the head."""
    layers, ranks, chunks = len(costs), parallel.pipeline, parallel.pipeline_chunks
    stages, ends = ranks * chunks, [parallel.first_stage_layers, parallel.last_stage_layers]
    named = f"the {stages} stages (parallel.pipeline x parallel.pipeline_chunks)"
    if counts := list(parallel.stage_layers):
        if len(counts) != stages or sum(counts) != layers or 0 in counts[1:-1]:
            raise InputError(
                f"parallel.stage_layers={counts} must give each of {named} its layers, {layers} in all. "
                "Only the first and the last may have none."
            )
        return counts
    if any(ends):
        between, rest = ranks - sum(map(bool, ends)), layers - sum(n or 0 for n in ends)
        each = rest // max(between, 1)
        counts = [n // chunks for n in (ends[0] or each, *[each] * (ranks - 2), ends[1] or each)] * chunks
        if sum(counts) != layers or min(counts) < 1:
            raise InputError(
                f"parallel.first_stage_layers and last_stage_layers take {layers - rest} of the {layers} layers. The "
                f"other ranks must share the rest equally, and each rank needs layers for all its chunks alike. "
                "parallel.stage_layers takes any split."
            )
        return counts
    if parallel.pipeline_split != "flops":
        end = int(parallel.pipeline_split == "even_with_ends")
        each, rest = divmod(layers + 2 * end, stages)
        if rest:
            raise InputError(
                f"{layers} layers{' and 2 ends' * end} do not divide by {named}. "
                "Leave parallel.pipeline_split at flops, or give parallel.stage_layers."
            )
        return [each - end, *[each] * (stages - 2), each - end]
    if stages > layers + 1:
        raise InputError(f"{layers} layers and the head are too few for {named}: use at most {layers + 1}.")
    return _balanced([*(cost or max(costs) or head for cost in costs), head], stages)  # A user's block has no count.


def _balanced(costs: Sequence[float], stages: int) -> list[int]:
    """The slowest stage sets the pace, so it is as fast as can be. The others are then as equal as can be."""
    before, count = [0, *itertools.accumulate(costs)], len(costs)

    def slowest(edges: Sequence[int]) -> float:
        return max(before[stop] - before[start] for start, stop in itertools.pairwise(edges))

    def best(limit: float | None) -> tuple[int, ...]:
        found: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, (0,))}  # By the layers that are placed.
        for stage in range(stages):
            options: dict[int, list[tuple[float, tuple[int, ...]]]] = {}
            for start, (score, edges) in found.items():
                for stop in range(start + 1, count - (stages - stage) + 2):
                    cost = before[stop] - before[start]
                    new = max(score, cost) if limit is None else score + cost**2 if cost <= limit else math.inf
                    options.setdefault(stop, []).append((new, (*edges, stop)))
            found = {stop: min(scored) for stop, scored in options.items()}
        return found[count][1]

    edges: Sequence[int] = best(slowest(best(None)))
    if (count - 1) % stages == 0:
        even = [*range(0, count - 1, (count - 1) // stages), count]
        edges = even if slowest(even) <= _NEAR * slowest(edges) else edges
    return [stop - start for start, stop in itertools.pairwise([*edges[:-1], count - 1])]
