"""`mxla train` on real text, beside the same command on this machine's CPU."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu import worker
from mxla.monitoring.metrics import read_metrics

TOLERANCE = 0.03  # On each validation loss, relative. Rounding alone moves the demo's by about a third of that.
_STARTS = 4  # A backend that hangs or crashes costs `auto` one.
_TOY = ("model.layers=1", "train.seq_len=32", "train.batch_size=4", "optimizer.warmup_steps=0", "eval.batches=1")


def against_the_cpu(settings: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """The `demo` preset, on Python's standard library. Only the device's run gets `settings`."""
    with tempfile.TemporaryDirectory() as folder:
        ours = Path(folder, "device")
        theirs = Path(folder, "cpu")
        toy = [*_TOY, "train.steps=2", "log.every=1"] if worker.rehearsing() else []
        if worker.rehearsing():
            settings = [*settings, "precision.compute=bfloat16"]

        def command(out: Path, *settings: str) -> list[str]:
            return [sys.executable, "-m", "mxla", "train", "--model", "demo", "--out", str(out), *toy, *settings]

        cpu = subprocess.Popen(command(theirs), env=os.environ | {"JAX_PLATFORMS": "cpu"}, stderr=subprocess.DEVNULL)
        starts = _run_to_end(command(ours, *settings))
        rows = read_metrics(ours / "metrics.jsonl")
        (verdicts,) = (entry for entry in json.loads((ours / "kernels.json").read_text()) if "attention" in entry)
        if cpu.wait():
            raise RuntimeError(f"on the CPU, `mxla train` exited with status {cpu.returncode}")
        found, wanted = (_validation(read_metrics(out / "metrics.jsonl")) for out in (ours, theirs))
    yield {
        "validation": found,
        "on the CPU": wanted,
        "attention": verdicts["attention"],
        "starts": starts,
        "rows": rows,
    }
    for step, loss in wanted.items():
        if not abs((found[step] or float("nan")) - loss) <= TOLERANCE * loss:
            raise AssertionError(f"at step {step} the validation loss is {found[step]}, but on the CPU {loss}")
    if not found[step] < rows[0]["loss"]:
        raise AssertionError(f"the loss has not fallen: from {rows[0]['loss']} to {found[step]}")
    choice = verdicts["attention"]
    if choice["backend"] == "xla" and (choice.get("wrong") or choice.get("failed")):
        raise AssertionError(f"it has learned, but on no fused kernel ({choice['reason']})")


def _run_to_end(command: list[str]) -> int:
    """Returns the starts that it took. It starts again only where the command says that this will help."""
    for start in range(1, _STARTS + 1):
        lines = [""]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:  # As they come, so that the log shows where a run that hangs has got to.
                print(line, end="", flush=True)
                lines.append(line)
        if process.returncode == 0:
            return start
        if "the next start goes on" not in "".join(lines):
            break
    raise RuntimeError(f"`mxla train` exited with status {process.returncode}: {lines[-1]}")


def _validation(rows: Sequence[dict[str, Any]]) -> dict[int, float]:
    return {row["step"]: row["eval_loss"] for row in rows if "eval_loss" in row}
