"""A process's place in its job, read from its launcher's variables. Nothing is asked of the network."""

import os
import re
import shutil
import subprocess
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from mxla.errors import InputError

# The innermost launcher first: torchrun or mpirun may itself run under Slurm.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")  # From the mpirun of Open MPI and of MPICH.
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class DistributedEnv(NamedTuple):
    rank: int
    size: int
    host: str  # Where the first process listens.
    port: int

    @property
    def loopback(self) -> bool:
        return self.host == "localhost" or self.host.startswith("127.")


def find_distributed_env(variables: Mapping[str, str] = os.environ) -> DistributedEnv | None:
    """None for a process that is alone."""

    def number(name: str, default: int = 0) -> int:
        if not (text := variables.get(name, str(default)).strip()).isdecimal():
            raise InputError(f"The variable {name}={text!r} is not a number.")
        return int(text)

    names = next((pair for pair in _RANK_AND_SIZE if all(name in variables for name in pair)), None)
    if names is None:
        if number("WORLD_SIZE") > 1:
            raise InputError("WORLD_SIZE is set, but not RANK: give each process its own, from 0.")
        if number("RANK"):
            raise InputError("RANK is set, but not WORLD_SIZE: set it to the number of processes.")
        return None
    if names[1] == "SLURM_NTASKS" and not {"SLURM_STEP_ID", "SLURM_STEP_NODELIST"} & variables.keys():
        return None  # This is the batch script itself, which runs once.
    rank, size = map(number, names)
    if rank >= size:
        raise InputError(f"{names[0]}={rank} must be less than {names[1]}={size}.")
    if size == 1:
        return None
    # The coordinator may follow only from what all ranks see alike. Another launcher starts some of its ranks from
    # the batch script and others from steps of its own, so they share Slurm's job, but no step.
    nodes, launch = variables.get("SLURM_JOB_NODELIST"), zlib.crc32(variables.get("PMIX_NAMESPACE", "").encode())
    if names[0] == "SLURM_PROCID" or _is_task_of_srun(rank, size, variables):
        nodes, launch = variables.get("SLURM_STEP_NODELIST") or nodes, number("SLURM_STEP_ID")
    elif size in map(number, _LOCAL_SIZES):
        nodes = "127.0.0.1"
    if not (host := variables.get("MASTER_ADDR") or (nodes and first_host(nodes))):
        raise InputError(f"This is one of {size} processes, but MASTER_ADDR is not set: set it to rank 0's host.")
    port = number("MASTER_PORT", 20000 + (31 * number("SLURM_JOB_ID") + launch) % 10000)
    port += "TORCHELASTIC_RUN_ID" in variables  # torchrun's own store listens on MASTER_PORT.
    if not 0 < port < 2**16:
        raise InputError(f"MASTER_PORT={port} is no port: use one from 1024 to 65535.")
    return DistributedEnv(rank, size, host, port)


def _is_task_of_srun(rank: int, size: int, variables: Mapping[str, str]) -> bool:
    """Whether the ranks are the tasks of one step under other names, as `srun --mpi=pmi2` or a wrapper gives them."""
    if any(name in variables for name in ("OMPI_COMM_WORLD_RANK", *_LOCAL_SIZES)):
        return False
    return (variables.get("SLURM_PROCID"), variables.get("SLURM_STEP_NUM_TASKS")) == (str(rank), str(size))


def require_all_nodes(used: int, variables: Mapping[str, str] = os.environ) -> None:
    allotted = int(variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_JOB_NUM_NODES") or 0)
    if used < allotted:
        raise InputError(f"Slurm has allotted {allotted} nodes, but the job runs on {used}: start it with srun.")


def first_host(nodes: str) -> str:
    """Of a Slurm list such as `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def query_gpus(*fields: str) -> list[list[str]]:
    """These fields of nvidia-smi for each GPU, without units. Empty where it is missing or fails."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return [line.strip().split(", ") for line in answer.stdout.splitlines()] if answer.returncode == 0 else []


def visible_gpus(variables: Mapping[str, str] = os.environ) -> list[str]:
    """Names that two processes of a host have in common exactly if they see the same GPUs."""
    # nvidia-smi honours Slurm's cgroups, under which every process counts from 0.
    names = [uuid for (uuid,) in query_gpus("uuid")]
    listed = next((variables[name] for name in _VISIBLE if name in variables), None)
    if listed is None:
        return names
    chosen = [entry for entry in listed.replace(" ", "").split(",") if entry not in ("", "-1")]
    return [names[int(entry)] if entry.isdecimal() and int(entry) < len(names) else entry for entry in chosen]
