"""Who a process is, by what its launcher has set."""

import subprocess
import sys

import pytest
from harness import need

import seedbank

IN_SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NODEID=0 SLURM_LOCALID=0"
SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_NODEID=1 SLURM_LOCALID=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4"


def join_with(variables, monkeypatch, **arguments):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    return seedbank.join("job", **arguments)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, "")),
        (
            "RANK=9 WORLD_SIZE=16 GROUP_RANK=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2",
            (9, 16, "node1"),
        ),
        ("PADDLE_TRAINER_ID=5 PADDLE_TRAINERS_NUM=8 PADDLE_LOCAL_SIZE=4", (5, 8, "node1")),
        (IN_SBATCH, (0, 1, "node0")),
        (f"{IN_SBATCH} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 CROSS_RANK=1", (5, 8, "node1")),
        (f"{IN_SBATCH} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_RANK=1", (5, 8, "node1")),
        # With --map-by node, nothing tells which node this is.
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_RANK=2", (5, 8, "member5")),
        (f"{IN_SBATCH} PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1", (5, 8, "node2")),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", (5, 8, "member4")),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", (1, 2, "")),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8 CUDA_VISIBLE_DEVICES=0,1,2,3", (5, 8, "node1")),
        (f"{SRUN} CUDA_VISIBLE_DEVICES=0", (5, 8, "node1.task1")),
        (f"{SRUN} SLURM_GPUS_PER_TASK=2", (5, 8, "node1.task1")),
        (f"{SRUN} SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=0,1", (5, 8, "node1.task1")),
        (f"{SRUN} SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none", (5, 8, "node1")),
        (
            f"{IN_SBATCH} SLURM_GPUS_PER_TASK=8 RANK=3 WORLD_SIZE=8 LOCAL_RANK=3 GROUP_RANK=0",
            (3, 8, "node0"),
        ),
    ],
)
def test_the_launcher_says_who_this_is(run, monkeypatch, variables, expected):
    joined = join_with(variables, monkeypatch)
    assert (joined.member, joined.members, joined.node, joined.root_seed) == (*expected, 1234)


@pytest.mark.parametrize(
    "variables", ["LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", "PMIX_RANK=3", "PMI_SIZE=2"]
)
def test_one_of_several_that_cannot_be_told_apart_is_refused(run, monkeypatch, variables):
    with pytest.raises(seedbank.InvalidArgumentError, match="has several processes"):
        join_with(variables, monkeypatch)
    assert join_with(variables, monkeypatch, member=1, members=2).members == 2


def test_under_mpich(run):
    need("mpiexec.hydra")
    program = (
        "import os, seedbank; r = seedbank.join('job'); os.write(1, f'{r} {r.node}\\n'.encode())"
    )
    command = ["mpiexec.hydra", "-n", "3", sys.executable, "-c", program]
    lines = sorted(subprocess.check_output(command, text=True).splitlines())
    assert lines == [f"<seedbank.Run 'job', member {it} of 3> node0" for it in range(3)]
