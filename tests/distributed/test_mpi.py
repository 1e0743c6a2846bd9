"""Real MPI jobs on this machine, over shared memory and over loopback TCP."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import microdl
from microdl import distributed, nn
from microdl.distributed._launcher import announced_launch
from tests.distributed import jobs
from tests.training.runs import assert_same_weights, linear

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))
needs_mpi = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec")

LOOPBACK = {"FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "lo", "HYDRA_IFACE": "lo"}
TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
RUNS = ["trainer_run", "ready_made_batches", "own_uneven_data", "hand_written_loop", "joined_loop", "collectives"]


def launch(folder, ranks, names, options=(), **variables):
    """Run a job. One that hangs fails by the timeout, which the launcher applies too, so that no rank is left."""
    environment = os.environ | LOOPBACK | {"MPIEXEC_TIMEOUT": "130"} | variables
    environment.pop("OMP_NUM_THREADS", None)
    command = [MPIEXEC, *options, "-n", str(ranks), sys.executable, "-m", "tests.distributed.jobs", folder, *names]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120)


def results_of(job, folder, ranks):
    assert job.returncode == 0, job.stderr
    return [microdl.load(folder / f"rank{rank}") for rank in range(ranks)]


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """The results of the same code in one process, on the same global batches."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    results = {name: getattr(jobs, name)(tmp_path) for name in RUNS}
    distributed.destroy_process_group()
    return results


@needs_mpi
@pytest.mark.parametrize("transport", [{}, TCP], ids=["shared memory", "tcp"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_end_as_one_process_does(ranks, transport, alone, tmp_path):
    job = launch(tmp_path, ranks, [*RUNS, "threads"], **transport)
    results = results_of(job, tmp_path, ranks)
    for result in results:
        for name in RUNS:
            assert_same_weights(result[name], alone[name], 1e-5)
            assert_same_weights(result[name], results[0][name])
        assert result["threads"]["threads"] <= max(1, os.cpu_count() // ranks)
    assert [line[:9] for line in job.stdout.splitlines()] == ["epoch 1/3", "epoch 2/3", "epoch 3/3"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return results_of(launch(folder, 2, ["faulty"]), folder, 2)[0]["faulty"]


@needs_mpi
@pytest.mark.parametrize(
    ("fault", "message", "saved_step"),
    [
        ("exception", "ZeroDivisionError", 2),
        ("exit_status", "rank 1 at: the end of the script", 2),
        ("kill", "", 2),
        ("terminate", "interrupted after step 3", 3),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_and_it_resumes(fault, message, saved_step, unbroken, tmp_path):
    job = launch(tmp_path, 2, [fault])
    assert job.returncode != 0
    assert message in job.stdout + job.stderr
    job = launch(tmp_path, 2, ["faulty"])
    for result in results_of(job, tmp_path, 2):
        assert_same_weights(result["faulty"], unbroken)
    assert job.stdout.count(f"epoch 2, after step {saved_step}") == 1


@needs_mpi
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("early_exception", "no data on this machine"),
        ("early_exit", "no data on this machine"),
        ("exception_while_others_work", "KeyError"),
        ("nan_on_one_rank", "the loss is nan at step 2"),
    ],
)
def test_other_faults_end_the_job(fault, message, tmp_path):
    job = launch(tmp_path, 2, [fault])
    assert job.returncode != 0
    assert message in job.stderr


@pytest.mark.parametrize(
    ("prelude", "variable", "message"),
    [
        ("import sys; sys.modules['mpi4py'] = None", "PMI_SIZE", "pip install mpi4py"),
        pytest.param("", "OMPI_COMM_WORLD_SIZE", "started 2 processes, but MPI connects 1", marks=needs_mpi),
        pytest.param("", "PALS_RANKID", "as rank 2, but MPI connects 1", marks=needs_mpi),
    ],
)
def test_a_launcher_that_cannot_connect_its_processes_is_an_error(prelude, variable, message):
    script = f"{prelude}\nimport microdl\nmicrodl.Trainer(microdl.nn.Linear(1, 1))"
    environment = os.environ | LOOPBACK | {variable: "2"}
    job = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert job.returncode != 0
    assert message in job.stderr


@needs_mpi
def test_a_launcher_that_does_not_tell_the_size(tmp_path):
    job = launch(tmp_path, 2, ["place"], options=["-pmi-port"])
    assert [result["place"] for result in results_of(job, tmp_path, 2)] == [[0, 2], [1, 2]]


@needs_mpi
def test_a_rank_that_never_comes_is_not_waited_for(tmp_path):
    job = launch(tmp_path, 2, ["never_connecting"])
    assert job.returncode != 0
    assert "did not join the MPI job in 0.5 s" in job.stderr


SHELL = "SLURM_PTY_PORT=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4"


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ("", 1),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", 1),  # a batch script
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4", 4),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0", 1),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_SIZE=1 PMI_ID=0", None),
        ("PMIX_RANK=0", None),
        ("PALS_RANKID=0", None),
        (SHELL, 1),
        (f"{SHELL} PMI_RANK=0 PMI_SIZE=4", 1),
        (f"{SHELL} PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0", 1),
        (f"{SHELL} PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=4", 4),  # mpiexec, typed into that shell
        (f"{SHELL} OMPI_COMM_WORLD_SIZE=2", 2),
        (f"{SHELL} SLURM_TASK_PID=OURS", 4),  # and srun
        (f"{SHELL} SLURM_PROCID=1", 4),
    ],
)
def test_which_environments_are_a_job(variables, size, monkeypatch):
    settings = variables.replace("OURS", str(os.getpid())).split()
    monkeypatch.setattr(os, "environ", dict(setting.split("=") for setting in settings))
    assert announced_launch().size == size


def test_importing_under_a_launcher_changes_nothing():
    script = """import sys
before = sys.exit, sys.excepthook
import microdl.distributed, microdl.training
sys.exit(3 if before == (sys.exit, sys.excepthook) else 4)"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PMI_SIZE": "2"}).returncode == 3


def test_without_a_launcher_there_is_one_rank(alone):
    assert (distributed.get_rank(), distributed.get_world_size(), distributed.is_initialized()) == (0, 1, False)
    with pytest.raises(RuntimeError, match="told rank 1 of 2, but this is rank 0 of 1"):
        distributed.init_process_group("gloo", rank=1, world_size=2)
    with pytest.raises(ValueError, match="a rank from 0 to 0, got 1"):
        distributed.broadcast(microdl.ones(1), 1)


def test_data_parallel_changes_only_the_keys():
    layer, inputs = linear(), microdl.ones(2, 4)
    model = nn.DataParallel(layer, device_ids=[0, 1])
    assert list(model.state_dict()) == ["module.weight", "module.bias"]
    assert model(inputs).tolist() == layer(inputs).tolist()
