"""The `mxla` command: registers the subcommands, and turns an expected error into a message and an exit status."""

import atexit
import functools
import gc
import importlib
from collections.abc import Callable
from typing import Annotated, Any

import typer

import mxla
from mxla.cli import data
from mxla.cli.generating import generate, serve
from mxla.cli.megatron import megatron
from mxla.cli.saved_models import average, evaluate, export
from mxla.cli.train import demo, doctor, launch, plan, report, train
from mxla.cluster.gpus import claim_memory_share
from mxla.cluster.output import say
from mxla.cluster.signals import deferring_stop_signals, ignore_stop_signals, stopping
from mxla.errors import InputError, JobError, StoppedProgram, exit_status


def _stoppable(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command that trains, so that a stop signal ends it with 128 plus the signal even while it is starting."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with stopping():
                # An exception during the import of an extension module can abort the process.
                with deferring_stop_signals():
                    importlib.import_module("mxla.api.training")
                command(**arguments)
        except StoppedProgram as stop:  # Typer would exit with 130 after any interrupt, even if the run completed.
            raise SystemExit(stop.code) from None
        finally:
            # Exit handlers run in reverse order, so this one keeps a late signal from interrupting all the others.
            atexit.register(ignore_stop_signals)

    return run


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
# `mxla --help` lists the commands in this order.
app.command()(_stoppable(demo))
app.command()(_stoppable(train))
app.command("eval")(evaluate)
for command in (generate, serve, export, average, plan, launch, report, doctor):
    app.command()(command)
# Megatron's own flags are unknown to Typer, and are passed through to the command.
app.command(context_settings={"ignore_unknown_options": True})(_stoppable(megatron))
app.add_typer(data.app, name="data")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mxla {mxla.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train transformers on GPUs with JAX."""


def main() -> None:
    """Runs the command line. After a user's mistake or a fault of the job, it prints one error and ends every rank."""
    claim_memory_share()  # Sets XLA's share of GPU memory, which must happen before JAX opens the devices.
    gc.set_threshold(200_000)  # Importing and tracing make millions of lasting objects, not worth rescanning.
    try:
        app(prog_name="mxla")
    except (InputError, OSError, JobError) as error:
        from mxla.cluster.distributed import abort  # Imported late, so that --help does not load mxla.config.

        say(f"error: {error}")
        abort(str(error), exit_status(error))
