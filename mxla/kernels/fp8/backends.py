"""The table of backends for FP8 matmuls.

A backend is one implementation: `pallas` is mxla's kernel for Hopper GPUs, and `xla` is plain JAX. No setting chooses
between them. MoE experts use the entry that is named like their `kernels.moe` backend, and dense matmuls the one that
their scaling recipe (current, delayed or blockwise, as in Transformer Engine) needs. A `Target` is the device.

A `Scaled` operand is FP8 values with their scales. In the grouped matmuls, R counts rows (tokens sorted by expert), E
experts, and `edges` holds the boundaries between the experts, counted in tiles of rows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from mxla.kernels.fp8 import hopper, xla
from mxla.kernels.fp8.recipe import Recipe
from mxla.kernels.fp8.scaling import BLOCK
from mxla.kernels.hopper import Chip, chip_of, needs_hopper
from mxla.kernels.table import Backend, find_backend
from mxla.kernels.target import Target


class Matmuls(NamedTuple):
    """One backend's FP8 matmuls, bound to a device. Each contracts the last dimension of two `Scaled` operands."""

    dense: Callable[..., Array]  # (a [M, K], b [N, K], dtype) gives [M, N].
    by_rows: Callable[..., Array]  # (a [R, K], b [E, N, K], edges, dtype) gives [R, N]: each row with its expert.
    by_experts: Callable[..., Array]  # (a [M, R], b [N, R], edges, dtype) gives [E, M, N]: sums over an expert's rows.


def hopper_matmuls(chip: Chip) -> Matmuls:
    """Returns the Hopper kernel's matmuls for `chip`, which is a GPU or Pallas's interpreter on a CPU."""
    return Matmuls(
        dense=functools.partial(hopper.product, chip=chip),
        by_rows=functools.partial(hopper.by_rows, chip=chip),
        by_experts=functools.partial(hopper.by_experts, chip=chip),
    )


def _bind_hopper(target: Target, tile: int, fast: bool) -> Matmuls:
    return hopper_matmuls(chip_of(target))


def _bind_xla(target: Target, tile: int, fast: bool) -> Matmuls:
    return Matmuls(
        dense=functools.partial(xla.product, fast=fast),
        by_rows=functools.partial(xla.by_rows, tile=tile),
        by_experts=functools.partial(xla.by_experts, tile=tile),
    )


def _xla_suffices(recipe: Recipe) -> str | None:
    """Returns why dense matmuls do not need the Hopper kernel under this recipe, or None if they do.

    They need it for blockwise scales on a GPU, where XLA would upcast the operands and lose the FP8 tensor cores.
    """
    if recipe.name == "blockwise" and recipe.target.gpu:
        return None
    return "a dense matmul needs it only for the blockwise recipe on a GPU"


# An entry's call takes the `target`, `tile` and `fast` of `matmuls_of`, and returns the matmuls bound to them.
BACKENDS: tuple[Backend[Recipe, Callable[[Target, int, bool], Matmuls]], ...] = (
    Backend("pallas", _bind_hopper, needs_hopper, redundant_reason=_xla_suffices),
    Backend("xla", _bind_xla),
)


def dense_backend(recipe: Recipe) -> str:
    """Returns the name of the backend for dense matmuls: the table's first that is not redundant under this recipe."""
    return next(backend.name for backend in BACKENDS if backend.redundant_reason(recipe) is None)


def matmuls_of(name: str, target: Target, *, tile: int = BLOCK, fast: bool = False) -> Matmuls:
    """Returns the matmuls of the named backend.

    Each expert's rows begin at a multiple of `tile`. `fast` allows a dense matmul to use cuBLAS's fast accumulation.
    Only `xla` reads those two. The `pallas` kernel always has tiles of 128 rows, as the `pallas` MoE backend does.
    """
    return find_backend(BACKENDS, name, target).call(target, tile, fast)
