"""One process gets a signal: it saves what it has, and its status says whether the run is complete."""

import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

import mxla
from mxla.checkpoint import store
from mxla.checkpoint.run_folder import is_locked_here
from mxla.checkpoint.store import Store
from mxla.errors import Stopped
from mxla.monitoring.event_log import read_events
from mxla.training import setup
from mxla.training.compiler import Compiler
from tests.support import small

MOCK = {"data.paths": "mock", "model.layers": 1, "eval.every": 0}
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP]


@pytest.fixture(autouse=True)
def handled():
    """The signals that reach the program's own handlers, which also keep pytest alive if mxla has none."""
    numbers = []
    before = {number: signal.signal(number, lambda got, _: numbers.append(got)) for number in SIGNALS}
    yield numbers
    for number, handler in before.items():
        signal.signal(number, handler)


def in_step(monkeypatch, step, number):
    def signalled(trainer, take=mxla.Trainer.step):
        if trainer.steps_done + 1 == step:
            signal.raise_signal(number)
        return take(trainer)

    monkeypatch.setattr(mxla.Trainer, "step", signalled)


def status_of(out, *settings):
    with pytest.raises(SystemExit) as ending:
        mxla.train(small(MOCK, *settings), out=out)
    return ending.value.code


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_saves_and_exits_128_plus_its_number(number, tmp_path, monkeypatch, handled):
    in_step(monkeypatch, 3, number)
    assert status_of(tmp_path) == 128 + number and Store(tmp_path).steps() == [3]
    assert handled == [number]


def test_the_programs_own_handler_finds_the_step_saved_and_the_folder_free(tmp_path, monkeypatch):
    def requeue(number, frame):
        sys.exit((Store(tmp_path).steps(), is_locked_here(tmp_path)))  # submitit's exits too.

    signal.signal(signal.SIGUSR2, requeue)
    in_step(monkeypatch, 3, signal.SIGUSR2)
    assert status_of(tmp_path) == ([3], False)
    assert signal.getsignal(signal.SIGUSR2) is requeue


def test_a_run_that_the_signal_finds_at_its_last_step_exits_0(tmp_path, monkeypatch):
    in_step(monkeypatch, 10, signal.SIGUSR1)
    assert status_of(tmp_path) == 0 and Store(tmp_path).steps() == [10]


def test_an_ignored_hangup_stays_ignored(tmp_path, monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    in_step(monkeypatch, 3, signal.SIGHUP)
    assert len(mxla.train(small(MOCK), out=tmp_path).metrics) == 10


def test_a_signal_during_the_save_of_a_stop_lets_it_finish_and_sets_the_status(tmp_path, monkeypatch):
    def signalled(*arguments, write=store.write_pieces):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        write(*arguments)

    monkeypatch.setattr(store, "write_pieces", signalled)
    assert status_of(tmp_path, {"train.stop_every": 2}) == 143
    assert mxla.Trainer(small(MOCK), out=tmp_path).steps_done == 2


def test_a_signal_while_compiling_ends_the_run_at_once_and_the_same_call_then_trains(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Compiler, "train", lambda *_: signal.raise_signal(signal.SIGUSR2))
        assert status_of(tmp_path) == 128 + signal.SIGUSR2
    assert [event["kind"] for event in read_events(tmp_path)] == ["start", "stop"]
    assert len(mxla.train(small(MOCK), out=tmp_path).metrics) == 10


def test_a_signal_while_starting_leaves_no_folder(tmp_path, monkeypatch, handled):
    monkeypatch.setattr(setup, "start_new_run", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert status_of(tmp_path / "run") == 143 and not (tmp_path / "run").exists()
    assert handled == [signal.SIGTERM]


def test_the_command_saves_when_its_terminal_has_gone(tmp_path):
    (tmp_path / "settings.yaml").write_text(small(MOCK, {"train.steps": 10**6}).to_yaml())
    command = [sys.executable, "-m", "mxla", "train", tmp_path / "settings.yaml", "--out", tmp_path / "run"]
    terminal, device = pty.openpty()
    process = subprocess.Popen(command, stdout=device, stderr=device, env=os.environ | {"TERM": "xterm"})
    os.close(device)
    try:
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(terminal, 4096)
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert Store(tmp_path / "run").steps()[-1] == len(mxla.Run(tmp_path / "run").metrics)


def test_a_command_that_is_still_starting_exits_128_plus_the_signal(tmp_path):
    command, number = "demo", signal.SIGUSR1
    script = f"import signal, mxla\nmxla.train = lambda *_, **__: signal.raise_signal({number})\nimport mxla.__main__"
    done = subprocess.run([sys.executable, "-c", script, command, "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 128 + number and "Traceback" not in done.stderr, done.stderr


def test_ctrl_c_ends_a_script_with_130_and_leaves_a_prompt_running(tmp_path, monkeypatch):
    script = "from mxla.errors import StoppedProgram; raise StoppedProgram(130)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)  # As IPython does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    in_step(monkeypatch, 3, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt) as ending:
        mxla.train(small(MOCK), out=tmp_path)
    assert isinstance(ending.value, Stopped) and not isinstance(ending.value, SystemExit)
