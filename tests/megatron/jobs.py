"""Megatron's jobs and checkpoints, and the real library."""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from mxla.data.store.indexed import IndexedWriter
from mxla.formats.megatron.shards import unarchived
from mxla.megatron.checking import checked
from mxla.megatron.translation import Translation
from tests.reference.cases import ROOT

TINY = """--num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8 --lr 1e-3
--micro-batch-size 2 --train-iters 100 --mock-data --tokenizer-type NullTokenizer --vocab-size 99"""
RELEASES = ROOT / "releases"  # What record.py writes.


def saved(name):
    return ROOT / "checkpoints" / name / "CHECKPOINTS"


def flags(name, *without):
    """Those that wrote a checkpoint."""
    return [word for word in shlex.split(saved(name).with_name("flags.txt").read_text()) if word not in without]


def with_arguments(name, folder, **changes):
    """Copies a checkpoint with other `args`, and returns its iteration's folder."""
    import torch

    step = shutil.copytree(saved(name), folder / "saved") / "iter_0000020"
    common = unarchived((step / "common.pt").read_bytes())
    plain = {key: x for key, x in common["args"].fields.items() if isinstance(x, int | float | str | None)}
    kept = {key: common[key] for key in ("iteration", "opt_param_scheduler") if key in common}
    torch.save(kept | {"args": argparse.Namespace(**plain | changes)}, step / "common.pt")
    return step


def config_of(*parts, gpus=None):
    words = [str(word) for part in parts for word in (shlex.split(part) if isinstance(part, str) else part)]
    return checked(Translation(words), gpus).config


def peer(*arguments, module="peer"):
    command = [sys.executable, "-m", f"tests.megatron.{module}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def token_files(folder):
    """Writes runs of numbers with a stride of their own, each ended by NullTokenizer's 99. Returns the two prefixes."""
    generator = np.random.default_rng(0)
    for stride, name in enumerate("ab", 1):
        (draft := folder / f"{name}-draft").mkdir()
        with IndexedWriter(draft, "uint16") as writer:
            for start, size in generator.integers([0, 2], [30, 30], (200, 2)):
                tokens = np.r_[(start + stride * np.arange(size)) % 30, 99]
                writer.add(tokens, np.array([len(tokens)]), np.array([1]), None)
            writer.finish(modes=False)
        for suffix in ("bin", "idx"):
            (draft / suffix).rename(folder / f"{name}.{suffix}")
    return folder / "a", folder / "b"


def recorded(part):
    return json.loads((RELEASES / "parts.json").read_text())[part]
