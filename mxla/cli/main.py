"""The `mxla` command."""

import atexit
import functools
import importlib
from collections.abc import Callable
from typing import Annotated, Any

import typer

import mxla
from mxla.cli import data
from mxla.cli.demo import demo
from mxla.cli.doctor import doctor
from mxla.cli.evaluate import evaluate
from mxla.cli.export import export
from mxla.cli.generate import generate
from mxla.cli.launch import launch
from mxla.cli.megatron import megatron
from mxla.cli.plan import plan
from mxla.cli.report import report
from mxla.cli.serve import serve
from mxla.cli.train import train
from mxla.cluster.gpus import claim_memory_share
from mxla.cluster.output import say
from mxla.cluster.signals import ignore_stop_signals, stopping, undisturbed
from mxla.errors import InputError, JobError, StoppedProgram, exit_status


def _stoppable(command: Callable[..., None]) -> Callable[..., None]:
    """A command that trains. From its start, a signal ends it with the status that `stopping` gives."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with stopping():
                with undisturbed():  # An exception during the import of an extension module can abort the process.
                    importlib.import_module("mxla.api.training")
                command(**arguments)
        except StoppedProgram as stop:  # Typer would give every interrupt 130, also that of a complete run.
            raise SystemExit(stop.code) from None
        finally:
            atexit.register(ignore_stop_signals)  # The last to be registered runs first.

    return run


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (_stoppable(demo), _stoppable(train), evaluate, generate, serve, export, plan, launch, report, doctor):
    app.command("eval" if command is evaluate else None)(command)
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
    claim_memory_share()
    try:
        app(prog_name="mxla")
    except (InputError, OSError, JobError) as error:
        from mxla.cluster.distributed import abort  # Here, so that --help need not wait for the settings.

        say(f"error: {error}")
        abort(str(error), exit_status(error))
