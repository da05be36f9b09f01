"""`init_distributed`: joins the other processes of the job, if there are any, and returns the `Job`.

It is the counterpart of `torch.distributed.init_process_group`. A *job* is all processes of one launch, and a rank is a
process, which may drive several GPUs. The `ProcessGroup` here exchanges small values between hosts, through the
`client` of JAX's coordination service, which is None in a lone process. The collectives between GPUs are compiled by
XLA instead. A *site* is a data centre, which a process names in MXLA_SITE, and `hosts` lists each rank's (site, host
name).
"""

import atexit
import collections
import dataclasses
import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from mxla.cluster import jax_compat
from mxla.cluster.caches import use_compilation_cache
from mxla.cluster.environment import DistributedEnv, find_distributed_env, require_all_nodes, visible_gpus
from mxla.cluster.gpus import claim_memory_share
from mxla.cluster.output import flush_output
from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.rendezvous import RankInfo, rendezvous, require_all_used
from mxla.cluster.signals import deferring_stop_signals
from mxla.cluster.timers import Timers
from mxla.cluster.watchdog import Watchdog
from mxla.config.machine import ClusterConfig
from mxla.errors import InputError

_HEARTBEAT_SECONDS = 100  # After this long without a sign of a process, JAX aborts the others.
# The packages whose versions must be the same on every rank.
_COMPARED_PACKAGES = r"mxla|jax|jaxlib|flax|optax|orbax-checkpoint|numpy|tokenizers|nvidia-nccl-cu\d+"


class Job(NamedTuple):
    """What code needs to run as one process of a job. `init_distributed` makes it, and callers pass it down."""

    group: ProcessGroup
    watchdog: Watchdog  # Ends the job if some work misses its deadline.
    timers: Timers  # The wall time of each phase, such as data loading or compiling.

    @property
    def rank(self) -> int:
        return self.group.rank

    def with_run_folder(self, folder: Path | None) -> "Job":
        """Returns a copy whose missed deadlines dump their stacks in this run folder."""
        return self._replace(watchdog=dataclasses.replace(self.watchdog, folder=folder))

    def with_group(self, group: ProcessGroup) -> "Job":
        """Returns a copy with another process group, and the same watchdog thread and timers."""
        return self._replace(group=group, watchdog=dataclasses.replace(self.watchdog, group=group))


_job: Job | None = None  # JAX's distributed runtime starts once in a process, so later calls reuse its job.


def init_distributed(config: ClusterConfig) -> Job:
    """Returns this process's job, and joins the other processes on the first call. Call it before any use of a device.

    A distributed runtime that the program has started itself is taken as it is. Otherwise this raises `InputError` if a
    rank does not join, the ranks differ in their packages or number of GPUs, or GPUs that Slurm allotted would be idle.
    Once joined, an uncaught exception in any process ends them all, and ranks other than 0 log only errors.
    """
    global _job
    claim_memory_share()  # Raises XLA's share of GPU memory, which JAX reads when it first opens the devices.
    if _job is None:
        watchdog = Watchdog()
        _job = Job(watchdog.group, watchdog, watchdog.timers)
    if _job.group.client is None:
        _join_other_processes(config)
    if _job.rank:  # Only rank 0 logs anything short of an error.
        logging.getLogger("mxla").setLevel(logging.ERROR)
    if _job.group.client is None:  # A lone process shares no counters or abort hooks between its trainers.
        return _job.with_group(ProcessGroup(seconds=config.wait_seconds))
    return _job.with_group(dataclasses.replace(_job.group, seconds=config.wait_seconds))


def _join_other_processes(config: ClusterConfig) -> None:
    """Starts JAX's distributed runtime and forms the process group. Does neither in a lone process."""
    import jax

    from mxla.cluster.devices import find_devices, installed

    start = time.perf_counter()
    on_cpu = jax.config.jax_platforms == "cpu"  # type: ignore[attr-defined]
    allotted_gpus = 0 if on_cpu else int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    if jax.distributed.is_initialized():  # The program has started the runtime itself, so the hosts are not known.
        _form_group(hosts=[], start=start)
        return
    env = find_distributed_env()  # The rank, world size and address, from the launcher's environment variables.
    if env is None:
        if allotted_gpus:  # Refuses to leave idle any of the nodes or GPUs that Slurm has allotted.
            require_all_nodes(1)
            require_all_used(len(visible_gpus()), allotted_gpus, socket.gethostname())
        return
    this_rank = RankInfo(
        rank=env.rank,
        size=env.size,
        host=socket.gethostname(),
        site=os.environ.get("MXLA_SITE", ""),
        gpus=[] if on_cpu else visible_gpus(),
        allotted=allotted_gpus,
        versions=installed(_COMPARED_PACKAGES),
    )
    gpus, hosts = rendezvous(env, this_rank, config.join_seconds)  # `gpus` are the local ids that this rank is to use.
    if allotted_gpus:
        require_all_nodes(len(set(hosts)))
    # Stop signals are put off, since until there is a group a process cannot tell the others that it leaves.
    with deferring_stop_signals():
        _start_runtime(env, gpus, config)
        _form_group(hosts, start)
    shares_host = hosts.count(hosts[env.rank]) > 1
    # Without `gpus`, each process has opened every GPU of its host.
    if not gpus and shares_host and find_devices()[0].platform != "cpu":
        raise InputError("Without nvidia-smi, processes that share a host need CUDA_ or ROCR_VISIBLE_DEVICES.")


