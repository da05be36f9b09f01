"""Writes to a terminal or pipe that may have been closed, as after a lost SSH session.

Such a failed write must neither end a run nor change its exit status. The code that stops or aborts a job uses these.
"""

import contextlib
import os
import sys


def say(text: str) -> None:
    """Prints a line on standard error, if that still works."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def flush_output() -> None:
    """Flushes standard output and standard error, and points a broken one at the null device.

    Python's own flush at exit would otherwise fail, and change the exit status to 120.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError), open(os.devnull, "w") as null:
                os.dup2(null.fileno(), stream.fileno())
