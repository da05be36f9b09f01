"""`mxla launch`: starts a job's processes on this machine, and starts them again after a fault.

It is the counterpart of `torchrun --standalone --max-restarts`. `requests` is a list to which a signal handler appends
the name of each stop signal that the launcher receives. `progress` is the file in which rank 0 notes its step.
"""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mxla.cluster.output import flush_output, say
from mxla.cluster.signals import INTERRUPTED, STOP_SIGNALS, status_after, stop_requests
from mxla.cluster.watchdog import LAUNCHER

_PROGRESS = "MXLA_LAUNCHER_PROGRESS"  # The variable that names the file in which rank 0 notes its step.
_GRACE_SECONDS = 5  # Once a process has failed, the others get this long to print their errors.
# Once a process has stopped on a signal, which it does only after the save, the others get this long to end.
_STOPPING_SECONDS = 300
_MISTAKE = 2  # What `mxla.errors.exit_status` gives for a user's mistake, which no restart mends.
_REPEATS = 3  # After so many failures in a row at the same step, the launcher gives up.
_STOPS = {status_after(request): request for request in STOP_SIGNALS}  # A stop signal's name, by its exit status.


def tell_launcher(step: int) -> None:
    """Tells the launcher, if there is one, which step is starting, so that it can spot a repeating failure."""
    if path := os.environ.get(_PROGRESS):
        with open(path, "r+") as file:
            file.write(f"{step:20}")  # A fixed width overwrites the old number, so the file is never empty.


def launch(command: Sequence[str], count: int, restarts: int = 0) -> int:
    """Runs `count` processes of a command as one job, and starts them again up to `restarts` times after a fault.

    There is no restart after a stop signal, a user's mistake (status 2), or three failures in a row at the same step.
    Returns 0, 128 plus the signal that stopped the job, or the status of the last attempt's first failure.
    """
    with tempfile.TemporaryDirectory() as folder, stop_requests() as requests:
        status = _attempts(command, count, restarts, Path(folder, "step"), requests)
    flush_output()
    return status_after(requests[0]) if requests and status not in (0, _MISTAKE) else status


def _attempts(command: Sequence[str], count: int, restarts: int, progress: Path, requests: list[str]) -> int:
    """Runs the job until it succeeds, is stopped or is not worth restarting, and returns its last status."""
    last_steps: list[int] = []
    while True:
        progress.write_text("0")  # Steps count from 1, so a 0 that stays means a failure while starting.
        status = _attempt(command, count, progress, requests)
        step = int(progress.read_text())
        last_steps.append(step)
        is_fault = status not in (0, _MISTAKE, *_STOPS) and not requests
        has_restart_left = len(last_steps) <= restarts
        if not (is_fault and has_restart_left):
            return status
        if step and last_steps[-_REPEATS:] == [step] * _REPEATS:
            say(f"error: giving up, since the job has failed {_REPEATS} times at step {step}")
            return status
        when = f"at step {step}" if step else "while starting"
        say(f"the job failed {when}: restart {len(last_steps)} of {restarts}")


def _attempt(command: Sequence[str], count: int, progress: Path, requests: list[str]) -> int:
    """Starts the processes once, on a free loopback port, and returns the job's status. None outlives the call."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # With torchrun's variable set, the ranks would take MASTER_PORT to be torchrun's own, and use the next port.
    environment = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
    environment |= {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    # A rank's watchdog ends it if its parent is no longer the process that `LAUNCHER` names.
    environment |= {LAUNCHER: str(os.getpid()), _PROGRESS: str(progress)}
    environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
    processes: list[subprocess.Popen] = []
    try:
        for rank in range(count):
            processes.append(subprocess.Popen(command, env=environment | {"RANK": str(rank)}, stdin=subprocess.DEVNULL))
        return _supervise(processes, requests)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()


def _supervise(processes: Sequence[subprocess.Popen], requests: list[str]) -> int:
    """Passes on a request to stop, and returns the job's status once the processes have had their time to end."""
    has_signalled = False
    while True:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:  # One has failed, or all have succeeded.
            break
        if requests and not has_signalled:
            has_signalled = True
            _signal_all(processes, requests[0])
        time.sleep(0.05)
    rank, code = next(((rank, code) for rank, code in enumerate(codes) if code), (0, 0))
    status = 128 - code if code < 0 else code  # A negative code is the signal that killed the process.
    seconds = _GRACE_SECONDS
    if status in _STOPS:
        seconds = _STOPPING_SECONDS
        if not has_signalled:  # Those that are still starting may not have heard of it.
            _signal_all(processes, _STOPS[status])
    elif code < 0:
        seconds = 0
        name = signal.Signals(-code).name if -code in signal.Signals else f"signal {-code}"  # A real-time one has none.
        say(f"error: rank {rank} was ended by {name}")
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(process.poll() is None for process in processes):
        time.sleep(0.05)
    return status


def _signal_all(processes: Sequence[subprocess.Popen], request: str) -> None:
    """Passes a request to stop on to every process.

    Ctrl-C goes as SIGTERM: a terminal has sent it to the ranks too, and a second one would end them without saving.
    """
    for process in processes:
        process.send_signal(signal.SIGTERM if request == INTERRUPTED else STOP_SIGNALS[request])