def _start_runtime(env: DistributedEnv, gpus: list[int], config: ClusterConfig) -> None:
    """Calls `jax.distributed.initialize` with everything given, so that JAX detects nothing by itself."""
    import jax

    address = f"{env.host}:{env.port}"
    if env.loopback:
        jax_compat.bind_gloo_to_loopback()
    # An HTTP proxy must not be used to reach the coordinator. With that settled, JAX need not warn about proxies.
    os.environ["no_grpc_proxy"] = env.host  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            address,
            env.size,
            env.rank,
            local_device_ids=gpus or None,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if env.loopback else None,
            initialization_timeout=max(round(config.join_seconds), 30),
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=max(round(config.wait_seconds), 30),
        )
    except RuntimeError as error:
        raise InputError(f"JAX cannot join the other processes: {error} Make the Trainer before any array.") from None


def _form_group(hosts: list[tuple[str, str]], start: float) -> None:
    """Gives this process's job the process group of JAX's runtime, which must be running.

    `start` is the `time.perf_counter()` at which the joining began.
    """
    global _job
    assert _job is not None
    rank, size, client = jax_compat.runtime_state()
    group = ProcessGroup(rank, size, client, tuple(hosts), rendezvous_seconds=time.perf_counter() - start)
    _job = _job.with_group(group)
    _fail_together(_job)


def _fail_together(job: Job) -> None:
    """Makes an uncaught exception or an early exit of any process end all the others."""
    group, watchdog, _ = job
    show_exception = sys.excepthook

    def show_and_abort(error_type: type[BaseException], error: BaseException, traceback: Any) -> None:
        show_exception(error_type, error, traceback)
        group.abort(f"{error_type.__name__}: {error}", 1)

    sys.excepthook = show_and_abort
    # Until `done`, a thread watches for another rank's failure or exit. It also answers a rank whose watchdog asks what
    # this one is doing.
    done = threading.Event()
    watcher = threading.Thread(
        target=group.watch, args=(done, watchdog.answer_inquiry, watchdog.thread.note_heartbeat), daemon=True
    )
    watcher.start()
    # Exit handlers run in reverse order, so these run before JAX's own, which waits for all ranks. A rank that fails
    # then also ends that wait.
    atexit.register(watcher.join, 5)  # It waits at most 5 seconds.
    atexit.register(done.set)
    atexit.register(group.announce_exit)


def process_rank() -> int:
    """Returns this process's rank without joining a job. A process that has joined none is rank 0."""
    return _job.rank if _job else 0


def abort(reason: str, status: int) -> NoReturn:
    """Ends this process with an exit status, and with it any others of its job."""
    abort_if_distributed(reason, status)
    flush_output()
    sys.exit(status)


def abort_if_distributed(reason: str, status: int) -> None:
    """Ends all processes of the job if this one has joined any, and otherwise returns."""
    if _job and _job.group.client is not None:
        _job.group.abort(reason, status)


def process_watchdog() -> Watchdog:
    """Returns the watchdog of the job that this process has joined, or a new one if it has joined none.

    This is for code that no job can be passed to, such as a model that a user calls under `jax.jit`.
    """
    return _job.watchdog if _job else Watchdog()


def open_devices(group: ProcessGroup, sites: int) -> list[Any]:
    """Returns the devices of the whole job, sorted by site and host, and turns on the compilation cache.

    `sites` is the number of data centres, `parallel.sites`. If MXLA_SITE is set, it must name that many, of equal size.
    Raises `InputError` if it does not, if JAX cannot open the devices, or for several CPU processes before jax 0.12.
    """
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
    """Sorts devices site by site and host by host, however the launcher numbered the processes."""
    ranks_per_site = collections.Counter(site for site, _ in group.hosts)
    names_sites = any(ranks_per_site)  # Without MXLA_SITE, every site's name is empty.
    if names_sites and (len(ranks_per_site) != sites or len(set(ranks_per_site.values())) > 1):
        raise InputError(
            f"MXLA_SITE puts the processes in the sites {dict(ranks_per_site)}, but parallel.sites={sites} "
            "needs that many, of equal size."
        )
    if not group.hosts:
        return devices
    site_order = list(ranks_per_site)
    first_rank: dict[tuple[str, str], int] = {}
    for rank, host in enumerate(group.hosts):
        first_rank.setdefault(host, rank)

    def position(device: Any) -> tuple[int, int, int]:
        site, host = group.hosts[device.process_index]
        return site_order.index(site), first_rank[site, host], device.process_index

    return sorted(devices, key=position)
