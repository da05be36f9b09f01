"""The exceptions that end a command without a traceback."""

import errno
import importlib
from typing import Any


class InputError(ValueError):
    """A setting, file or machine that cannot work. The message gives the cause and the remedy."""


class JobError(RuntimeError):
    """A fault of a process or a device, which a restart may not meet again."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C has stopped a run."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows."""
        return ["Stopped. Run the cell again to go on from the latest checkpoint, or open its folder with mxla.Run."]


class StoppedProgram(Stopped, SystemExit):
    """The same in a script. If nothing catches it, the script exits with `code` and without a traceback."""

    def __init__(self, code: int) -> None:
        SystemExit.__init__(self, code)


def exit_status(error: Exception) -> int:
    """2 if the same command would fail again, and 1 if a restart may help."""
    passing = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET, errno.EAGAIN)
    return 2 if isinstance(error, InputError) or (isinstance(error, OSError) and error.errno not in passing) else 1


def import_extra(module: str, extra: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{user} needs the {module.partition('.')[0]} library: pip install 'mxla[{extra}]'.") from None
