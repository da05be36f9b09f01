"""`mxla report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mxla.errors import InputError

_TITLE_END = b": mxla report</title>"


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, live or not.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="The page.  [default: RUN/report.html]")] = None,
) -> None:
    """Print a run's state and advice on its speed, and write one HTML page."""
    from mxla.api.report import report_of

    found = report_of(run)
    print(found.text())
    page = out or run.expanduser() / "report.html"
    if page.is_file() and (before := page.read_bytes()) and _TITLE_END not in before:
        raise InputError(f"The page would overwrite {page}, which is no report of mxla's: give another --out.")
    page.write_text(found.page(), "utf-8", errors="replace")
    print(f"The page is {page}")
