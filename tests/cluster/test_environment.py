"""Ranks, addresses and GPUs from launchers' variables. Nothing here opens a socket."""

import types

import pytest

from mxla import InputError
from mxla.cluster import environment
from mxla.cluster.distributed import in_network_order
from mxla.cluster.environment import DistributedEnv, find_distributed_env, first_host, visible_gpus
from mxla.cluster.process_group import ProcessGroup
from mxla.cluster.rendezvous import RankInfo, assign_devices

SRUN = {"SLURM_PROCID": "9", "SLURM_NTASKS": "32", "SLURM_STEP_NUM_TASKS": "16", "SLURM_JOB_ID": "7"}
SRUN |= {"SLURM_STEP_ID": "1", "SLURM_STEP_NODELIST": "gpu[08-09]"}
TORCH = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}
BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "a"}
GPUS = [f"GPU-{n}" for n in range(8)]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, None),
        (TORCH | {"RANK": "0", "WORLD_SIZE": "1"}, None),
        (BATCH_SCRIPT, None),
        (SRUN, DistributedEnv(9, 16, "gpu08", 20218)),
        (SRUN | TORCH, DistributedEnv(1, 2, "head", 29500)),
        (TORCH | {"TORCHELASTIC_RUN_ID": "x"}, DistributedEnv(1, 2, "head", 29501)),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, DistributedEnv(3, 4, "127.0.0.1", 20000)),
        (MPI | BATCH_SCRIPT, DistributedEnv(3, 4, "a", 20000)),
    ],
)
def test_a_place_comes_from_the_innermost_launcher(variables, place):
    assert find_distributed_env(variables) == place


JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[01-03]", "SLURM_NTASKS": "3", "SLURM_PROCID": "0"}


def step(number, nodes, tasks, task):
    variables = {"STEP_ID": number, "STEP_NODELIST": nodes, "STEP_NUM_TASKS": tasks, "PROCID": task}
    return JOB | {f"SLURM_{name}": str(value) for name, value in variables.items()}


@pytest.mark.parametrize(
    "names", [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"), ("RANK", "WORLD_SIZE")]
)
@pytest.mark.parametrize(
    "inherited",
    [
        [JOB, step(4, "gpu[02-03]", 2, 0), step(4, "gpu[02-03]", 2, 1)],
        [step(n, f"gpu0{n + 1}", 1, 0) for n in range(3)],
    ],
    ids=["daemons on the other nodes", "a step a node"],
)
def test_the_ranks_of_another_launcher_in_a_slurm_job_have_one_coordinator(names, inherited):
    places = [
        find_distributed_env(own | dict(zip(names, (str(rank), "3"), strict=True)))
        for rank, own in enumerate(inherited)
    ]
    assert places == [DistributedEnv(rank, 3, "gpu01", 20217) for rank in range(3)]


def test_the_coordinator_follows_the_launch_within_a_slurm_job():
    pmi = {"PMI_RANK": "1", "PMI_SIZE": "2"}
    assert find_distributed_env(step(4, "gpu[02-03]", 2, 1) | pmi) == DistributedEnv(
        1, 2, "gpu02", 20221
    )  # srun --mpi=pmi2
    assert find_distributed_env(step(4, "gpu02", 2, 1) | pmi | {"MPI_LOCALNRANKS": "2"}) == DistributedEnv(
        1, 2, "127.0.0.1", 20217
    )
    assert (
        len({find_distributed_env(JOB | MPI | {"PMIX_NAMESPACE": name}).port for name in ("prterun-1", "prterun-2")})
        == 2
    )


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (MPI, "MASTER_ADDR is not set"),
        ({"WORLD_SIZE": "2"}, "but not RANK"),
        (TORCH | {"RANK": "2"}, "RANK=2 must be less"),
        (TORCH | {"RANK": "one"}, "not a number"),
        (TORCH | {"MASTER_PORT": "70000"}, "no port"),
        ({"RANK": "1"}, "but not WORLD_SIZE"),
    ],
)
def test_variables_that_cannot_work_are_refused(variables, message):
    with pytest.raises(InputError, match=message):
        find_distributed_env(variables)


