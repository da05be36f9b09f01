"""Decides how many layers each pipeline stage gets.

It is the counterpart of Megatron's `get_num_layers_to_build`, but by default it balances the stages' FLOPs. A *rank* is
a position in the pipeline, and has `parallel.pipeline_chunks` *chunks* (virtual stages). Stages are listed in the order
of their layers, and stage s runs on rank `s % parallel.pipeline`.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from mxla.config.machine import ParallelConfig
from mxla.errors import InputError

# An even split has no padding and compiles one loop, so it is preferred if its slowest stage is at most 2% slower.
_EVEN_SPLIT_TOLERANCE = 1.02


def split_layers(parallel: ParallelConfig, costs: Sequence[float], head: float) -> list[int]:
    """Returns the number of layers of each stage. The first stage also has the embedding, and the last the head.

    `costs` has the FLOPs of each layer, and `head` those of the output head. They are balanced, unless
    `stage_layers`, `first_stage_layers`, `last_stage_layers` or an even `pipeline_split` gives the split. Raises
    InputError if the layers cannot be split in that way.
    """
    layers = len(costs)
    stages = parallel.pipeline * parallel.pipeline_chunks
    if parallel.stage_layers:
        return _checked_split(list(parallel.stage_layers), layers, stages)
    if parallel.first_stage_layers or parallel.last_stage_layers:
        return _split_between_ends(parallel, layers)
    if parallel.pipeline_split != "flops":
        return _even_split(layers, stages, count_ends=parallel.pipeline_split == "even_with_ends")
    if stages > layers + 1:
        raise InputError(
            f"{layers} layers and the head are too few for {_describe_stages(stages)}: use at most {layers + 1}."
        )
    # A layer from `mxla.register_block` has a cost of 0, since its FLOPs are not known. It is taken to cost as much as
    # the most expensive layer, or else as the head.
    known_costs = [cost or max(costs) or head for cost in costs]
    return _balanced_split([*known_costs, head], stages)


def _describe_stages(stages: int) -> str:
    return f"the {stages} stages (parallel.pipeline x parallel.pipeline_chunks)"


def _checked_split(counts: list[int], layers: int, stages: int) -> list[int]:
    """Returns the split of `parallel.stage_layers`, if it is valid."""
    if len(counts) != stages or sum(counts) != layers or 0 in counts[1:-1]:
        raise InputError(
            f"parallel.stage_layers={counts} must give each of {_describe_stages(stages)} its layers, {layers} in all. "
            "Only the first and the last may have none."
        )
    return counts


def _split_between_ends(parallel: ParallelConfig, layers: int) -> list[int]:
    """Gives the first and the last rank the layers that the settings name, and the other ranks equal shares.

    As in Megatron, each rank's layers are then divided equally among its chunks.
    """
    ranks = parallel.pipeline
    chunks = parallel.pipeline_chunks
    first = parallel.first_stage_layers
    last = parallel.last_stage_layers
    given_counts = [count for count in (first, last) if count]
    share = (layers - sum(given_counts)) // max(ranks - len(given_counts), 1)
    by_rank = [first or share] + [share] * (ranks - 2) + [last or share]
    counts = [count // chunks for count in by_rank] * chunks
    if sum(counts) != layers or min(counts) < 1:
        raise InputError(
            f"parallel.first_stage_layers and last_stage_layers take {sum(given_counts)} of the {layers} layers. The "
            "other ranks must share the rest equally, and each rank needs layers for all its chunks alike. "
            "parallel.stage_layers takes any split."
        )
    return counts


def _even_split(layers: int, stages: int, *, count_ends: bool) -> list[int]:
    """Gives all stages equally many layers. With `count_ends`, the embedding and the head count as a layer each."""
    share, remainder = divmod(layers + 2 if count_ends else layers, stages)
    if remainder:
        what = f"{layers} layers and 2 ends" if count_ends else f"{layers} layers"
        raise InputError(
            f"{what} do not divide by {_describe_stages(stages)}. "
            "Leave parallel.pipeline_split at flops, or give parallel.stage_layers."
        )
    end_share = share - 1 if count_ends else share
    return [end_share] + [share] * (stages - 2) + [end_share]


def _balanced_split(costs: Sequence[float], stages: int) -> list[int]:
    """Returns the split whose slowest stage is fastest, with the other stages as equal as they can then be.

    The last of `costs` is the head's, which is not counted in the result. A split is held as its *edges*: stage s has
    the items from `edges[s]` up to `edges[s + 1]`.
    """
    items = len(costs)
    layers = items - 1
    cost_before = [0, *itertools.accumulate(costs)]

    def slowest(edges: Sequence[int]) -> float:
        return max(cost_before[stop] - cost_before[start] for start, stop in itertools.pairwise(edges))

    def best_edges(add_stage: Callable[[float, float], float]) -> Sequence[int]:
        """Finds the split with the lowest score, where `add_stage(score, cost)` is the score with one more stage."""
        # By the number of items in the stages so far: the lowest score, and its edges.
        best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, (0,))}
        for stage in range(stages):
            last_stop = items - (stages - stage - 1)  # Each later stage needs an item.
            candidates: dict[int, list[tuple[float, tuple[int, ...]]]] = {}
            for start, (score, edges) in best.items():
                for stop in range(start + 1, last_stop + 1):
                    new_score = add_stage(score, cost_before[stop] - cost_before[start])
                    candidates.setdefault(stop, []).append((new_score, (*edges, stop)))
            best = {stop: min(scored) for stop, scored in candidates.items()}
        _, edges = best[items]
        return edges

    # The slowest stage sets the pace. Among the splits that keep that pace, the sum of squares finds the most equal.
    pace = slowest(best_edges(max))
    edges = best_edges(lambda score, cost: score + cost**2 if cost <= pace else math.inf)
    if layers % stages == 0:
        even_edges = [*range(0, layers, layers // stages), items]
        if slowest(even_edges) <= _EVEN_SPLIT_TOLERANCE * slowest(edges):
            edges = even_edges
    return [stop - start for start, stop in itertools.pairwise([*edges[:-1], layers])]
