"""The driver of `make gpu-check` and `make gpu-tune`, on planted jobs and pretended GPUs."""

import argparse
import dataclasses
import itertools
import json
import time
from pathlib import Path

import jax
import psutil
import pytest

from benchmarks.gpu import check, command, machine, summary, tests_job, tune
from benchmarks.gpu.jobs import FAILED, NOT_REACHED, PASSED, SKIPPED, TIMED_OUT, Job, Result, Results
from benchmarks.gpu.kernel_list import SWEEPS
from benchmarks.gpu.machine import Machine
from mxla.kernels import tuning
from mxla.kernels.hopper import chip_of
from mxla.kernels.target import Target

H100 = Machine("NVIDIA H100 80GB HBM3", True, 9.0, {"jax": jax.__version__}, total_gib=79.6, free_gib=79)


def job(name, function, arguments=None, **options):
    return Job(name, f"tests.benchmarks.planted_jobs:{function}", arguments or {}, **options)


@pytest.fixture
def call(monkeypatch, tmp_path, capsys):
    """Runs `check` on these jobs. Returns its status, each job's result, the jobs that it started and its summary."""
    monkeypatch.setattr(tests_job, "collect", lambda environment: [])
    monkeypatch.setattr(machine, "slots", lambda: 4)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))

    def call(jobs, here=H100, out="out", **options):
        monkeypatch.setattr(machine, "probe", lambda environment: here)
        monkeypatch.setattr(check, "jobs", lambda here, tests: jobs)
        given = {"command": "check", "out": tmp_path / out, "only": "", "budget": None, "earlier": None, "again": False}
        status = command.run(argparse.Namespace(**given | options), time.time())
        if status == 2:
            return status, capsys.readouterr().err
        results = Results(path := tmp_path / out / "check.jsonl", here.setup("check"))
        results.read(path)
        printed = capsys.readouterr().out.partition("\n\n")[0].splitlines()[1:]
        return (
            status,
            results,
            [line.split(" s  ")[1].partition(":")[0] for line in printed],
            path.with_suffix(".txt").read_text(),
        )

    return call


def test_each_fault_is_named_and_costs_only_its_job_and_those_that_need_it(call, tmp_path):
    jobs = [
        job("a/hung", "hang", {"pid_file": str(tmp_path / "pid"), "launch": 0.3}),
        job("a/wrong", "wrong"),
        job("a/crash", "crash"),
        job("a/slow", "hang", seconds=1),
        job("a/unwilling", "unwilling"),
        job("b/needs", "echo", needs=("a/hung",)),
        job("b/falls back", "echo", {"kernel": "ours"}, needs=("a/w*",), fallback={"kernel": "theirs"}),
        job("b/rest", "echo", {"text": "$(x) 'y'"}),
    ]
    status, results, _, text = call(jobs)
    assert status == 1
    assert {name: (x.status, x.detail) for name, x in results.items()} == {
        "a/hung": (TIMED_OUT, "a launch gave no answer in 0.3 s"),
        "a/wrong": (FAILED, "WRONG by 0.5"),
        "a/crash": (FAILED, "its process was ended by SIGSEGV"),
        "a/slow": (TIMED_OUT, "no result in 1 s"),
        "a/unwilling": (SKIPPED, "a reason"),
        "b/needs": (SKIPPED, "it needs a/hung, which timed out"),
        "b/falls back": (PASSED, ""),
        "b/rest": (PASSED, ""),
    }
    rows = [results[name].rows for name in ("a/wrong", "b/falls back", "b/rest")]
    assert rows == [[{"before": "the failure"}], [{"kernel": "theirs"}], [{"text": "$(x) 'y'"}]]
    assert "TIMED OUT a/hung" in text and "FAILED a/wrong: WRONG" in text and "NOT REACHED" not in text
    assert "and a second line" in (tmp_path / "out/check.log").read_text()
    child = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_later_call_goes_on_where_the_time_ran_out(call, tmp_path):
    done, cut, later = job("a/done", "wrong"), job("a/cut", "hang"), job("b/later", "echo", needs=("a/cut",))
    assert call([done], only="a/done")[2] == ["a/done"]
    status, results, _, text = call([done, cut, later], budget=1.5, only="a/cut,b")
    assert status == 3 and [results[x.name].status for x in (done, cut, later)] == [FAILED, NOT_REACHED, NOT_REACHED]
    assert "NOT REACHED before the call ended: a/cut, b/later" in text and "TIMED OUT" not in text

    with (tmp_path / "out/check.jsonl").open("a") as file:
        file.write('{"event": "ro')  # As a call that is killed leaves it.
    jobs = [done, job("a/cut", "echo"), later]
    assert call(jobs, out="elsewhere", earlier=tmp_path / "out")[2] == ["a/cut", "b/later"]
    assert call(jobs, out="elsewhere")[2] == []
    assert call(jobs)[2] == ["a/cut", "b/later"]
    assert call(jobs, again=True, only="b")[2] == ["b/later"]
    _, _, started, text = call(jobs, dataclasses.replace(H100, versions={"jax": "newer"}))
    assert len(started) == 3 and "Earlier results for other code" in text


