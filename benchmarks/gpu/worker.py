"""A job's process, and what the job can ask of the driver. Without a driver, the requests are granted at once.

python -m benchmarks.gpu.worker MODULE:FUNCTION JSON_ARGUMENTS
"""

import contextlib
import importlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.gpu.jobs import FAILED, PASSED, SKIPPED

CONNECTION = "MXLA_GPU_CONNECTION"
REHEARSAL = "MXLA_GPU_REHEARSAL"

_driver: Connection | None = None


class Skipped(Exception):
    """The job cannot run here, for the reason given."""


def rehearsing() -> bool:
    return REHEARSAL in os.environ


def reserve(gib: float) -> None:
    """Waits until the job may hold so much of the GPU's memory in all. It must first be back at its start's share."""
    _ask("reserve", gib)


@contextlib.contextmanager
def alone(seconds: float) -> Iterator[None]:
    """Suspends all other jobs meanwhile. If it takes longer than `seconds`, the job is ended as timed out."""
    _ask("alone", seconds)
    try:
        yield
    finally:
        _ask("together", None)


def _ask(request: str, value: Any) -> None:
    if _driver:
        _driver.send((request, value))
        _driver.recv()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def main(function: str, arguments: str) -> None:
    global _driver
    if descriptor := os.environ.pop(CONNECTION, None):
        _driver = Connection(int(descriptor))
        os.set_inheritable(int(descriptor), False)
        threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    module, _, name = function.partition(":")
    try:
        for row in getattr(importlib.import_module(module), name)(**json.loads(arguments)):
            print(row, flush=True)
            _ask("row", row if isinstance(row, dict) else row.as_json())
        status, detail = PASSED, ""
    except Skipped as reason:
        status, detail = SKIPPED, str(reason)
    except Exception as failure:
        traceback.print_exc()
        status, detail = FAILED, str(failure).strip() or repr(failure)
    print(status, detail, flush=True)
    _ask("end", (status, detail.partition("\n")[0][:300]))
    os._exit(status == FAILED)  # After a fault, the GPU's teardown may hang.


if __name__ == "__main__":
    # The jobs import this module by its name, and must find the same connection.
    importlib.import_module("benchmarks.gpu.worker").main(*sys.argv[1:])