def test_nodes_that_slurm_has_allotted_to_the_step_must_all_be_used():
    environment.require_all_nodes(2, {"SLURM_JOB_NUM_NODES": "8", "SLURM_STEP_NUM_NODES": "2"})
    with pytest.raises(InputError, match="allotted 8 nodes, but the job runs on 1: start it with srun"):
        environment.require_all_nodes(1, {"SLURM_JOB_NUM_NODES": "8"})


def test_the_first_host_of_a_slurm_list():
    lists = ["a", "a1,b2", "gpu[003-005,009],cpu1", "r[1,3]n[07-08]-ib", "login,gpu[1-2]"]
    assert list(map(first_host, lists)) == ["a", "a1", "gpu003", "r1n07-ib", "login"]


def test_visible_gpus_have_the_drivers_names(monkeypatch):
    monkeypatch.setattr(environment.shutil, "which", lambda _: "nvidia-smi")
    answer = types.SimpleNamespace(returncode=0, stdout="\n".join(GPUS))
    monkeypatch.setattr(environment.subprocess, "run", lambda *_, **__: answer)
    assert visible_gpus({}) == GPUS
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "5,2"}) == ["GPU-5", "GPU-2"]
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": ""}) == []


def job(*seen, allotted=0, versions=()):
    """Two hosts with these processes each, numbered in turns."""
    places = [(host, gpus) for gpus in seen for host in "ab"]
    return [
        RankInfo(rank, len(places), host, "", gpus, allotted, {"jax": dict(versions).get(rank, "1")})
        for rank, (host, gpus) in enumerate(places)
    ]


@pytest.mark.parametrize(
    ("seen", "opened"),
    [
        ([GPUS], [list(range(8))]),
        ([GPUS] * 8, [[n] for n in range(8)]),
        ([[gpu] for gpu in GPUS], [[0]] * 8),
        ([GPUS[:4], GPUS[4:]], [[0, 1, 2, 3]] * 2),
    ],
    ids=["one a node", "one a GPU", "bound by the scheduler", "bound in halves"],
)
def test_each_process_opens_only_its_own_gpus(seen, opened):
    found = [own.gpus for own in assign_devices(job(*seen, allotted=8))]
    assert found[::2] == found[1::2] == opened


@pytest.mark.parametrize(
    ("attendees", "message"),
    [
        (job(GPUS, GPUS, GPUS), "3 processes on a cannot share its 8 GPUs"),
        (job(GPUS[:1], GPUS[1:2], allotted=8), "allotted 8 GPUs on a, but the job sees only 2"),
        (job(GPUS[:2], GPUS[1:3]), "some of the same GPUs"),
        (job(GPUS[:2], GPUS[2:3]), "Rank 2 on a has 1 GPUs, but rank 0 has 2"),
        (job(GPUS, versions={1: "2"}), "Rank 1 on b has jax 2 where rank 0 has 1"),
    ],
)
def test_unused_gpus_and_other_versions_are_refused(attendees, message):
    with pytest.raises(InputError, match=message):
        assign_devices(attendees)


def test_devices_are_ordered_by_site_and_host_whatever_the_ranks():
    hosts = (("west", "a"), ("east", "a"), ("west", "b"), ("east", "c")) * 2
    devices = [types.SimpleNamespace(process_index=rank) for rank in range(8)]
    group = ProcessGroup(size=8, hosts=hosts)
    assert [device.process_index for device in in_network_order(devices, group, 2)] == [0, 4, 2, 6, 1, 5, 3, 7]
    with pytest.raises(InputError, match=r"parallel\.sites=1"):
        in_network_order(devices, group, 1)
