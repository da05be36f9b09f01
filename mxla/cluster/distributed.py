"""Starts JAX's distributed runtime, once, if this process is one of several."""

import atexit
import collections
import dataclasses
import functools
import logging
import os
import socket
import sys
import threading
import time
from typing import Any, NoReturn

from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.environment import DistributedEnv, find_distributed_env, require_all_nodes, visible_gpus
from mxla.cluster.gpus import claim_memory_share
from mxla.cluster.output import flush_output
from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.rendezvous import RankInfo, rendezvous, require_all_used
from mxla.cluster.signals import undisturbed
from mxla.cluster.watchdog import watchdog
from mxla.config.machine import ClusterConfig
from mxla.errors import InputError

_HEARTBEAT_SECONDS = 100  # After this long without a sign of a process, JAX aborts the others.
_joined: list[ProcessGroup] = []


def init_distributed(config: ClusterConfig) -> ProcessGroup:
    """Comes before any use of a device. A runtime that the program has started itself is taken as it is."""
    import jax

    from mxla.cluster.devices import find_devices, installed

    claim_memory_share()
    start = time.perf_counter()
    if not _joined:
        on_cpu = jax.config.jax_platforms == "cpu"  # type: ignore[attr-defined]
        allotted = 0 if on_cpu else int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
        if jax.distributed.is_initialized():
            _form_group([], start)
        else:
            if (place := find_distributed_env()) is None:
                if allotted:
                    require_all_nodes(1)
                    require_all_used(len(visible_gpus()), allotted, socket.gethostname())
                return ProcessGroup(seconds=config.wait_seconds)
            where = socket.gethostname(), os.environ.get("MXLA_SITE", ""), [] if on_cpu else visible_gpus(), allotted
            versions = installed(r"mxla|jax|jaxlib|flax|optax|orbax-checkpoint|numpy|tokenizers|nvidia-nccl-cu\d+")
            gpus, hosts = rendezvous(place, RankInfo(place.rank, place.size, *where, versions), config.join_seconds)
            if allotted:
                require_all_nodes(len(set(hosts)))
            with undisturbed():  # Until there is a group, a process cannot tell the others that it leaves.
                _start_runtime(place, gpus, config)
                _form_group(hosts, start)
            if not gpus and hosts.count(hosts[place.rank]) > 1 and find_devices()[0].platform != "cpu":
                raise InputError("Without nvidia-smi, processes that share a host need CUDA_ or ROCR_VISIBLE_DEVICES.")
    if _joined[0].rank:
        logging.getLogger("mxla").setLevel(logging.ERROR)
    return dataclasses.replace(_joined[0], seconds=config.wait_seconds)


def _form_group(hosts: list[tuple[str, str]], start: float) -> None:
    from jax._src.distributed import global_state

    group = ProcessGroup(global_state.process_id, global_state.num_processes, global_state.client, tuple(hosts))
    _joined.append(dataclasses.replace(group, rendezvous_seconds=time.perf_counter() - start))
    _fail_together(_joined[0])


def abort(reason: str, status: int) -> NoReturn:
    """Ends this process, and with it the others."""
    abort_if_distributed(reason, status)
    flush_output()
    sys.exit(status)


def abort_if_distributed(reason: str, status: int) -> None:
    """Ends this process and the others, if it is one of several."""
    if _joined:
        _joined[0].abort(reason, status)


def open_devices(group: ProcessGroup, sites: int) -> list[Any]:
    """The whole job's, ready for programs that span its processes."""
    import jax

    from mxla.cluster.devices import find_devices

    devices = find_devices()
    if group.size > 1 and devices[0].platform == "cpu" and jax.__version_info__ < (0, 12):
        raise InputError(
            f"With jax {jax.__version__}, a reduce-scatter among CPU processes sometimes gives wrong sums. "
            "Install jax 0.12 or later, or use one process with JAX_NUM_CPU_DEVICES."
        )
    use_compilation_cache()
    return in_network_order(devices, group, sites)


def in_network_order(devices: list[Any], group: ProcessGroup, sites: int) -> list[Any]:
    """Site by site and host by host, however the launcher numbered the processes."""
    named = collections.Counter(site for site, _ in group.hosts)
    if any(named) and (len(named) != sites or len(set(named.values())) > 1):
        raise InputError(
            f"MXLA_SITE puts the processes in the sites {dict(named)}, but parallel.sites={sites} "
            "needs that many, of equal size."
        )
    if not group.hosts:
        return devices
    order, first = list(named), {host: rank for rank, host in reversed(list(enumerate(group.hosts)))}

    def place(device: Any) -> tuple[int, ...]:
        host = group.hosts[device.process_index]
        return order.index(host[0]), first[host], device.process_index

    return sorted(devices, key=place)


def _start_runtime(place: DistributedEnv, gpus: list[int], config: ClusterConfig) -> None:
    import jax
    from jax._src.lib import _jax

    address = f"{place.host}:{place.port}"
    if place.loopback:  # Gloo would listen on the host name's address, and only this private function says otherwise.
        _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    os.environ["no_grpc_proxy"] = place.host  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            address,
            place.size,
            place.rank,
            local_device_ids=gpus or None,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if place.loopback else None,
            initialization_timeout=max(round(config.join_seconds), 30),
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=max(round(config.wait_seconds), 30),
        )
    except RuntimeError as error:
        raise InputError(f"JAX cannot join the other processes: {error} Make the Trainer before any array.") from None


def _fail_together(group: ProcessGroup) -> None:
    watchdog().group = group
    show, done = sys.excepthook, threading.Event()

    def show_and_leave(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        group.abort(f"{kind.__name__}: {error}", 1)

    sys.excepthook = show_and_leave
    watcher = threading.Thread(target=group.watch, args=(done, watchdog().answer, watchdog().heard), daemon=True)
    watcher.start()
    # These run in reverse, and before JAX's own. A rank that fails then also ends the wait in JAX's.
    atexit.register(watcher.join, 5)
    atexit.register(done.set)
    atexit.register(group.exit)
