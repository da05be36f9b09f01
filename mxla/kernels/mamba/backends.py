"""The table of backends for Mamba's scan, what each of them cannot do, and the call that layers make.

A backend is one implementation, and `kernels.mamba` chooses among them: `pallas` is mxla's kernel for the GPU, and
`xla` is plain JAX for any device. They do the job of mamba_ssm's `mamba_chunk_scan_combined`. A `Target` is the device
that the program is compiled for. In shapes, H is heads, P a head's channels, G groups and N the state's size.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jax import Array

from mxla.kernels.ampere import needs_ampere
from mxla.kernels.hopper import Chip, call, chip_of, needs_bfloat16, needs_hopper
from mxla.kernels.mamba import ampere, fused, hopper_chunks, hopper_states, xla
from mxla.kernels.remat import save_mixer_output
from mxla.kernels.table import Backend, find_backend
from mxla.kernels.target import Target


@dataclasses.dataclass(frozen=True)
class MambaShape:
    """The scan that one device computes in one call. The field names are keys in kernels.json."""

    batch: int
    length: int
    heads: int
    groups: int  # The heads of a group share b and c.
    head_size: int
    state: int  # Size of the state for each channel: Mamba's d_state.
    chunk: int  # Tokens in a chunk of the `xla` backend.
    dtype: str


type Call = Callable[[Sequence[Array], int, Target], Array]  # Takes the operands, chunk and target of `scan`.


def hopper_kernels(chip: Chip) -> fused.ScanKernels:
    """Returns the kernels for Hopper, on a GPU or interpreted."""
    kernels = hopper_states.states, hopper_chunks.outputs, hopper_chunks.query_gradients
    return fused.ScanKernels(*(functools.partial(call, kernel, chip) for kernel in kernels))


def ampere_kernels(chip: Chip) -> fused.ScanKernels:
    """Returns the kernels for Ampere, Ada and Blackwell, on a GPU or interpreted."""
    kernels = (getattr(ampere, name) for name in fused.ScanKernels._fields)
    return fused.ScanKernels(*(functools.partial(kernel, chip=chip) for kernel in kernels))


def _call_hopper(operands: Sequence[Array], chunk: int, target: Target) -> Array:
    return fused.scan(*operands, kernels=hopper_kernels(chip_of(target)))


def _call_ampere(operands: Sequence[Array], chunk: int, target: Target) -> Array:
    return fused.scan(*operands, kernels=ampere_kernels(chip_of(target)))


def _call_xla(operands: Sequence[Array], chunk: int, target: Target) -> Array:
    y_BSHP, _ = xla.scan(*operands, chunk=chunk)
    return y_BSHP


def _pallas_limits(shape: MambaShape, target: Target) -> str | None:
    """Returns why the Pallas kernels cannot take this shape, or None if they can."""
    if shape.state > fused.LARGEST_STATE:
        return f"model.mamba.state must be at most {fused.LARGEST_STATE}"
    return needs_bfloat16(shape.dtype, target)


# Each entry has a name, the call, and any checks that say why it cannot run: first on a device, then at a shape.
BACKENDS: tuple[Backend[MambaShape, Call], ...] = (
    Backend("pallas", _call_hopper, needs_hopper, _pallas_limits),
    Backend("pallas", _call_ampere, needs_ampere, _pallas_limits),
    Backend("xla", _call_xla),
)


def scan(*operands: Array, backend: str, target: Target, chunk: int) -> Array:
    """Returns y [B, S, H, P] of the selective scan: state = exp(log_decay) * state + outer(x, b), and y = state @ c.

    The operands are x [B, S, H, P], already multiplied by dt, the log decay dt * A [B, S, H], b and c [B, S, G, N], and
    whether each token starts a document [B, S], before which the state is zero. The Pallas kernels have a chunk size of
    their own, and ignore `chunk`. The result is marked so that activation recomputation can keep it.
    """
    return save_mixer_output(find_backend(BACKENDS, backend, target).call(operands, chunk, target))
