"""The commands as a user starts them, and the public names."""

import json
import subprocess
import sys

import pytest

import mxla
from mxla import InputError
from mxla.cluster import devices
from mxla.diagnostics import installation
from mxla.kernels.operations import OPERATIONS
from tests.commands import mxla_command


def test_importing_the_public_names_touches_no_device():
    program = (
        "from mxla import *; import jax; jax.config.update('jax_num_cpu_devices', 3)"  # Raises once they are open.
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.exhaustive
def test_the_demo_learns_saves_and_prints_a_sample(tmp_path):
    result = mxla_command("demo", "--out", tmp_path, JAX_NUM_CPU_DEVICES="1", XLA_FLAGS="")
    assert result.returncode == 0, result.stderr
    assert mxla.Run(tmp_path).metrics[-1]["eval_loss"] < 2.3
    assert "tokens/s  ETA" in result.stderr and "def __init__(self" in result.stdout and "To try next" in result.stdout


def test_a_sharded_run_from_yaml_resumes_with_the_same_command(tmp_path, corpus):
    (tmp_path / "run.yaml").write_text("parallel: {fsdp: 2, tensor: 2}\nlog: {every: 1}\n")
    command = ["train", tmp_path / "run.yaml", "--model", "tiny", "--data", corpus, "--out", tmp_path / "run"]
    for steps in (2, 4):
        result = mxla_command(*command, f"train.steps={steps}")
        assert result.returncode == 0, result.stderr
    assert "resuming" in result.stderr and "data 2, fsdp 2, tensor 2" in result.stderr and result.stdout == ""
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [1, 2, 3, 4] and rows[-1]["loss"] < rows[0]["loss"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "tiny", "train.step=3"], "Did you mean train.steps?"),
        (["--model", "lama3-8b"], "Did you mean llama3-8b?"),
        (["--model", "tiny", "--data", "[red]missing.txt"], "[red]missing.txt"),
        ([], "give --model PRESET"),
    ],
)
def test_a_mistake_exits_2_with_the_remedy_and_leaves_no_folder(arguments, message, tmp_path):
    result = mxla_command("train", "--out", tmp_path / "run", *arguments)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.exhaustive
def test_doctor_checks_the_kernels_and_is_quiet_about_a_missing_driver():
    result = mxla_command("doctor", JAX_PLATFORMS="", JAX_NUM_CPU_DEVICES="1")
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert all(f"pallas {name}" in result.stdout for name in (*OPERATIONS, "paged attention"))
    assert "PROBLEM" not in result.stdout


def test_doctor_notices_mixed_cuda_wheels():
    assert not installation._cuda_wheels({"nvidia-cudnn-cu12": "9.1", "nvidia-cudnn-cu13": "9.2"}, "0.12.1").ok
    assert not installation._cuda_wheels({"jax-cuda13-plugin": "0.11.2"}, "0.12.1").ok
    assert installation._cuda_wheels({"jax-cuda13-plugin": "0.12.1", "nvidia-nccl-cu13": "2.3"}, "0.12.1").ok


def test_a_gpu_that_jax_cannot_see_is_an_error_unless_the_cpu_was_asked_for(monkeypatch, tmp_path):
    import jax

    for name in ("nvidia0", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.find_devices()[0].platform == "cpu"
    jax.config.update("jax_platforms", None)
    try:
        with pytest.raises(InputError, match=r"GPU that JAX cannot see.*mxla\[cuda12\]"):
            devices.find_devices()
    finally:
        jax.config.update("jax_platforms", "cpu")


@pytest.mark.slow
def test_the_interpreted_kernel_trains_on_a_single_device(tmp_path, corpus):
    """There XLA has the fewest threads, for which the interpreter's warpgroups must not compete."""
    settings = ["model.layers=1", "model.heads=1", "train.batch_size=2", "train.steps=30", "kernels.attention=pallas"]
    result = mxla_command(
        "train", "--model", "tiny", "--data", corpus, "--out", tmp_path, *settings, JAX_NUM_CPU_DEVICES="1"
    )
    assert result.returncode == 0 and "pallas (as asked, interpreted)" in result.stderr, result.stderr