def test_the_others_stand_still_while_a_job_is_timed(call, tmp_path):
    path, done = str(tmp_path / "ticks"), str(tmp_path / "done")
    jobs = [job("a/tick", "tick", {"path": path, "until": done}), job("a/watch", "watch", {"path": path, "done": done})]
    status, results, *_ = call(jobs)
    assert status == 0 and results["a/watch"].rows == [{"during": 0}]


def test_jobs_share_the_memory_without_a_deadlock(call):
    jobs = [job(f"a/{n}", "hold", {"gib": gib}, gib=5, peak_gib=gib) for n, gib in enumerate((64, 22, 64, 75, 8))]
    status, results, *_ = call(jobs, budget=60)
    rows = [result.rows[0] for result in results.values()]
    assert status == 0 and len(rows) == 5
    for a, b in itertools.combinations(rows, 2):
        assert a["gib"] + b["gib"] <= H100.free_gib or a["to"] <= b["from"] or b["to"] <= a["from"]


def test_a_short_job_borrows_the_memory_that_an_earlier_one_has_not_asked_for_yet(call, tmp_path):
    path, done = str(tmp_path / "ticks"), str(tmp_path / "done")
    large = job("a/large", "tick", {"path": path, "until": done}, gib=5, peak_gib=64)  # It ends only after the other.
    assert call([large, job("a/short", "watch", {"path": path, "done": done}, gib=30)], budget=60)[0] == 0


@pytest.mark.parametrize(
    ("changes", "runs", "skipped", "reason"),
    [
        ({"free_gib": 30}, "steps/gpt2", "steps/llama", "busy: it needs 64 GiB, and other programs leave 30"),
        ({"utilization": 90}, "kernels/moe_product", "steps/gpt2", "busy: other programs use 90%"),
        ({"capability": 8.9, "total_gib": 24, "free_gib": 23.5}, "steps/gpt2", "steps/llama", "too small"),
        ({"capability": 8.0}, "kernels/cudnn_mask", "kernels/moe_product", "needs a Hopper GPU"),
        ({"capability": 8.0}, "benchmarks/decode", "benchmarks/llama-fp8", "too old: it needs NVIDIA's Ada"),
        ({"capability": 7.5}, "train/default", "steps/gpt2", "too old: it needs NVIDIA's Ampere"),
    ],
)
def test_a_gpu_that_is_busy_small_or_old_skips_a_case_with_the_reason(changes, runs, skipped, reason):
    here = dataclasses.replace(H100, **changes)
    jobs = {job.name: job for job in check.jobs(here, [])}
    assert here.skip_reason(jobs[runs]) is None and reason in here.skip_reason(jobs[skipped])
    step = jobs["steps/gpt2"]
    assert step.arguments["kernels"]["kernels.attention"] == ("pallas" if here.capability == 9 else "cudnn")
    # Needing a kernel that this GPU skips, the step would always fall back, and so go without its fusions.
    assert any("attention" in pattern for pattern in step.needs) == (here.capability == 9)


