"""What torch.distributed, or the launcher, tells a process about itself."""

import os

from seedbank._base import world
from seedbank.errors import InvalidArgumentError

# The innermost launcher comes first, since torchrun and mpirun are often started by srun. A batch
# script has SLURM_NTASKS without being one of those tasks, so it is the step's count that is read.
_MEMBERS = [
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]
# Lightning's launcher, for one, sets only some of these.
_SIGNS_OF_OTHERS = {
    **{rank: 0 for rank, _ in _MEMBERS},
    **{size: 1 for _, size in _MEMBERS},
    "LOCAL_RANK": 0,
    "PMIX_RANK": 0,
    "PMI_ID": 0,
}
# From torchrun, Lightning and DeepSpeed.
_NODES = ["GROUP_RANK", "NODE_RANK", "CROSS_RANK"]
# From Open MPI, and from the launcher of MPICH and Intel MPI. Neither numbers its nodes.
_MPI_PLACES = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
]
_LOCAL_RANKS = ["LOCAL_RANK", *(local for *_, local in _MPI_PLACES), "SLURM_LOCALID"]


def membership(member: int | None, members: int | None) -> tuple[int, int]:
    """Returns this process's member number and the number of members.

    What was not given comes from the process group, or else from the launcher's variables. It
    raises `InvalidArgumentError` if those do not say, or if there is no such member.
    """
    found = world.membership() or _from_variables()
    if members is None:
        members = found[1] if found else _require_alone()
    if member is None:
        if members > 1 and not found:
            raise InvalidArgumentError(f"say which of the {members} members this is, with member=")
        member = found[0] if found and members > 1 else 0
    if not 0 <= member < members:
        raise InvalidArgumentError(f"there is no member {member} among {members}, counting from 0")
    return member, members


def node() -> str:
    """Returns a label for this node, which stays the same when the job moves to other hosts.

    Processes share a label only if a device's index means the same device to each of them.
    """
    if "SEEDBANK_NODE" in os.environ:
        return os.environ["SEEDBANK_NODE"]
    name = next(filter(os.environ.get, _LOCAL_RANKS), None)
    if name and (local_rank := _number(name)) > 0 and _has_gpus_of_its_own(name, local_rank):
        return f"{_host() or 'node0'}.task{local_rank}"
    return _host()


def _from_variables() -> tuple[int, int] | None:
    names = next((pair for pair in _MEMBERS if all(map(os.environ.get, pair))), None)
    return names and (_number(names[0]), _number(names[1]))


def _require_alone() -> int:
    for name, most in _SIGNS_OF_OTHERS.items():
        if _number(name) > most:
            raise InvalidArgumentError(
                f"{name} is {os.environ[name]}, so the job has several processes, but no launcher "
                "that seedbank knows says which this is; do this after init_process_group, or give "
                "member= and members="
            )
    return 1


def _host() -> str:
    for name in filter(os.environ.get, _NODES):
        return f"node{_number(name)}"
    # These go before SLURM_NODEID, which mpirun passes on from the batch script to every node.
    for names in _MPI_PLACES:
        if all(map(os.environ.get, names[:2])):
            rank, local_size = _number(names[0]), max(_number(names[1]), 1)
            is_in_blocks = _number(names[2], rank % local_size) == rank % local_size
            return f"node{rank // local_size}" if is_in_blocks else f"member{rank}"
    if os.environ.get("SLURM_NODEID"):
        return f"node{_number('SLURM_NODEID')}"
    if os.environ.get("PADDLE_TRAINER_ID") and os.environ.get("PADDLE_LOCAL_SIZE"):
        return f"node{_number('PADDLE_TRAINER_ID') // max(_number('PADDLE_LOCAL_SIZE'), 1)}"
    first_on_host = _number("RANK") - _number("LOCAL_RANK", _number("RANK"))
    return f"member{first_on_host}" if first_on_host > 0 else ""


def _has_gpus_of_its_own(source: str, local_rank: int) -> bool:
    """Returns whether each task's first GPU is its own cuda:0, as with Slurm's --gpus-per-task."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    visible = 0 if listed in ("", "-1") else listed.count(",") + 1
    if source != "SLURM_LOCALID" and _number("SLURM_LOCALID") != local_rank:
        return 0 < visible <= local_rank
    if 0 < visible < max(local_rank + 1, _number("SLURM_GPUS_ON_NODE")):
        return True
    if binding := os.environ.get("SLURM_GPU_BIND"):
        return not binding.endswith("none")
    return "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")


def _number(name: str, otherwise: int = 0) -> int:
    try:
        return int(os.environ.get(name) or otherwise)
    except ValueError:
        raise InvalidArgumentError(f"{name} is {os.environ[name]!r}, not a number") from None
