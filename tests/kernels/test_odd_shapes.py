from tests.kernels.test_runtime import python


def test_empty_axes_and_unusual_ranks_pass_through_every_native_kernel():
    run = python("from tests.kernels.odd_shapes import main; main()", OMP_NUM_THREADS="2", OMP_WAIT_POLICY="passive")
    assert run.returncode == 0, f"{run.stdout.splitlines()[-1:]}\n{run.stderr}"
