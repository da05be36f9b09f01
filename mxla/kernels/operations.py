"""The operations that have a choice of kernels, keyed by the name of their `kernels.*` setting."""

from collections.abc import Mapping
from typing import Any

from mxla.kernels.attention.choice import ATTENTION, ENCODER
from mxla.kernels.choice import Operation
from mxla.kernels.mamba.choice import MAMBA
from mxla.kernels.moe.choice import MOE
from mxla.kernels.paged.choice import PAGED
from mxla.kernels.target import Target

# In training, evaluation and any other pass over whole sequences.
OPERATIONS: dict[str, Operation[Any]] = {operation.name: operation for operation in (ATTENTION, ENCODER, MOE, MAMBA)}
# In the inference engine, where `kernels.attention` chooses the kernel that reads the paged KV cache.
DECODE_OPERATIONS: dict[str, Operation[Any]] = {operation.name: operation for operation in (PAGED, MOE)}


def expected_backends(settings: Mapping[str, str], shapes: Mapping[str, Any], target: Target) -> dict[str, str]:
    """Returns the backend that each operation will probably get, without touching a device.

    Under `auto` that is the first in the table that can run. Raises InputError if one that is named cannot run.
    """
    return {
        name: OPERATIONS[name].choose(settings[name], shape, target, trial=False).backend
        for name, shape in shapes.items()
    }
