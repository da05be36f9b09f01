"""Hidden scratch folders, in which an output is written until it is complete.

Exports and retrieval databases are written this way, so that a crash leaves no half-written output. The caller moves
the finished files out of the folder. `locked(path)` is a file lock, which the system frees if its process dies.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from mxla.data.store.record import locked

_SUFFIX = ".mxla-draft"


@contextlib.contextmanager
def scratch_folder(output: Path) -> Iterator[Path]:
    """Yields an empty folder beside `output`, which one process has at a time, and removes it afterwards.

    The drafts that killed processes left there are removed first, whichever outputs they were for.
    """
    scratch = output.with_name(f".{output.name}{_SUFFIX}")
    with locked(output):
        shutil.rmtree(scratch, ignore_errors=True)
        for other in output.parent.glob(f".?*{_SUFFIX}"):
            other_output = other.with_name(other.name[1 : -len(_SUFFIX)])
            # Locking fails, and the draft stays, if its process is still running or it belongs to another user.
            with contextlib.suppress(OSError), locked(other_output, wait=False):
                shutil.rmtree(other)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
