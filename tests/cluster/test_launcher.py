"""The launcher, with shell scripts for ranks."""

import os
import signal
import subprocess
import sys
import time

import pytest

from mxla.cluster import launcher
from mxla.cluster.launcher import launch


def test_the_others_end_when_one_is_killed(tmp_path):
    script = f"if [ $RANK = 1 ]; then sleep 1; kill -9 $$; fi; echo $$ > {tmp_path}/pid; exec sleep 1000"
    assert launch(["sh", "-c", script], 2) == 128 + 9
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs real-time signals")
def test_a_signal_without_a_name_is_a_status_too():
    assert launch(["sh", "-c", "kill -40 $$"], 1) == 128 + 40


@pytest.mark.parametrize(
    ("step", "ending", "status", "attempts"),
    [
        ("$n", "[ $n = 5 ]", 0, 5),
        ("$n", "exit 1", 1, 7),
        ("12", "exit 1", 1, 3),
        ("$n", "exit 2", 2, 1),
    ],
    ids=["mended", "never mended", "always at one step", "a mistake"],
)
def test_restarts_go_on_while_they_can_help(step, ending, status, attempts, tmp_path):
    script = f"echo >> {tmp_path}/n; n=$(($(wc -l < {tmp_path}/n))); echo {step} > $MXLA_LAUNCHER_PROGRESS; {ending}"
    assert launch(["sh", "-c", script], 1, restarts=6) == status
    assert (tmp_path / "n").read_text().count("\n") == attempts


LAUNCHER = "import sys; from mxla.cluster.launcher import launch; sys.exit(launch(sys.argv[1:], 2, restarts=3))"
SAVES = """
cd "$0"; stop() { trap '' TERM USR1 USR2 HUP; sleep 0.$((3 * RANK)); echo >> saved; exit $1; }
trap 'stop 143' TERM; trap 'stop 138' USR1; trap 'stop 140' USR2; trap 'stop 129' HUP
echo >> started; while :; do sleep 0.05; done
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP])
def test_a_signal_to_the_launcher_reaches_the_ranks_and_is_its_status(number, tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    process = subprocess.Popen([sys.executable, "-c", LAUNCHER, "sh", "-c", SAVES, tmp_path], start_new_session=True)
    signal.signal(signal.SIGHUP, before)
    (started := tmp_path / "started").touch()
    while started.read_text() != "\n\n" and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(number)
    try:
        assert process.wait(60) == 128 + number
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert started.read_text() == (tmp_path / "saved").read_text() == "\n\n"


def test_a_rank_that_has_stopped_is_not_restarted_and_the_others_finish_saving(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "_GRACE_SECONDS", 0)
    script = """cd "$0"; trap '' TERM; echo >> started; sleep 0.5; sleep $RANK; echo >> saved; exit 143"""
    assert launch(["sh", "-c", script, str(tmp_path)], 2, restarts=3) == 143
    assert (tmp_path / "started").read_text() == (tmp_path / "saved").read_text() == "\n\n"