def test_a_skipped_case_runs_once_the_gpu_is_free(call):
    jobs = [job("a/large", "echo", gib=40), job("a/small", "echo")]
    status, _, started, text = call(jobs, dataclasses.replace(H100, free_gib=10))
    assert (status, started) == (0, ["a/small"]) and "skipped, since the GPU is busy" in text
    assert call(jobs)[2] == ["a/large"]


def test_the_load_is_read_from_nvidia_smi(monkeypatch):
    rows = [["GPU-a", "81559", "1000", "99"], ["GPU-b", "40960", "20480", "[N/A]"]]
    monkeypatch.setattr(machine, "query_gpus", lambda *fields: rows)
    assert machine._load("GPU-b") == {"total_gib": 40, "free_gib": 20} and machine._load("MIG-c") == {}


def test_mistakes_are_named_and_lose_nothing(call, tmp_path):
    jobs = [job("a/one", "echo")]
    assert "No job matches 'b'" in call(jobs, only="a/,b")[1]
    assert "no results to go on from" in call(jobs, earlier=tmp_path / "nowhere")[1]
    (tmp_path / "out/check.jsonl").write_text('{"text": "mine"}\n')
    assert "Line 1" in call(jobs)[1] and (tmp_path / "out/check.jsonl").read_text() == '{"text": "mine"}\n'


def test_the_real_jobs_are_in_the_order_of_their_value_and_their_summary_fits_a_screen(tmp_path):
    tests = [f"tests/gpu/test_moe.py::test_a[{n}]" for n in range(70)]
    jobs = check.jobs(H100, tests)
    assert list(dict.fromkeys(job.part for job in jobs)) == ["kernels", "train", "steps", "benchmarks", "tests"]
    assert len({job.name for job in jobs}) == len(jobs) and not any(map(H100.skip_reason, jobs))
    results = Results(tmp_path / "unused", {})
    for job, status in zip(jobs, itertools.cycle((FAILED, SKIPPED, TIMED_OUT, NOT_REACHED))):
        results[job.name] = Result(status, job.name * 20)
    lines = summary.summary("check", H100, jobs, results, ["a figure"] * 99, tmp_path).splitlines()
    assert len(lines) <= summary.LINES and max(map(len, lines)) <= summary.COLUMNS


def test_the_sweep_writes_the_fastest_right_candidates_and_the_kernels_read_them(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "TABLES", tmp_path / "tuned")
    results = Results(tmp_path / "unused", {})

    def timed(kernel, *seconds, status=PASSED):
        for parameters, x in zip(SWEEPS[kernel], seconds, strict=False):
            results[f"kernels/{kernel}/{tune.label(parameters)}"] = Result(
                status if x < 0.5 else PASSED, "", [{"gain": 1 / x}]
            )

    timed("moe_product", 0.9, 0.1, 0.95, status=FAILED)
    timed("mamba_states", 0.99)
    for options, speed, loss in zip([{}, *tune.XLA_OPTIONS], (100, 105, 200), (10, 10, 11), strict=False):
        results[f"xla/{tune.label(options)}"] = Result(PASSED, "", [{"tokens/s": speed, "loss": loss, "grad_norm": 1}])
    assert {job.name for job in tune.jobs(H100)} >= results.keys()
    tune.write_table(results, H100, tmp_path)
    results.clear()
    timed("mamba_states", 0.8)  # A later call, which measures only this.
    tune.write_table(results, H100, tmp_path)

    target = Target(H100.kind, True, 9.0, 132)
    chosen = {"moe_product": SWEEPS["moe_product"][0], "mamba_states": SWEEPS["mamba_states"][0]}
    assert tuning.table_for(target) == (chosen, tune.XLA_OPTIONS[0])
    assert chip_of(target).tuned("mamba_states", stages=3) == chosen["mamba_states"]
    assert json.loads((tmp_path / "H100.json").read_text())["measured"]["device"] == H100.kind
