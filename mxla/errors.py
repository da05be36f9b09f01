"""The exceptions that end a command without a traceback, their exit statuses, and the import of optional packages."""

import errno
import importlib
from typing import Any

# I/O errors that a shared file system or a network may raise once and not again.
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET, errno.EAGAIN)


class InputError(ValueError):
    """A setting, file or machine that cannot work. The message gives the cause and the remedy."""


class JobError(RuntimeError):
    """A process or a device has failed. A restart may succeed."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C has stopped a run."""

    def _render_traceback_(self) -> list[str]:
        """Returns the lines that IPython shows in place of a traceback."""
        return ["Stopped. Run the cell again to go on from the latest checkpoint, or open its folder with mxla.Run."]


class StoppedProgram(Stopped, SystemExit):
    """Ctrl-C has stopped a run in a script. Unless it is caught, the script exits with `code` and no traceback."""

    def __init__(self, code: int) -> None:
        SystemExit.__init__(self, code)


def exit_status(error: Exception) -> int:
    """Returns a command's exit status: 2 if the same command would fail again, and 1 if a restart may help.

    `mxla launch` never restarts a job after a 2, which must equal `_MISTAKE` in cluster/launcher.py.
    """
    if isinstance(error, InputError):
        return 2
    if isinstance(error, OSError) and error.errno not in _TRANSIENT_ERRNOS:
        return 2
    return 1


def import_extra(module: str, extra: str, user: str) -> Any:
    """Imports an optional dependency. If it is missing, the error says that the feature `user` needs `mxla[extra]`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{user} needs the {module.partition('.')[0]} library: pip install 'mxla[{extra}]'.") from None
