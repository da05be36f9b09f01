"""The processes meet before JAX starts, which would abort without a word of who is missing."""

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
    rank: int
    size: int
    host: str
    site: str
    gpus: list[str]
    allotted: int  # The GPUs that the scheduler gave this host, if it says.
    versions: dict[str, str]


class DeviceAssignment(NamedTuple):
    gpus: list[int]  # Those of the visible ones that this process opens.
    hosts: list[tuple[str, str]]  # The site and the host of each rank.


def format_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    more = f" and {len(ranks) - 16} more" * (len(ranks) > 16)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"


def seat(attendees: Sequence[RankInfo]) -> list[DeviceAssignment]:
    """Takes all ranks, in order. Those that see the same GPUs share them equally."""
    for other in attendees:
        ours, theirs = attendees[0].versions, other.versions
        if different := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            how = ", ".join(f"{name} {theirs.get(name)} where rank 0 has {ours.get(name)}" for name in different)
            raise InputError(f"Rank {other.rank} on {other.host} has {how}: install the same everywhere.")
    sharing, taken = collections.defaultdict(list), collections.defaultdict[tuple, list[str]](list)
    for attendee in attendees:
        sharing[attendee.site, attendee.host, tuple(attendee.gpus)].append(attendee.rank)
    own: dict[int, list[int]] = {}
    for (site, host, gpus), ranks in sharing.items():
        each, unused = divmod(len(gpus), len(ranks))
        if unused:
            raise InputError(
                f"The {len(ranks)} processes on {host} cannot share its {len(gpus)} GPUs equally: "
                "start one process a node, or one a GPU."
            )
        own |= {rank: list(range(n * each, (n + 1) * each)) for n, rank in enumerate(ranks)}
        taken[site, host] += gpus
    for attendee in attendees:
        used = taken[attendee.site, attendee.host]
        if len(set(used)) < len(used):
            raise InputError(f"Processes on {attendee.host} see some of the same GPUs: give each its own, or all.")
        require_all_used(len(used), attendee.allotted, attendee.host)
        if len(own[attendee.rank]) != len(own[0]):
            raise InputError(
                f"Rank {attendee.rank} on {attendee.host} has {len(own[attendee.rank])} GPUs, but rank 0 has "
                f"{len(own[0])}: give all processes the same number."
            )
    hosts = [(attendee.site, attendee.host) for attendee in attendees]
    return [DeviceAssignment(own[attendee.rank], hosts) for attendee in attendees]


def require_all_used(used: int, allotted: int, host: str) -> None:
    if used < allotted:
        raise InputError(
            f"Slurm has allotted {allotted} GPUs on {host}, but the job sees only {used}: "
            "start one task for each, or ask for fewer."
        )


def rendezvous(place: DistributedEnv, me: RankInfo, seconds: float) -> DeviceAssignment:
    """All get their seats, or all get the same error."""
    answer = (_attend if place.rank else _call)(place, me, seconds)
    if isinstance(answer, str):
        raise InputError(answer)
    return DeviceAssignment(answer[0], list(map(tuple, answer[1])))


def _send(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket, seconds: float) -> Any:
    connection.settimeout(seconds)
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(2**24))


def _call(place: DistributedEnv, me: RankInfo, seconds: float) -> Any:
    deadline, present, connections = time.monotonic() + seconds, [me], list[socket.socket]()
    try:
        server = socket.create_server((place.host if place.loopback else "", place.port), backlog=place.size)
    except OSError as error:
        return f"Rank 0 cannot listen on port {place.port} ({error.strerror}): set another MASTER_PORT."
    with server:  # It is closed before anyone is answered, since JAX takes the port next.
        while len(present) < place.size and (left := deadline - time.monotonic()) > 0:
            server.settimeout(left)
            with contextlib.suppress(OSError, ValueError, TypeError):  # The deadline, or a stranger's probe.
                connection, _ = server.accept()
                present.append(RankInfo(*_receive(connection, 5)))
                connections.append(connection)
    try:
        seats = seat(_complete(present, seconds))
        answers: list[Any] = [seats[attendee.rank] for attendee in present]
    except InputError as error:
        answers = [str(error)] * len(present)
    for connection, answer in zip(connections, answers[1:], strict=True):
        with connection, contextlib.suppress(OSError):
            _send(connection, answer)
    return answers[0]


def _complete(present: list[RankInfo], seconds: float) -> list[RankInfo]:
    size, counts = present[0].size, collections.Counter(attendee.rank for attendee in present)
    if other := next((attendee for attendee in present if attendee.size != size), None):
        raise InputError(f"Rank {other.rank} on {other.host} expects {other.size} processes, but rank 0 {size}.")
    if twice := [rank for rank, count in counts.items() if count > 1]:
        raise InputError(f"Several processes claim {format_ranks(twice)}: does another job use the same MASTER_PORT?")
    if missing := set(range(size)) - counts.keys():
        raise InputError(
            f"Of {size} processes, {format_ranks(missing)} did not join within {seconds:g} s: "
            "see its own log, or raise cluster.join_seconds."
        )
    return sorted(present, key=lambda attendee: attendee.rank)


def _attend(place: DistributedEnv, me: RankInfo, seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while True:
        try:
            with socket.create_connection((place.host, place.port), timeout=min(seconds, 10)) as connection:
                _send(connection, me)
                return _receive(connection, seconds + 10)
        except (OSError, ValueError) as error:
            if time.monotonic() > deadline:
                return (
                    f"Rank 0 did not answer at {place.host}:{place.port} within {seconds:g} s ({error}): "
                    "see its own log, check MASTER_ADDR, or raise cluster.join_seconds."
                )
            time.sleep(0.2)
