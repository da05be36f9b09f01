"""`mxla demo`: a first training run that needs no data and no network."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import mxla

_PROMPT = "    def __init__(self"


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder.  [default: runs/demo or runs/demo-long]")
    ] = None,
    long: Annotated[bool, Option("--long", help="Train a larger model, for up to ten minutes on a CPU.")] = False,
) -> None:
    """Train a small model on Python's standard library, offline, and print a sample."""
    preset = "demo-long" if long else "demo"
    out = out or Path("runs", preset)
    run = mxla.train(model=preset, out=out)

    max_new_tokens = run.config.train.seq_len - len(_PROMPT)  # The demo's tokens are bytes.
    text = _PROMPT + run.generate(_PROMPT, max_new_tokens=max_new_tokens, temperature=0.7)
    print(f"\nValidation loss: {run.metrics[-1]['eval_loss']:.3f} nats a byte (guessing scores 5.549)\n\nSample:\n")
    print("".join(character for character in text if character.isprintable() or character in "\n\t"))

    # The suggestions name the program as the user started it, since it may not be on the PATH.
    command = "mxla" if sys.argv[0].endswith("__main__.py") else shlex.quote(sys.argv[0])
    print(f"\nThe run is in {out}. To try next:")
    if not long:
        print(f"  {command} demo --long")
    print(f"  {command} train --model tiny --data YOUR_TEXT_FILES --out runs/mine")
    print(
        f"  JAX_NUM_CPU_DEVICES=8 JAX_PLATFORMS=cpu {command} train --model tiny --out runs/mesh "
        "parallel.fsdp=2 parallel.tensor=2"
    )
    print(f"  {command} doctor")
