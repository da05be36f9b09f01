"""The processes of a job meet over TCP before JAX starts, which would abort without saying who is missing.

Every rank sends its `RankInfo` to rank 0, which checks that they fit together and tells each which GPUs to open.

It is like the rendezvous of `torch.distributed`, and `DistributedEnv` holds the same rank, world size, MASTER_ADDR and
MASTER_PORT. A rank is a process, and may drive several GPUs.
"""

import collections
import contextlib
import json
import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mxla.cluster.environment import DistributedEnv
from mxla.errors import InputError


class RankInfo(NamedTuple):
    """What one process tells rank 0 about itself."""

    rank: int
    size: int  # The number of processes that it expects.
    host: str
    site: str  # Its data centre, from MXLA_SITE. It is empty if that is not set.
    gpus: list[str]  # The identifiers of the GPUs that it can see.
    allotted: int  # The number of GPUs that Slurm gave this host, or 0 if that is unknown.
    versions: dict[str, str]  # The versions of the packages that must be the same everywhere.


class DeviceAssignment(NamedTuple):
    """What rank 0 answers to one process."""

    gpus: list[int]  # The GPUs that this process opens, as indices into those that it can see.
    hosts: list[tuple[str, str]]  # The site and the host of each rank.


def format_ranks(ranks: Iterable[int]) -> str:
    """Formats ranks for a message, such as `rank 3` or `ranks 1, 2`. Beyond 16, the rest are only counted."""
    ranks = sorted(ranks)
    text = f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks[:16]))}"
    if len(ranks) > 16:
        text += f" and {len(ranks) - 16} more"
    return text


def assign_devices(ranks: Sequence[RankInfo]) -> list[DeviceAssignment]:
    """Gives each of a job's ranks, which come in order, its GPUs. Those that see the same GPUs share them equally.

    Refuses a job whose ranks differ in their packages or their number of GPUs, or would leave a GPU unused.
    """
    _require_same_versions(ranks)
    ranks_by_view = collections.defaultdict(list)  # The ranks that see the same GPUs of the same host.
    for info in ranks:
        ranks_by_view[info.site, info.host, tuple(info.gpus)].append(info.rank)

    gpus_by_rank: dict[int, list[int]] = {}
    gpus_by_host: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for (site, host, gpus), sharers in ranks_by_view.items():
        per_rank, left_over = divmod(len(gpus), len(sharers))
        if left_over:
            raise InputError(
                f"The {len(sharers)} processes on {host} cannot share its {len(gpus)} GPUs equally: "
                "start one process a node, or one a GPU."
            )
        for index, rank in enumerate(sharers):
            gpus_by_rank[rank] = list(range(index * per_rank, (index + 1) * per_rank))
        gpus_by_host[site, host] += gpus

    for info in ranks:
        used = gpus_by_host[info.site, info.host]
        if len(set(used)) < len(used):
            raise InputError(f"Processes on {info.host} see some of the same GPUs: give each its own, or all.")
        require_all_used(len(used), info.allotted, info.host)
        if len(gpus_by_rank[info.rank]) != len(gpus_by_rank[0]):
            raise InputError(
                f"Rank {info.rank} on {info.host} has {len(gpus_by_rank[info.rank])} GPUs, but rank 0 has "
                f"{len(gpus_by_rank[0])}: give all processes the same number."
            )
    hosts = [(info.site, info.host) for info in ranks]
    return [DeviceAssignment(gpus_by_rank[info.rank], hosts) for info in ranks]


def _require_same_versions(ranks: Sequence[RankInfo]) -> None:
    expected = ranks[0].versions
    for info in ranks:
        actual = info.versions
        if names := [name for name in expected | actual if expected.get(name) != actual.get(name)]:
            text = ", ".join(f"{name} {actual.get(name)} where rank 0 has {expected.get(name)}" for name in names)
            raise InputError(f"Rank {info.rank} on {info.host} has {text}: install the same everywhere.")


