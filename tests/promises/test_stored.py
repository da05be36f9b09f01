"""Run folders and token files as a release wrote them. Each later one must open and resume them.

`python -m tests.promises.test_stored` writes the runs that are missing, and never rewrites one that is there.
To add a run to a released format, let that release's code write it:

    git archive RELEASE mxla | tar -x -C DIR
    PYTHONPATH=DIR python tests/promises/test_stored.py
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import mxla
from mxla.checkpoint.saved import FORMAT
from mxla.checkpoint.store import latest_checkpoint

STORED = Path(__file__).with_name("stored")
TOKENS = [list(b"7 times 7 is")]
SHRUNK = {
    "model": {"layers": 4, "width": 8, "heads": 2, "mlp_width": 8, "init_std": 0.3},
    "train": {"seq_len": 16, "batch_size": 4},
    "optimizer": {"lr": 0.02, "warmup_steps": 1, "decay_steps": 6},
    "parallel": {"data": 1},
    "log": {"every": 1},
    "eval": {"every": 0},
}
ONE_LAYER = {"model.layers": 1}
LORA = {"lora.rank": 2, "train.seq_len": 48}
COMPARED = ("step", "tokens", "lr", "loss", "grad_norm")


@dataclasses.dataclass(frozen=True)
class Case:
    """A run that was stored after step 3, beside its logits and the metrics of an unbroken run of 6 steps."""

    preset: str
    settings: dict = dataclasses.field(default_factory=dict)  # They go over `SHRUNK`.
    data: str = "tokens"
    start_from: str | None = None  # An earlier case, whose model takes the place of the preset's.
    processes: int = 1
    metrics: tuple[str, ...] = COMPARED
    slow: bool = True
    format: int = 1  # Its folder holds only what those of the earlier formats lack.
    from_export: bool = False  # Whether it starts from a Hugging Face export of `start_from`.


CASES = {
    "tiny": Case("tiny", slow=False),
    "tiny-moe": Case("tiny-moe", {"model.moe": {"experts": 4, "width": 4}}, slow=False),
    "tiny-hybrid": Case(
        "tiny-hybrid", {"model.mamba": {"head_size": 4, "groups": 2, "state": 4, "chunk": 8}}, slow=False
    ),
    "tiny-deepseek": Case(
        "tiny-deepseek",
        {
            "model.latent": {"kv_rank": 4, "q_rank": 4, "rotary_size": 2},
            "model.moe": {"experts": 8, "top_k": 2, "width": 2, "shared_width": 4},
        },
        slow=False,
    ),
    "tiny-bert": Case(
        "tiny-bert", ONE_LAYER | {"train.seq_len": 48}, "sentences", metrics=(*COMPARED, "sentence_order_loss")
    ),
    "tiny-t5": Case(
        "tiny-t5",
        ONE_LAYER | {"model.encoder": {"layers": 1, "seq_len": 32}, "data.masking.sentinels": 8},
        "sentences.jsonl",
    ),
    "tiny-retro": Case(
        "tiny-retro", ONE_LAYER | {"model.retro": {"chunk": 4, "layers": [0], "encoder_layers": 1}}, "chunks"
    ),
    "tiny-llava": Case(
        "tiny-llava",
        ONE_LAYER
        | {"model.vision": {"layers": 1, "width": 4, "heads": 2, "image_size": 8, "patch": 4}, "train.seq_len": 48},
        "pictures.jsonl",
    ),
    "muon": Case("tiny", ONE_LAYER | {"optimizer.name": "muon"}),
    "lora": Case("tiny", LORA, "examples.jsonl", start_from="muon"),
    # The base is found beside the run, although both have moved.
    "lora-with-base": Case(
        "tiny", LORA | {"lora.targets": "q_proj,v_proj,down_proj"}, "examples.jsonl", "muon", format=2, from_export=True
    ),
    # The history is shorter than the run, so the stored entries are both used and pushed out.
    "delayed-fp8": Case(
        "tiny", ONE_LAYER | {"precision": {"compute": "fp8", "fp8": {"recipe": "delayed", "history": 4}}}
    ),
    # The scale doubles after every second step, so the stored run has changed it and is halfway to the next change.
    "float16": Case(
        "tiny",
        ONE_LAYER | {"precision": {"compute": "float16", "loss_scale": {"initial": 256, "window": 2}}},
        metrics=(*COMPARED, "loss_scale"),
    ),
    # Each process wrote its own shards. The test resumes in one process.
    "two-processes": Case("tiny", ONE_LAYER | {"parallel.fsdp": 2}, processes=2),
}


def model_inputs(settings):
    """Returns the tokens of one row, and the further inputs that the model's family needs."""
    if settings.encoder:
        return TOKENS, {"encoder_tokens": np.array([list(b"What is 7 times 7?")])}
    if settings.retro:
        return TOKENS, {"neighbours": np.arange(48).reshape(1, 3, 2, 8)}
    if settings.vision:
        image = np.arange(192, dtype=np.uint8).reshape(1, 1, 8, 8, 3)
        return [[settings.vision.image_token] * 4 + TOKENS[0]], {"images": image}
    return TOKENS, {}


def logits(run):
    tokens, others = model_inputs(mxla.Run(run).config.model)
    return np.asarray(mxla.load_model(run, dtype="float32")(tokens, **others))[0, -1].tolist()


def progress(run, case):
    return [[row[name] for name in case.metrics] for row in run.metrics]


