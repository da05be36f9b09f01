"""Jobs for the driver's tests. They import no JAX, and so start at once."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu import worker


def echo(**row):
    yield row


def wrong():
    yield {"before": "the failure"}
    raise AssertionError("WRONG by 0.5\nand a second line")


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)
    yield


def unwilling():
    raise worker.Skipped("a reason")
    yield


def hang(pid_file=None, launch=None):
    """With a child in a session of its own, as the interpreter's is."""
    if pid_file:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
        Path(pid_file).write_text(str(child.pid))
    with worker.alone(launch) if launch else open(os.devnull):
        time.sleep(600)
    yield


def tick(path, until):
    while not Path(until).exists():
        with open(path, "a") as file:
            file.write(".")
        time.sleep(0.005)
    yield {}


def watch(path, done):
    """How far the ticking job gets while this one is alone."""
    path = Path(path)
    while not path.exists():
        time.sleep(0.01)
    with worker.alone(60):
        time.sleep(0.1)
        before = path.stat().st_size
        time.sleep(0.2)
        during = path.stat().st_size - before
    while path.stat().st_size == before:
        time.sleep(0.01)
    Path(done).touch()
    yield {"during": during}


def hold(gib):
    worker.reserve(gib)
    start = time.time()
    time.sleep(0.3)
    yield {"gib": gib, "from": start, "to": time.time()}
