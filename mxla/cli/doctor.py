"""`mxla doctor`."""

from typing import Annotated

import typer


def doctor(
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Also compare each layout with one device, and measure the network.")
    ] = False,
) -> None:
    """Check the installation, the devices and the kernels. Exits 1 if something needs mending."""
    from mxla.diagnostics.doctor import findings  # Imports JAX.

    healthy = True
    for subject, ok, detail in findings(cluster=cluster):
        print(f"{'ok' if ok else 'PROBLEM':8}{subject:24}{detail}", flush=True)
        healthy &= ok
    raise typer.Exit(0 if healthy else 1)
