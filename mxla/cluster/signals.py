"""Turns a scheduler's or a terminal's signal into a request to stop, and that into an exit status.

Under `stopping`, a signal ends the program at once while there is nothing to save. During training it is only noted,
so that the loop can finish its step and save first, as with Megatron's `--exit-signal-handler`. A *request* is the name
of such a signal, which is a key of `STOP_SIGNALS`.

Two context managers protect a short critical section. `deferring_stop_signals` works inside `stopping`, for all stop
signals. `deferring_ctrl_c` works outside it, for Ctrl-C alone.
"""

import contextlib
import inspect
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from typing import Any

from mxla.cluster.output import flush_output, say
from mxla.errors import Stopped, StoppedProgram

INTERRUPTED = "Ctrl-C"
STOP_SIGNALS = {
    "SIGTERM": signal.SIGTERM,
    INTERRUPTED: signal.SIGINT,
    "SIGUSR1": signal.SIGUSR1,
    "SIGUSR2": signal.SIGUSR2,
    "SIGHUP": signal.SIGHUP,
}
_NAMES: dict[int, str] = {number: name for name, number in STOP_SIGNALS.items()}


def status_after(request: str) -> int:
    """Returns the exit status for a request: 128 plus the signal's number, as a shell would report it."""
    return 128 + STOP_SIGNALS[request]


class StopHandler:
    """A signal handler that notes each signal's name in `requests`.

    With `at_once`, the first signal also raises an exception in the main thread. A second Ctrl-C always does.
    """

    def __init__(self, *, at_once: bool) -> None:
        self.requests: list[str] = []
        self.at_once = at_once
        self.interrupted = False  # Whether it has raised an exception.
        self.run_is_complete = False  # Set by the training loop after its last step. A signal then exits with 0.
        self.earlier: dict[int, Any] = {}  # The handlers that this one has replaced, by signal number.
        # The signals that this process has received itself. `requests` may also have one that another rank received.
        self._received: list[int] = []

    def __call__(self, number: int, _: Any) -> None:
        self._received.append(number)
        name = _NAMES[number]
        self.requests.append(name)
        if name == INTERRUPTED and self.requests.count(name) > 1:
            self.interrupted = True
            raise KeyboardInterrupt
        if len(self.requests) == 1:
            self.interrupt_if_due()

    def interrupt_if_due(self) -> None:
        """Raises the exception that ends the program, if a signal has come and is not being deferred."""
        if self.at_once and self.requests:
            self.interrupted = True
            raise self.ending()

    def call_earlier_handlers(self) -> None:
        """Gives each signal that has come, once, to the program's own handler, which may requeue the job."""
        numbers = dict.fromkeys(self._received)
        self._received = []
        for number in numbers:
            earlier = self.earlier.get(number)
            if callable(earlier) and earlier is not signal.default_int_handler:
                earlier(number, inspect.currentframe())

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Defers signals while the body runs: they are noted, but only a second Ctrl-C raises an exception."""
        before = self.at_once
        self.at_once = False
        try:
            yield
        finally:
            self.at_once = before

    @property
    def status(self) -> int:
        """The program's exit status, once a signal has come."""
        return 0 if self.run_is_complete else status_after(self.requests[0])

    def ending(self) -> BaseException:
        """Returns the exception that ends a script with `status`. Ctrl-C leaves a notebook or a prompt running."""
        if self.requests[0] != INTERRUPTED:
            return SystemExit(self.status)
        # Both are KeyboardInterrupts, and the second is a SystemExit too. Only an interactive session has `sys.ps1`.
        return Stopped() if hasattr(sys, "ps1") else StoppedProgram(self.status)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _installed() -> StopHandler | None:
    """Returns the handler of the enclosing `stopping`, if there is one and this is the main thread."""
    handler = signal.getsignal(signal.SIGTERM)
    return handler if isinstance(handler, StopHandler) and _is_main_thread() else None


@contextlib.contextmanager
def _handling(handler: StopHandler, numbers: Collection[int]) -> Iterator[None]:
    """Installs the handler for these signals while the body runs.

    Outside the main thread, which alone gets signals, it does nothing. An ignored SIGHUP, as under nohup, stays so.
    """
    try:
        if _is_main_thread():
            for number in numbers:
                if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                    handler.earlier[number] = signal.signal(number, handler)
        yield
    finally:
        for number, earlier in handler.earlier.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)  # None: it was set outside Python.


@contextlib.contextmanager
def stop_requests(*numbers: int) -> Iterator[list[str]]:
    """Yields a list that gains the name of each of these signals as it comes. By default, all of `STOP_SIGNALS`.

    The signals do not interrupt the body, except that a second Ctrl-C raises KeyboardInterrupt.
    """
    handler = StopHandler(at_once=False)
    with _handling(handler, numbers or _NAMES):
        yield handler.requests


@contextlib.contextmanager
def stopping() -> Iterator[StopHandler]:
    """Makes a stop signal end the whole job at once, unless the handler that is yielded defers it.

    A lone process raises SystemExit, or a KeyboardInterrupt for Ctrl-C. In a job of several, all ranks exit outright.
    Nested calls share one handler. The program's own handlers get their signals at the end, after any save.
    """
    if handler := _installed():
        yield handler
        return
    handler = StopHandler(at_once=True)
    with _handling(handler, _NAMES):
        try:
            yield handler
        except BaseException:
            if not handler.interrupted:
                raise
            # The handler has raised, so this is a stop whatever its type: a library may have replaced the exception.
            from mxla.cluster.distributed import abort_if_distributed  # Here, since that module needs this one.

            reason = f"stopped at once by {handler.requests[0]}"
            say(reason)
            try:
                handler.call_earlier_handlers()
            finally:
                abort_if_distributed(reason, handler.status)
            raise handler.ending() from None
        finally:
            flush_output()
            handler.call_earlier_handlers()


@contextlib.contextmanager
def deferring_stop_signals() -> Iterator[None]:
    """Puts off the effect of a stop signal until the body has ended. Outside `stopping`, it does nothing."""
    handler = _installed() or StopHandler(at_once=False)
    with handler.deferring():
        yield
    handler.interrupt_if_due()


def ignore_stop_signals() -> None:
    """Ignores all stop signals from now on, so that a late one cannot replace an exiting program's status."""
    for number in _NAMES:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Puts off a KeyboardInterrupt until the body has ended, unless Ctrl-C has a handler other than Python's."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    with stop_requests(signal.SIGINT) as requests:
        yield
    if requests:
        raise KeyboardInterrupt
