"""Reads a process's rank, its coordinator and its GPUs from the variables of torchrun, mpirun or Slurm.

This is the `env://` half of `init_process_group`: `distributed.py` then connects the processes, and nothing here uses
the network. The coordinator is rank 0's host and port. In Slurm, a job is an allocation of nodes, a step is one `srun`
within it, and a task is one of that step's processes.
"""

import os
import re
import shutil
import subprocess
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from mxla.errors import InputError

# The variables that hold the rank and the world size. The innermost launcher comes first, since torchrun or mpirun
# may itself run under Slurm.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")  # Ranks on this host, from Open MPI and from MPICH.
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class DistributedEnv(NamedTuple):
    """A process's rank, the world size, and the address at which the processes meet."""

    rank: int
    size: int
    host: str  # Where the first process listens.
    port: int

    @property
    def loopback(self) -> bool:
        return self.host == "localhost" or self.host.startswith("127.")


def find_distributed_env(variables: Mapping[str, str] = os.environ) -> DistributedEnv | None:
    """Returns this process's place in a job of several, or None if it is alone.

    Raises `InputError` if the variables are incomplete or invalid. Under torchrun, the port is MASTER_PORT + 1.
    """
    names = next((pair for pair in _RANK_AND_SIZE if all(name in variables for name in pair)), None)
    if names is None:
        if _number(variables, "WORLD_SIZE") > 1:
            raise InputError("WORLD_SIZE is set, but not RANK: give each process its own, from 0.")
        if _number(variables, "RANK"):
            raise InputError("RANK is set, but not WORLD_SIZE: set it to the number of processes.")
        return None
    rank_name, size_name = names
    if size_name == "SLURM_NTASKS" and not {"SLURM_STEP_ID", "SLURM_STEP_NODELIST"} & variables.keys():
        return None  # This is the batch script itself, which runs once.
    rank = _number(variables, rank_name)
    size = _number(variables, size_name)
    if rank >= size:
        raise InputError(f"{rank_name}={rank} must be less than {size_name}={size}.")
    if size == 1:
        return None
    in_slurm_step = rank_name == "SLURM_PROCID" or _is_task_of_srun(rank, size, variables)
    host, port = _coordinator(variables, size, in_slurm_step=in_slurm_step)
    return DistributedEnv(rank, size, host, port)


def _number(variables: Mapping[str, str], name: str, default: int = 0) -> int:
    text = variables.get(name, str(default)).strip()
    if not text.isdecimal():
        raise InputError(f"The variable {name}={text!r} is not a number.")
    return int(text)


def _coordinator(variables: Mapping[str, str], size: int, *, in_slurm_step: bool) -> tuple[str, int]:
    """Returns rank 0's host and port: MASTER_ADDR and MASTER_PORT, or defaults from what all ranks see alike.

    A launcher other than srun starts some ranks from the batch script and others from steps of its own. They share
    Slurm's job but no step, so only the tasks of one step may use that step's variables.
    """
    nodes = variables.get("SLURM_JOB_NODELIST")
    launch_id = zlib.crc32(variables.get("PMIX_NAMESPACE", "").encode())  # Tells apart the launches of one job.
    if in_slurm_step:
        nodes = variables.get("SLURM_STEP_NODELIST") or nodes
        launch_id = _number(variables, "SLURM_STEP_ID")
    elif any(_number(variables, name) == size for name in _LOCAL_SIZES):  # All ranks are on this machine.
        nodes = "127.0.0.1"
    host = variables.get("MASTER_ADDR") or (nodes and first_host(nodes))
    if not host:
        raise InputError(f"This is one of {size} processes, but MASTER_ADDR is not set: set it to rank 0's host.")
    # All ranks derive the same port, from 20000 to 29999, and other jobs or launches on the host likely get another.
    default_port = 20000 + (31 * _number(variables, "SLURM_JOB_ID") + launch_id) % 10000
    port = _number(variables, "MASTER_PORT", default_port)
    if "TORCHELASTIC_RUN_ID" in variables:
        port += 1  # torchrun's own store listens on MASTER_PORT.
    if not 0 < port < 2**16:
        raise InputError(f"MASTER_PORT={port} is no port: use one from 1024 to 65535.")
    return host, port


def _is_task_of_srun(rank: int, size: int, variables: Mapping[str, str]) -> bool:
    """Whether the ranks are the tasks of one step under other names, as `srun --mpi=pmi2` or a wrapper gives them."""
    if any(name in variables for name in ("OMPI_COMM_WORLD_RANK", *_LOCAL_SIZES)):
        return False  # mpirun has started the ranks, so any step's variables are only inherited from it.
    return (variables.get("SLURM_PROCID"), variables.get("SLURM_STEP_NUM_TASKS")) == (str(rank), str(size))


def require_all_nodes(used: int, variables: Mapping[str, str] = os.environ) -> None:
    """Refuses a job whose `used` nodes are fewer than Slurm has allotted, as when it is started without srun."""
    allotted = int(variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_JOB_NUM_NODES") or 0)
    if used < allotted:
        raise InputError(f"Slurm has allotted {allotted} nodes, but the job runs on {used}: start it with srun.")


def first_host(nodes: str) -> str:
    """Returns the first host of a Slurm node list: `gpu03` for `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def query_gpus(*fields: str) -> list[list[str]]:
    """Returns these fields of nvidia-smi for each GPU, without units. Empty if the tool is missing or fails.

    If the tool hangs for two minutes, this raises `subprocess.TimeoutExpired`.
    """
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return [line.strip().split(", ") for line in answer.stdout.splitlines()] if answer.returncode == 0 else []


def visible_gpus(variables: Mapping[str, str] = os.environ) -> list[str]:
    """Returns a name for each GPU that this process sees. Processes of one host use the same name for the same GPU."""
    # UUIDs, not indices: under Slurm's cgroups, which nvidia-smi honours, every process numbers its own GPUs from 0.
    names = [uuid for (uuid,) in query_gpus("uuid")]
    listed = next((variables[name] for name in _VISIBLE if name in variables), None)
    if listed is None:
        return names
    chosen = [entry for entry in listed.replace(" ", "").split(",") if entry not in ("", "-1")]
    return [names[int(entry)] if entry.isdecimal() and int(entry) < len(names) else entry for entry in chosen]
