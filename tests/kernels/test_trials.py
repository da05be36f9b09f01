"""`auto` survives a kernel that hangs or crashes: it ends one start, and the next goes on without it."""

import os
import shutil
import subprocess
import sys

import pytest

from mxla.errors import JobError
from mxla.kernels import trials
from mxla.kernels.attention import choice
from tests.kernels.bad_kernel import H100, PROBLEM, flawed


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MXLA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(monkeypatch):
    """Returns the verdict, and the backends that were touched."""

    def start(flaw=None, run_folder=None):
        monkeypatch.setattr(choice, "attention", flawed(flaw, tried := []))
        monkeypatch.setattr(choice, "_seconds", lambda attend, _: 1 + (attend.keywords["backend"] != "pallas"))
        return choice.ATTENTION.choose("auto", [PROBLEM], H100, run_folder=run_folder), set(tried)

    return start


def start_a_process(flaw, run_folder):
    command = [sys.executable, "-m", "tests.kernels.bad_kernel", flaw, run_folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_a_hang_ends_the_start_in_seconds_and_the_next_goes_on_without_it(start, tmp_path, cache, monkeypatch):
    first = start_a_process("hang", tmp_path)
    assert first.returncode == 1
    assert "the pallas attention kernel has not ended within 2 s" in first.stderr and "next start" in first.stderr
    for run_folder in (None, tmp_path):  # Another run on this machine; then this run on another machine.
        verdict, tried = start("hang", run_folder)
        assert (verdict.backend, tried) == ("cudnn", {"cudnn"}) and verdict.is_slow("attention", H100)
        assert "pallas: FAILED: it hung or ended an earlier start" in verdict.reason
        shutil.rmtree(cache)
    for part in ("mxla", "driver"):
        with monkeypatch.context() as patch:
            patch.setitem(trials.software(), part, "a new one")
            assert start(None, tmp_path)[0].backend == "pallas"


def test_a_launch_that_kills_the_process_is_not_repeated(start, tmp_path):
    assert start_a_process("abort", tmp_path).returncode == -9
    assert start("abort")[1] == {"cudnn"}


def test_an_illegal_address_blames_no_other_backend_and_deleting_the_note_tries_again(start):
    with pytest.raises(JobError, match=r"the pallas attention kernel has crashed.*next start goes on"):
        start("illegal")
    verdict, tried = start("illegal")
    assert (verdict.backend, tried) == ("cudnn", {"cudnn"})
    os.remove(verdict.reason.partition("if you delete ")[2].partition(";")[0])
    assert start()[0].backend == "pallas"


def test_a_passing_failure_and_an_interrupt_leave_no_note(start, tmp_path):
    verdict, _ = start("memory", tmp_path)
    assert verdict.backend == "cudnn" and not verdict.is_final
    with pytest.raises(KeyboardInterrupt), trials.trial("a kernel", {}, tmp_path), trials.launching():
        raise KeyboardInterrupt
    assert not list(tmp_path.rglob("*.json")) and start(None, tmp_path)[0].backend == "pallas"


def test_compiling_does_not_count_towards_a_launchs_seconds(tmp_path):
    result = start_a_process("slow to compile", tmp_path)
    assert result.returncode == 0 and "FAILED" not in result.stdout


def test_one_death_while_compiling_is_forgiven_and_two_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "_remove", lambda notes: None)  # As if the process had been killed.
    for _ in range(2):
        with trials.trial("a kernel", {}):
            pass
    with pytest.raises(trials.RuledOutError, match="could not be compiled"), trials.trial("a kernel", {}):
        pass


def test_a_cache_that_cannot_be_written_stops_nothing(start, cache):
    cache.write_text("a file")
    assert start()[0].backend == "pallas"
