"""Real processes on loopback."""

import os
import socket
import subprocess
import sys

import pytest

import mxla
from mxla.checkpoint.store import latest_checkpoint
from tests.support import assert_close, exhaustive, mesh, small, trainer_on, whole_state

MODEL = {
    "model": {"vocab_size": None, "tied_head": True, "moe": {"experts": 4, "dense_layers": 1, "balance_loss": 0.1}}
}
RUN = {"train": {"batch_size": 8, "micro_batch_size": 1}, "optimizer.epsilon": 0.1, "eval": {"every": 2, "batches": 1}}
ONE_DEVICE = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}


def launch(count, *arguments, devices=1, timeout=850):
    command = [sys.executable, "-m", "mxla", "launch", "--processes", str(count), "--", *map(str, arguments)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


@pytest.mark.slow
def test_several_processes_give_ones_losses_and_checkpoints_move_both_ways(corpus, tmp_path):
    config = small(MODEL, RUN, {"data": {"paths": corpus, "validation_fraction": 0.2}, "checkpoint.keep": 2})
    alone = mxla.train(config.override({"train.steps": 8}), out=tmp_path / "alone")
    out, path = tmp_path / "shared", tmp_path / "settings.yaml"

    def together(processes, devices, steps, **layout):
        path.write_text(config.override(mesh(**layout) | {"train.steps": steps}).to_yaml())
        done = launch(processes, "train", path, "--out", out, devices=devices)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count(f"in {processes} processes") == done.stderr.count("start-up: rendezvous") == 1
        assert len(latest_checkpoint(out).record["checksums"]) == 2 * processes  # All have saved.

    together(4, 1, 2, pipeline=2, data=2, expert=2, pipeline_combined=True, pipeline_data_overlap=True)
    mxla.train(config.override({"train.steps": 4}), out=out)
    together(2, 2, 6, fsdp=2, context=2, expert=4, expert_overlap=2, dispatcher="once_per_node")
    run = mxla.train(config.override({"train.steps": 8}), out=out)
    for name in ("step", "loss", "grad_norm", "eval_loss"):
        found, wanted = ([row[name] for row in x.metrics if name in row] for x in (run, alone))
        assert len(wanted) >= 4 and found == pytest.approx(wanted, rel=2e-5)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["2", "4", "6", "8"]  # Last steps.
    assert_close(*(whole_state(trainer_on(run.config, out=x.path)) for x in (run, alone)), 1e-4)

    largest = max((out / "checkpoints/6/weights.1").rglob("*"), key=lambda x: x.is_file() * x.stat().st_size)
    largest.write_bytes(bytes(largest.stat().st_size))
    with pytest.raises(mxla.InputError, match=r"damaged.*weights\.1"):
        mxla.load_model(out / "checkpoints/6")


@pytest.mark.exhaustive
def test_several_processes_go_through_stages_and_score_tasks_as_one_does(corpus, tmp_path):
    from tests.inference.test_tasks import KINDS, task_file

    tasks = [task_file(tmp_path, name, KINDS[name]) for name in ("likelihood", "generation")]
    config = small(RUN, {"data.paths": corpus, "train": {"steps": 4, "seq_len": 48}, "eval.tasks": tasks})
    stage = {"after": 2, "train": {"batch_size": 4, "seq_len": 64}, "model.rotary.base": 500}
    alone = mxla.train(config.override({"stages": [stage]}), out=tmp_path / "alone")
    stage |= mesh(tensor=2)
    (tmp_path / "run.yaml").write_text(config.override(mesh(data=2) | {"stages": [stage]}).to_yaml())
    done = launch(2, "train", tmp_path / "run.yaml", "--out", tmp_path / "shared")
    assert done.returncode == 0, done.stderr
    for name in ("loss", "eval_loss", "task/likelihood/perplexity", "task/generation/exact_match"):
        found, wanted = (
            [row[name] for row in x.metrics if name in row] for x in (mxla.Run(tmp_path / "shared"), alone)
        )
        assert len(wanted) >= 2 and found == pytest.approx(wanted, rel=1e-4)


def start(script, ranks, size):
    """The statuses and the messages of these ranks, started as Slurm would."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = ONE_DEVICE | {
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    command = [sys.executable, "-c", "import os, time, mxla\nrank = int(os.environ['SLURM_PROCID'])\n" + script]
    processes = [
        subprocess.Popen(command, env=shared | {"SLURM_PROCID": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank in ranks
    ]
    try:
        return [(process.communicate(timeout=200)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


JOIN = """
from mxla.cluster.distributed import init_distributed
group = init_distributed(mxla.Config.load('tiny', {{'cluster': {}}}).cluster).group
"""
TRAINER = "mxla.Trainer(mxla.Config.load('tiny', {}), batches=[], out={})"
OLD_JAX = "import jax, mxla.training.trainer\njax.__version_info__ = (0, 11, 2)\n"
SMALL = "from tests.support import *\nconfig = small(mesh(data=2))\n"
OWN_BATCHES = SMALL + "mxla.Trainer(config, batches=[]).evaluate([uneven_batch(config, rank)])"
OWN_WEIGHTS = SMALL + "os.chdir(f'TMP/{rank}'); trainer_on(config.override({'checkpoint.start_from': './saved'}))"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "size", "script", "message"),
    [
        exhaustive([0, 2], 3, JOIN.format({"join_seconds": 10}), "rank 1 did not join within 10 s"),
        ([1], 2, JOIN.format({"join_seconds": 1}), "Rank 0 did not answer at 127.0.0.1"),
        ([0, 1], 2, TRAINER.format("{'train.seed': rank}", None), "train.seed is 1 here and 0 there"),
        exhaustive(
            [0, 1], 2, TRAINER.format({"cluster.wait_seconds": 16}, "f'TMP/{rank}'"), "Rank 1 does not see rank 0's"
        ),
        ([0, 1], 2, JOIN.format({}) + "time.sleep(1000 * (1 - rank)); raise ValueError('no data')", "no data"),
        (
            [0, 1],
            2,
            JOIN.format({"wait_seconds": 5}) + "time.sleep(1000 * rank); group.gather('its nap')",
            "Rank 1 did not finish its nap within 5 s",
        ),
        ([0, 1], 2, OWN_BATCHES, "Give every process the same whole batches"),
        exhaustive([0, 1], 2, OWN_WEIGHTS, "the weights' fingerprint is"),
        ([0, 1], 2, OLD_JAX + TRAINER.format({}, None), "Install jax 0.12 or later"),
    ],
    ids=["missing", "first missing", "settings", "folder", "exception", "asleep", "batches", "weights", "old jax"],
)
def test_a_fault_ends_every_process_with_its_reason(ranks, size, script, message, tmp_path):
    for rank in ranks * (script == OWN_WEIGHTS):
        trainer_on(small({"train.seed": rank}), out=tmp_path / f"{rank}/saved").save()
    for said, status in start(script.replace("TMP", str(tmp_path)), ranks, size):
        assert status in (1, 2) and message in said, said


DOCTOR = """
os.environ.update(JAX_COMPILATION_CACHE_DIR='TMP', JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS='0')
from mxla.diagnostics.cluster_check import cluster_findings, join_for_checks
findings = cluster_findings(join_for_checks())
assert next(findings).ok and 'all-gather' in next(findings).detail
"""


def test_the_doctor_caches_no_program_of_several_cpu_processes(tmp_path):
    """Only rank 0 would load it again, and then hang beside the others."""
    for said, status in start(DOCTOR.replace("TMP", str(tmp_path)), [0, 1], 2):
        assert status == 0, said
    assert not list(tmp_path.iterdir())


def test_a_rank_that_exits_early_ends_those_that_go_on():
    (said, status), (_, other) = start(JOIN.format({}) + "rank and exit(1); group.gather('more')", [0, 1], 2)
    assert status == 1 and other and "rank 1 has exited" in said


def test_the_launcher_reports_a_layout_that_cannot_work(tmp_path):
    done = launch(2, "train", "--model", "tiny", "--data", "mock", "--out", tmp_path, "parallel.data=1")
    assert done.returncode == 2 and "but JAX has 2, and all must be used" in done.stderr
    assert "Traceback" not in done.stderr
    assert "runs in one process" in launch(2, "generate", "x").stderr


@pytest.mark.exhaustive
@pytest.mark.timeout(2500)
def test_the_doctor_checks_a_cluster():
    done = launch(2, "doctor", "--cluster", timeout=2400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("of one device's") == 20 and "all-gather" in done.stdout  # 16 layouts and 4 operations.


@pytest.mark.exhaustive
@pytest.mark.timeout(2500)
def test_the_doctor_finds_every_overlap_of_a_layout_right_in_real_processes():
    layout = "pipeline=2 tensor=2 expert=4 dispatcher=once_per_node tensor_overlap=2 expert_overlap=2"
    layout += " pipeline_combined=true pipeline_data_overlap=true"
    settings = ["train.seq_len=16", "train.micro_batch_size=1", *(f"parallel.{x}" for x in layout.split())]
    done = launch(4, "doctor", "--cluster", "--model", "tiny-moe", *settings, devices=2, timeout=2400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("of the plain step's") == 6 and done.stdout.count("a matmul beside it hides") == 4
