"""Runs mxla's Hopper kernels on a CPU, in Pallas's Mosaic GPU interpreter and in a process of their own.

This is how the kernels are tested without a GPU, much as with `TRITON_INTERPRET=1`. `kernels/hopper.py` calls
`interpret` from a host callback. The interpreter has global state, and each warpgroup blocks a thread of XLA's pool
while it waits. Called from a step that occupies the same pool, it would deadlock on a machine with few cores.
"""

import contextlib
import functools
import importlib
import io
import os
import pickle
import subprocess
import sys
import threading
import traceback
from typing import Any

import jax
import numpy as np

_LOCK = threading.Lock()


@functools.cache
def _worker() -> subprocess.Popen[bytes]:
    """Starts the interpreter's process. It exits when its input closes, and so when this process ends."""
    # XLA's pool has a thread for each device, so 16 simulated devices provide the threads that the warpgroups block.
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "16", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__]
    # In a session of its own, the worker does not get Ctrl-C.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | settings, start_new_session=True
    )


def interpret(kernel: functools.partial, *args: Any) -> Any:
    """Returns `kernel(*args)`, computed in the interpreter's process on NumPy arrays.

    `kernel` must wrap a module-level function and bind only keywords, since it is sent by its name. If the kernel
    raises, or has race detection on and races, this raises RuntimeError. The next call then starts a new process.
    """
    request = kernel.func.__module__, kernel.func.__name__, kernel.keywords, jax.tree.map(np.asarray, args)
    with _LOCK:
        worker = _worker()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            result, failure = pickle.load(worker.stdout)
            if failure:
                raise RuntimeError(f"the interpreted kernel failed:\n{failure}")
        except BaseException:  # A failure spoils the interpreter's state.
            _worker.cache_clear()
            worker.kill()
            raise
    return result


def _serve() -> None:
    """The interpreter process's main loop: unpickles each request, runs it, and replies with (result, failure)."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever else is printed must not mix with the replies.
    while True:  # Until the input ends.
        module, name, keywords, args = pickle.load(sys.stdin.buffer)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                kernel = getattr(importlib.import_module(module), name)
                result = jax.device_get(kernel(*args, **keywords))
                # jax 0.11.2 only prints a race.
                failure = printed.getvalue() if "RACE DETECTED" in printed.getvalue() else None
            except Exception:
                result = None
                failure = traceback.format_exc()
        pickle.dump((result, failure), replies)
        replies.flush()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, EOFError):
        _serve()
