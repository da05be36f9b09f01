"""`Backend`, one implementation of an operation, and how a `kernels.*` setting finds it in that operation's table.

An *operation* is a computation with a choice of kernels, such as attention, whose table lists `cudnn`, `pallas` and
`xla`. A `Target` is the device, and a `Shape` describes the sizes of one call. With `auto`, a *trial* checks and times
the candidates.

Several entries may share a name, one for each GPU generation. So `pallas` means the kernel that suits the chip.
"""

import dataclasses
from collections.abc import Callable, Sequence

from mxla.kernels.target import NOT_CHOSEN, Target


def _no_reason(*_: object) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Backend[Shape, Call]:
    """One implementation of an operation.

    Each of the three checks returns a reason that the user reads, such as "it has no attention dropout", or None.
    """

    name: str  # The value of the `kernels.*` setting that asks for it.
    call: Call  # Runs it. All backends of an operation have the same signature.
    unsupported_device: Callable[[Target], str | None] = _no_reason  # Why it never runs on this device.
    unsupported_shape: Callable[[Shape, Target], str | None] = _no_reason  # Why it cannot take this shape there.
    redundant_reason: Callable[[Shape], str | None] = _no_reason  # Why `auto` need not try it, though it can run.

    def unsupported_reason(self, shape: Shape, target: Target) -> str | None:
        """Returns why this backend cannot compute the shape on the target, or None if it can."""
        return self.unsupported_device(target) or self.unsupported_shape(shape, target)


def find_backend[Shape, Call](table: Sequence[Backend[Shape, Call]], name: str, target: Target) -> Backend[Shape, Call]:
    """Returns the first entry of this name that supports the target's device.

    If none does, it returns the last entry of this name, whose `unsupported_reason` says why. The shape plays no
    part, so the entry that passed a trial is the one that runs. Raises LookupError if no entry has this name.
    """
    if name == NOT_CHOSEN:  # The model was not expected to have this operation.
        raise LookupError("no kernel was chosen for this operation: add its shape to those that select.py is given")
    entries = [backend for backend in table if backend.name == name]
    if not entries:
        raise LookupError(f"this operation has no backend {name!r}, only {', '.join(backend_names(table))}")
    for backend in entries:
        if backend.unsupported_device(target) is None:
            return backend
    return entries[-1]


def backend_names[Shape, Call](table: Sequence[Backend[Shape, Call]]) -> tuple[str, ...]:
    """Returns each name in the table once, in the table's order."""
    return tuple(dict.fromkeys(backend.name for backend in table))
