"""`mxla report`: summarizes a run, in the terminal and as an HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mxla.errors import InputError

_REPORT_MARKER = b": mxla report</title>"  # Only a file that has this, or is empty, is overwritten.


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder. The run may still be training.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write the HTML page.  [default: RUN/report.html]")
    ] = None,
) -> None:
    """Print a run's state and advice on its speed, and write an HTML page with its charts."""
    from mxla.api.report import report_of

    run_report = report_of(run)
    print(run_report.text())
    page = out or run.expanduser() / "report.html"
    existing = page.read_bytes() if page.is_file() else b""
    if existing and _REPORT_MARKER not in existing:
        raise InputError(f"The page would overwrite {page}, which is no report of mxla's: give another --out.")
    page.write_text(run_report.page(), "utf-8", errors="replace")
    print(f"The page is {page}")