def require_all_used(used: int, allotted: int, host: str) -> None:
    """Refuses a job that would leave idle some of the GPUs that Slurm has allotted on a host."""
    if used < allotted:
        raise InputError(
            f"Slurm has allotted {allotted} GPUs on {host}, but the job sees only {used}: "
            "start one task for each, or ask for fewer."
        )


def rendezvous(env: DistributedEnv, this_rank: RankInfo, seconds: float) -> DeviceAssignment:
    """Waits up to `seconds` for all ranks. Either each gets its assignment, or each raises the same `InputError`."""
    answer = _serve(env, this_rank, seconds) if env.rank == 0 else _connect(env, this_rank, seconds)
    if isinstance(answer, str):
        raise InputError(answer)
    gpus, hosts = answer
    return DeviceAssignment(gpus, list(map(tuple, hosts)))


def _send(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket, seconds: float) -> Any:
    connection.settimeout(seconds)
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(2**24))


def _serve(env: DistributedEnv, this_rank: RankInfo, seconds: float) -> Any:
    """Rank 0's side: collects the other ranks and answers them. Returns its own assignment, or the error's text."""
    deadline = time.monotonic() + seconds
    present = [this_rank]
    connections: list[socket.socket] = []
    try:
        server = socket.create_server((env.host if env.loopback else "", env.port), backlog=env.size)
    except OSError as error:
        return f"Rank 0 cannot listen on port {env.port} ({error.strerror}): set another MASTER_PORT."
    with server:  # It is closed before anyone is answered, since JAX takes the port next.
        while len(present) < env.size and (seconds_left := deadline - time.monotonic()) > 0:
            server.settimeout(seconds_left)
            with contextlib.suppress(OSError, ValueError, TypeError):  # The deadline, or a stranger's probe.
                connection, _ = server.accept()
                present.append(RankInfo(*_receive(connection, seconds=5)))
                connections.append(connection)
    try:
        assignments = assign_devices(_require_complete(present, seconds))
        answers: list[Any] = [assignments[info.rank] for info in present]
    except InputError as error:
        answers = [str(error)] * len(present)
    for connection, answer in zip(connections, answers[1:], strict=True):
        with connection, contextlib.suppress(OSError):
            _send(connection, answer)
    return answers[0]


def _require_complete(present: list[RankInfo], seconds: float) -> list[RankInfo]:
    """Returns the ranks in order, and refuses unless each has come exactly once and expects the same size."""
    size = present[0].size
    counts = collections.Counter(info.rank for info in present)
    if other := next((info for info in present if info.size != size), None):
        raise InputError(f"Rank {other.rank} on {other.host} expects {other.size} processes, but rank 0 {size}.")
    if duplicates := [rank for rank, count in counts.items() if count > 1]:
        raise InputError(
            f"Several processes claim {format_ranks(duplicates)}: does another job use the same MASTER_PORT?"
        )
    if missing := set(range(size)) - counts.keys():
        raise InputError(
            f"Of {size} processes, {format_ranks(missing)} did not join within {seconds:g} s: "
            "see its own log, or raise cluster.join_seconds."
        )
    return sorted(present, key=lambda info: info.rank)


def _connect(env: DistributedEnv, this_rank: RankInfo, seconds: float) -> Any:
    """Another rank's side: tries to reach rank 0 until it listens. Returns the assignment, or the error's text."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            with socket.create_connection((env.host, env.port), timeout=min(seconds, 10)) as connection:
                _send(connection, this_rank)
                # This outlasts rank 0's own wait, so that its list of the missing ranks still arrives.
                return _receive(connection, seconds + 10)
        except (OSError, ValueError) as error:
            if time.monotonic() > deadline:
                return (
                    f"Rank 0 did not answer at {env.host}:{env.port} within {seconds:g} s ({error}): "
                    "see its own log, check MASTER_ADDR, or raise cluster.join_seconds."
                )
            time.sleep(0.2)
