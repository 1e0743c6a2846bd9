"""Telling from the environment whether a launcher started this process as one rank of several."""

import os
from pathlib import Path
from typing import NamedTuple

# Each launcher's variables for the rank and, if it tells that, the number of ranks. mpiexec may run inside a Slurm
# step and inherit its variables, so those that Slurm can set too come last.
_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "PMI_ID": None,
    "PMI_RANK": "PMI_SIZE",
    "PALS_RANKID": None,
    "PMIX_RANK": None,
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}


class Launch(NamedTuple):
    """What a launcher says of this process. None is for what it does not say."""

    rank: int | None
    size: int | None

    def __str__(self) -> str:
        return f"this process as rank {self.rank}" if self.size is None else f"{self.size} processes"


def announced_launch() -> Launch:
    """The launcher's word. With no launcher, that is rank 0 of 1."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun: MPI will not connect these, and the error says so
        return Launch(_number("RANK"), _number("WORLD_SIZE") or 1)
    ignored = _misleading_variables()
    for rank, size in _VARIABLES.items():
        if rank not in ignored and (size or rank) in os.environ:
            return Launch(_number(rank), _number(size) if size else None)
    return Launch(0, 1)


def _misleading_variables() -> list[str]:
    """Slurm's own ranks where they describe no MPI job, or describe it less well than SLURM_PROCID does."""
    slurms_pmix = os.environ.get("PMIX_NAMESPACE", "slurm" if "SLURM_STEP_NUM_TASKS" in os.environ else "")
    ignored = ["PMIX_RANK"] if slurms_pmix.startswith("slurm") else []
    if _in_slurm_shell():
        ignored.append("SLURM_PROCID")
        if _number("PMI_SIZE") == _number("SLURM_STEP_NUM_TASKS") and "MPI_LOCALNRANKS" not in os.environ:
            ignored.append("PMI_RANK")  # from `srun --mpi=pmi2`, as no mpiexec has left its mark
    return ignored


def _in_slurm_shell() -> bool:
    """Whether this process was typed into the shell of `srun --pty`, whose other tasks have ended at once."""
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID"):
        return False
    # An srun typed into that shell hands the variable on. Its task is this process, or a script that reads a pipe.
    task = _number("SLURM_TASK_PID")
    return task != os.getpid() and not Path(f"/proc/{task}/fd/0").is_fifo()


def _number(variable: str) -> int | None:
    return int(os.environ[variable]) if variable in os.environ else None
