"""All that `mxla doctor` checks."""

import dataclasses
import itertools
from collections.abc import Iterator

from mxla.cluster.devices import find_devices
from mxla.diagnostics.cluster_check import cluster_findings, join_for_checks
from mxla.diagnostics.installation import Finding, installation
from mxla.kernels.choice import Operation
from mxla.kernels.operations import OPERATIONS
from mxla.kernels.paged.choice import PAGED
from mxla.kernels.target import Target


def findings(*, cluster: bool = False) -> Iterator[Finding]:
    """Of several processes the first reports, and the others only their problems."""
    if not cluster:
        yield from _of_this_machine()
        return
    group = join_for_checks()
    for finding in itertools.chain(_of_this_machine(), cluster_findings(group)):
        if group.rank == 0:
            yield finding
        elif not finding.ok:
            yield finding._replace(detail=f"{finding.detail} (on rank {group.rank})")


def _of_this_machine() -> Iterator[Finding]:
    found = list(installation())
    yield from found
    if all(finding.ok for finding in found):
        target = Target.of(find_devices()[0])
        for name, operation in (OPERATIONS | {"paged attention": PAGED}).items():
            yield from (_kernel(f"{backend} {name}", operation, backend, target) for backend in operation.backends)


def _kernel(subject: str, operation: Operation, backend: str, target: Target) -> Finding:
    problem = operation.small
    if backend == "cudnn_packed":  # It packs only long rows.
        problem = dataclasses.replace(problem, length=1024)
    if why := operation.obstacle(backend, problem, target):
        return Finding(subject, True, f"not used here: {why}")
    outcome = operation.attempt(backend, problem, target)
    if outcome.failure:
        return Finding(subject, False, str(outcome))
    how = " (interpreted)" if backend == "pallas" and not target.gpu else ""
    detail = f"values and gradients within {outcome.error:.2%} of the reference in bfloat16{how}"
    return Finding(subject, outcome.is_right, detail)