def as_table(rows):
    """Returns a row for each step, in which a metric that is a list takes a column for each entry."""
    return np.stack([np.hstack(row) for row in rows])


def copy_stored(folder, version):
    for earlier in range(1, version + 1):
        shutil.copytree(STORED / f"format-{earlier}", folder, dirs_exist_ok=True)


def test_each_format_has_a_stored_run():
    assert {case.format for case in CASES.values()} == set(range(1, FORMAT + 1))


def with_marks(name):
    return pytest.param(name, marks=[pytest.mark.slow] if CASES[name].slow else [])


@pytest.mark.parametrize("name", [with_marks(name) for name in CASES])
def test_a_stored_run_opens_and_goes_on_as_it_would_have(name, tmp_path):
    case = CASES[name]
    folder = tmp_path / "moved"
    copy_stored(folder, case.format)
    assert latest_checkpoint(folder / name).record["format"] == case.format
    wanted = json.loads((folder / f"{name}.json").read_text())
    np.testing.assert_allclose(logits(folder / name), wanted["logits"], rtol=0, atol=1e-4)
    run = mxla.train(out=folder / name, data=folder / case.data, overrides={"train.steps": 6})
    np.testing.assert_allclose(as_table(progress(run, case)), as_table(wanted["unbroken"]), rtol=1e-4)


def run_command(*arguments, **variables):
    # -P keeps a checkout in the working directory from hiding the release on PYTHONPATH.
    command = [sys.executable, "-P", "-m", "mxla", *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | variables)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data(folder, name):
    """Writes the source of this name and what it is made from, unless the folder has it."""
    path = folder / name
    if path.exists() or path.with_suffix(".bin").exists():
        return
    output = ["--out", path, "--tokenizer", "bytes"]
    match name:
        case "text.jsonl":
            write_rows(path, ({"text": f"{n} times {n} is {n * n}."} for n in range(60)))
        case "sentences.jsonl":
            write_rows(path, ({"text": f"Take {n}. Square it. That is {n * n}."} for n in range(60)))
        case "examples.jsonl":
            write_rows(path, ({"prompt": f"{n} times {n} is", "completion": f" {n * n}."} for n in range(60)))
        case "pictures.jsonl":
            write_pictures(path)
        case "tokens":
            write_data(folder, "text.jsonl")
            run_command("data", "prepare", folder / "text.jsonl", *output)
        case "sentences":
            write_data(folder, "sentences.jsonl")
            run_command("data", "prepare", folder / "sentences.jsonl", *output, "--split-sentences")
        case "chunks":
            retrieval = ["--embedder", folder / "tiny-bert", "--chunk", 4]
            run_command("data", "retrieve", folder / "text.jsonl", *output, *retrieval)


def write_pictures(path):
    """Writes questions about two images, which are larger than a tile and so are resized."""
    from PIL import Image

    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(2, 10, 12, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(path.with_name(f"picture-{number}.png"))

    def row(n):
        turns = [{"from": "human", "value": f"<image>\n{n}?"}, {"from": "gpt", "value": str(n * n)}]
        return {"image": f"picture-{n % 2}.png", "conversations": turns}

    write_rows(path, map(row, range(30)))


def train(case, folder, name, steps):
    out = folder / name
    settings = SHRUNK | case.settings | {"data.paths": str(folder / case.data), "train.steps": steps}
    if case.start_from:
        del settings["model"]
        origin = folder / case.start_from
        if case.from_export:
            exported = folder / f"{case.start_from}-export"
            origin = exported if exported.exists() else mxla.Run(origin).export(exported)
        return mxla.train(out=out, start_from=origin, overrides=settings)
    config = mxla.Config.load(case.preset, settings)
    if case.processes == 1:
        return mxla.train(config, out=out)
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        Path(file.name).write_text(config.to_yaml())
        launch = ["launch", "--processes", case.processes, "--"]
        run_command(*launch, "train", file.name, "--out", out, JAX_NUM_CPU_DEVICES="1")
    return mxla.Run(out)


def store(name, folder):
    """Trains a case in a copy of the stored folder, and copies the new files back."""
    case = CASES[name]
    stored = STORED / f"format-{case.format}"
    stored.mkdir(exist_ok=True)
    copy_stored(folder, case.format)
    write_data(folder, case.data)
    run = train(case, folder, name, steps=3)
    unbroken = train(case, folder, "unbroken", steps=6)
    wanted = {"logits": logits(run.path), "unbroken": progress(unbroken, case)}
    (folder / f"{name}.json").write_text(json.dumps(wanted) + "\n")
    shutil.rmtree(unbroken.path)

    def left_out(directory, names):
        there = [path / Path(directory).relative_to(folder) for path in STORED.glob("format-*")]
        return [
            x for x in names if any((path / x).exists() for path in there) or x == "events.jsonl" or x.endswith(".lock")
        ]

    shutil.copytree(folder, stored, ignore=left_out, dirs_exist_ok=True)


def main():
    for name, case in CASES.items():
        if not (STORED / f"format-{case.format}" / name).exists():
            print(f"Storing {name} with the code in {Path(mxla.__file__).parent}", flush=True)
            # An empty cache keeps out text that other code has tokenized.
            with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
                os.environ["MXLA_CACHE_DIR"] = cache
                store(name, Path(scratch))


if __name__ == "__main__":
    main()
