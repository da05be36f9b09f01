"""A process has one watchdog thread, and each piece of work keeps its own place for stack dumps."""

import pytest

from mxla.cluster.distributed import init_distributed
from mxla.config.machine import ClusterConfig
from mxla.kernels import trials


@pytest.fixture
def jobs(tmp_path):
    """Two jobs of one process, as two trainers would have."""
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    return [init_distributed(ClusterConfig()).with_run_folder(tmp_path / name) for name in ("first", "second")]


def folders_with_stacks(tmp_path):
    return [path.parts[-3] for path in tmp_path.glob("*/stacks/rank-0.txt")]


def test_the_jobs_of_a_process_share_one_thread_and_one_set_of_timers(jobs):
    first, second = jobs
    assert first.watchdog.thread is second.watchdog.thread and first.timers is second.timers is first.watchdog.timers


def test_the_stacks_go_to_the_folder_of_the_work_in_progress(jobs, tmp_path):
    first, second = jobs
    with first.watchdog.deadline("a step", 1000), first.timers("data"):
        with second.watchdog.deadline("an evaluation", 1000):
            pass
        assert second.watchdog.answer_inquiry("") == "data"
    assert folders_with_stacks(tmp_path) == ["first"]


def test_between_steps_the_stacks_go_to_the_folder_of_the_rank_that_asks(jobs, tmp_path):
    assert jobs[1].watchdog.answer_inquiry(str(tmp_path / "first")) == "host"
    assert folders_with_stacks(tmp_path) == ["first"]


def test_a_kernel_trial_that_is_given_no_watchdog_runs_under_the_jobs(jobs):
    with trials.trial("a kernel", {}), trials.launching():
        assert jobs[0].watchdog.answer_inquiry("") == "device"
