"""Hidden scratch folders, in which an output is written until it is complete."""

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
            # Its lock is held if its process lives, and out of reach if it is another user's.
            with contextlib.suppress(OSError), locked(other.with_name(other.name[1 : -len(_SUFFIX)]), wait=False):
                shutil.rmtree(other)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
