"""Sends a run's metrics to TensorBoard and to Weights & Biases.

A sink is one such destination. The metrics callback of the training loop opens them, and passes them each row: the
dictionary of metrics that is logged for a step. An argument named `run` is the run's folder.
"""

import contextlib
import importlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mxla.config import Config
from mxla.errors import InputError

type Sink = Callable[[int, dict[str, float]], None]  # Takes a step and its scalar metrics.

_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb"}  # The module that each setting under `log` needs.


def missing_sinks(config: Config) -> dict[str, str]:
    """Returns the sinks that the settings ask for but that are not installed, each with the module that it needs."""
    missing = {}
    for name, module in _MODULES.items():
        if getattr(config.log, name):
            try:
                importlib.import_module(module)
            except ImportError:
                missing[name] = module
    return missing


def check_sinks(config: Config) -> None:
    """Raises `InputError` if the settings ask for a sink that is not installed."""
    missing = missing_sinks(config)
    if missing:
        name = next(iter(missing))
        raise InputError(f"log.{name} needs {missing[name]}: pip install 'mxla[{name}]'.")


def scalars(row: dict[str, Any]) -> dict[str, float]:
    """Returns a row's numbers, without the step. A list with one value per layer becomes `name/0`, `name/1`..."""
    flat = {}
    for name, values in row.items():
        if isinstance(values, list):
            flat.update({f"{name}/{layer}": value for layer, value in enumerate(values)})
    flat.update(row)
    return {name: float(value) for name, value in flat.items() if name != "step" and isinstance(value, int | float)}


@contextlib.contextmanager
def open_sinks(config: Config, run: Path, steps_done: int) -> Iterator[list[Sink]]:
    """Opens the sinks that the settings ask for, and closes them after the `with` block.

    A resumed run continues its earlier charts from `steps_done`. If Weights & Biases cannot start, it raises
    `InputError`.
    """
    sinks: list[Sink] = []
    with contextlib.ExitStack() as stack:
        if config.log.tensorboard:
            sinks.append(_open_tensorboard(run, steps_done, stack))
        if config.log.wandb:
            sinks.append(_open_wandb(config, run, stack))
        yield sinks


def _open_tensorboard(run: Path, steps_done: int, stack: contextlib.ExitStack) -> Sink:
    """Opens a writer under the run folder, which `stack` closes. Earlier values after `steps_done` are hidden."""
    tensorboardx = importlib.import_module("tensorboardX")
    writer = tensorboardx.SummaryWriter(str(run / "tensorboard"), purge_step=steps_done + 1, flush_secs=10)
    stack.callback(writer.close)

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return write


def _open_wandb(config: Config, run: Path, stack: contextlib.ExitStack) -> Sink:
    """Starts or resumes a Weights & Biases run, which `stack` finishes. Its id is kept in the run folder."""
    id_file = run / "wandb-id"
    if not id_file.exists():
        id_file.write_text(uuid.uuid4().hex)
    wandb = importlib.import_module("wandb")
    try:
        wandb_run = wandb.init(
            project=config.log.wandb,
            name=run.name,
            id=id_file.read_text(),
            resume="allow",
            dir=run,
            config=config.model_dump(mode="json"),
        )
    except wandb.Error as error:
        raise InputError(f"Weights & Biases cannot start: {error} Log in, or set WANDB_MODE=offline.") from None
    stack.callback(wandb_run.finish)
    # Charts use our step, because wandb's own counter cannot go back as a resumed run does.
    wandb_run.define_metric("*", step_metric="step")
    return lambda step, values: wandb_run.log({"step": step, **values})
