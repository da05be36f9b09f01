"""Combines the blocks' statistics over microbatches and devices. All are summed, but for `MAX_LOGIT`.

A sum becomes a mean over the global batch's live tokens if each token's value has its weight in `LIVE_WEIGHTS`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mxla.runtime.blocks import Arrays, Statistics
from mxla.sharding.layout import AXES, BATCH, Layout

MAX_LOGIT = "max_attention_logit"  # Each head's largest logit, or 0 if that is negative or the head is another rank's.
LIVE_WEIGHTS = "live_weights"  # The input that `live_weights` makes.


def live_weights(loss_mask_MBS: Array, layout: Layout, loss_scale: Array | None) -> Arrays:
    """Returns, as a further input, each token's share of the global batch's loss mask, times float16's loss scale.

    The mask has this data-parallel rank's rows of all microbatches. Unlike `loss_weights`, the result depends neither
    on the objective nor on `train.loss_average`.
    """
    total = layout.all_reduce(loss_mask_MBS.sum(), BATCH)
    scale = 1 if loss_scale is None else loss_scale
    return {LIVE_WEIGHTS: scale * loss_mask_MBS / jnp.where(total == 0, 1, total)}


def mean_name(block: str, value: str) -> str:
    """Names the mean, under `LIVE_WEIGHTS`, of a value that a user's block returns. No other statistic has a slash."""
    return f"{block}/{value}"


def has_loss_scale(name: str) -> bool:
    """Whether the statistic of this name is computed with weights that hold float16's loss scale."""
    return name.endswith("_loss") or "/" in name


def combiner(name: str) -> Callable[[Array, Array], Array]:
    """Returns the function that combines two values of the statistic of this name."""
    return jnp.maximum if name == MAX_LOGIT else jnp.add


def combined(first: Statistics, second: Statistics) -> Statistics:
    return {
        label: {name: combiner(name)(first[label][name], second[label][name]) for name in sorted(first[label])}
        for label in sorted(first)
    }


def over_devices(statistics: Statistics, layout: Layout) -> Statistics:
    """Combines the statistics of all devices."""
    reduced = layout.all_reduce(statistics, AXES)
    for label, of_block in statistics.items():
        if MAX_LOGIT in of_block:
            reduced[label] = {**reduced[label], MAX_LOGIT: lax.pmax(of_block[MAX_LOGIT], layout.active_axes(AXES))}
    return reduced
