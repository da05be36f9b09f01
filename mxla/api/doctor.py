"""All that `mxla doctor` checks."""

import itertools
from collections.abc import Iterator

from mxla.api.cluster_check import cluster_findings, join_for_checks
from mxla.cluster.devices import find_devices
from mxla.cluster.doctor import Finding, installation
from mxla.kernels.choice import TOLERANCE, Operation
from mxla.kernels.operations import OPERATIONS
from mxla.kernels.paged.choice import PAGED
from mxla.kernels.target import Target


def findings(*, cluster: bool = False) -> Iterator[Finding]:
    """Of several processes the first reports, and the others only their problems."""
    if not cluster:
        yield from _of_this_machine()
        return
    team = join_for_checks()
    for finding in itertools.chain(_of_this_machine(), cluster_findings(team)):
        if team.rank == 0:
            yield finding
        elif not finding.ok:
            yield finding._replace(detail=f"{finding.detail} (on rank {team.rank})")


def _of_this_machine() -> Iterator[Finding]:
    found = list(installation())
    yield from found
    if all(finding.ok for finding in found):
        target = Target.of(find_devices()[0])
        for name, operation in (OPERATIONS | {"paged attention": PAGED}).items():
            yield from (_kernel(f"{backend} {name}", operation, backend, target) for backend in operation.backends)


def _kernel(subject: str, operation: Operation, backend: str, target: Target) -> Finding:
    if why := operation.obstacle(backend, operation.small, target):
        return Finding(subject, True, f"not used here: {why}")
    wrong, _ = operation.measure(backend, operation.small, target)
    how = " (interpreted)" if backend == "pallas" and not target.gpu else ""
    return Finding(
        subject, wrong < TOLERANCE, f"values and gradients within {wrong:.2%} of the reference in bfloat16{how}"
    )
