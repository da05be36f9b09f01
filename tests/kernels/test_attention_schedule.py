"""The attention kernels' scheduler deals every tile once, and evenly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.roofline import attention_balance
from mxla.kernels.attention import hopper
from mxla.kernels.attention.hopper_schedule import TileSchedule
from mxla.kernels.hopper import Chip
from tests.kernels.oracle import Case, assert_matches, with_kernels

IN_PAIRS, LONGEST_FIRST = 1e9, 0.0


@pytest.mark.parametrize("sort_gain", [IN_PAIRS, LONGEST_FIRST])
@pytest.mark.parametrize(("heads", "tiles", "multiprocessors"), [(1, 2, 132), (3, 6, 2), (7, 10, 4), (8, 64, 132)])
def test_each_tile_of_each_head_is_dealt_once(heads, tiles, multiprocessors, sort_gain):
    steps = np.random.default_rng(0).integers(1, 9, tiles)
    deal = jax.jit(TileSchedule(heads, tiles, Chip(multiprocessors)).deal)
    head, tile, is_item = jax.device_get(deal(steps, sort_gain))
    assert sorted(zip(head[is_item], tile[is_item], strict=True)) == list(np.ndindex(heads, tiles))
    assert (np.diff(is_item.astype(int)) <= 0).all(), "a block stops at its first padding"


@pytest.mark.parametrize("shape", [(4, 4096, 64), (1, 8192, 128)], ids=["llama3.2-1b", "llama3-8b"])
def test_documents_leave_the_busiest_multiprocessor_near_the_mean(shape):
    assert 1 <= attention_balance(*shape) <= 1.12


@pytest.mark.parametrize(("heads", "rows", "tiles_per_row"), [(12, 32, 8), (32, 4, 32), (8, 1, 64)])
def test_whole_rows_keep_neighbouring_tiles_together(heads, rows, tiles_per_row):
    steps = np.tile(np.arange(1, tiles_per_row + 1), rows)
    deal = jax.jit(TileSchedule(heads, len(steps), Chip()).deal)
    np.testing.assert_array_equal(deal(steps, hopper.TUNINGS[64, 64].forward.sort_gain), deal(steps, IN_PAIRS))


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_kernels_are_right_with_the_longest_tiles_first(deterministic):
    kernels = ("forward", "query_gradients", "key_gradients", "fused_gradients")
    chip = Chip(multiprocessors=3, interpreted=True, detect_races=True)
    chip = chip.with_tuning({f"attention_{name}/64x64": {"sort_gain": LONGEST_FIRST} for name in kernels})
    attend = with_kernels(hopper, chip, deterministic=deterministic)
    assert_matches(attend, Case(1, 500, heads=2, groups=2, boundaries=(100, 390)), jnp.float32, 5e-6)
