"""`mxla doctor`: checks that this machine can train."""

from typing import Annotated

import typer


def doctor(
    cluster: Annotated[
        bool,
        typer.Option(
            "--cluster", help="Also check that each parallel layout matches one device, and measure the network."
        ),
    ] = False,
) -> None:
    """Check the installation, the devices and the kernels. Exits with status 1 if there is a problem."""
    from mxla.diagnostics.doctor import findings

    healthy = True
    for subject, ok, detail in findings(cluster=cluster):
        print(f"{'ok' if ok else 'PROBLEM':8}{subject:24}{detail}", flush=True)
        if not ok:
            healthy = False
    raise typer.Exit(0 if healthy else 1)
