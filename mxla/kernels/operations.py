"""The operations that have a choice of kernels, by the name of their setting."""

from collections.abc import Mapping
from typing import Any

from mxla.kernels.attention.choice import ATTENTION, ENCODER
from mxla.kernels.choice import Operation
from mxla.kernels.mamba.choice import MAMBA
from mxla.kernels.moe.choice import MOE
from mxla.kernels.target import Target

OPERATIONS: dict[str, Operation[Any]] = {x.name: x for x in (ATTENTION, ENCODER, MOE, MAMBA)}


def expected_backends(asked: Mapping[str, str], problems: Mapping[str, Any], target: Target) -> dict[str, str]:
    """For each problem the first backend that can run. It refuses one that was asked for and cannot."""
    return {name: OPERATIONS[name].choose(asked[name], x, target, trial=False).backend for name, x in problems.items()}
