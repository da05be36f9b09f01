"""`make gpu-check` and `make gpu-tune` from a packed tree, with no network and only a common image's packages."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.rehearsal

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-image/bin/python"
HUNG, WRONG = "kernels/mamba_states", "kernels/attention_fused_gradients/128x128"
# A consumer that waits for a slot which nothing fills, and a gradient that lacks its scale for heads of 128.
PLANTED = {
    "mxla/kernels/mamba/hopper_states.py": (
        "lambda: pl.loop(0, steps)(load)",
        "lambda: pl.loop(0, steps - (steps == 2))(load)",
    ),
    "mxla/kernels/attention/hopper_keys.py": ("(dq_THK * scale)", "(dq_THK * (1 if key_size == 128 else scale))"),
}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed tree")
    for name in ("mxla", "benchmarks", "tests", "wheels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    for name, (right, planted) in PLANTED.items():
        text = (folder / name).read_text()
        assert text.count(right) == 1
        (folder / name).write_text(text.replace(right, planted))
    return folder


def make(tree, target, **variables):
    """Returns the events of this call, and all that it printed."""
    offline = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"], check=False).returncode:
        offline = []  # Some systems allow no namespace. pip is told to use no index all the same.
    kept = ("PATH", "HOME", "XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    environment = {name: os.environ[name] for name in kept if name in os.environ} | {"JAX_PLATFORMS": "cpu"}
    command = [
        *offline,
        "make",
        target,
        f"PYTHON={PYTHON}",
        "OUT=my results",
        *(f"{k}={x}" for k, x in variables.items()),
    ]
    result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr)
    events = list(map(json.loads, (tree / "my results" / f"{target[4:]}.jsonl").read_text().splitlines()))
    return events[max(n for n, event in enumerate(events) if event["event"] == "call") :], result.stdout


def ends(events):
    return {event["job"]: event["status"] for event in events if event["event"] == "end"}


def test_the_check_names_a_hung_and_a_wrong_kernel_runs_the_rest_and_resumes(tree):
    assert subprocess.run([PYTHON, "-c", "import pydantic"], capture_output=True, check=False).returncode
    events, printed = make(tree, "gpu-check", ONLY=f"{WRONG},kernels/moe_gather_sum")
    assert "installing from wheels/" in printed and "pydantic" in printed
    assert ends(events) == {WRONG: "failed", "kernels/moe_gather_sum": "passed"}

    events, printed = make(tree, "gpu-check")
    assert "installing" not in printed and not {WRONG, "kernels/moe_gather_sum"} & ends(events).keys()
    others = {name: status for name, status in ends(events).items() if not name.startswith(("tests/", "kernels/cudnn"))}
    needing = {"benchmarks/scan": "skipped"}
    assert {name: status for name, status in others.items() if status != "passed"} == {HUNG: "timed out", **needing}
    assert len(others) == 44 and len(ends(events)) > 80  # So the tests could be collected.
    summary = (tree / "my results/check.txt").read_text()
    assert printed.endswith(summary) and "REHEARSED" in summary and "met" not in summary
    assert f"TIMED OUT {HUNG}: a launch gave no answer" in summary and f"FAILED {WRONG}: WRONG by" in summary
    rows = [event["row"] for event in events if event["event"] == "row" and event["job"] == "steps/llama"]
    assert rows[0]["peer_name"] == "PyTorch" and rows[0]["ratio"] > 0 and len(rows[1]["details"]["kernels"]) > 5


def test_the_sweep_writes_a_table_beside_its_results_and_none_into_the_package(tree):
    before = list(tree.glob("mxla/kernels/tuned/*"))
    events, _ = make(tree, "gpu-tune")
    assert set(ends(events).values()) == {"passed"} and len(ends(events)) == 4
    assert json.loads((tree / "my results/cpu.json").read_text())["measured"]["device"] == "cpu"
    assert list(tree.glob("mxla/kernels/tuned/*")) == before
