"""SyncBatchNorm on several ranks is BatchNorm on their batches joined. The ranks run this file."""

import os
import subprocess
import sys

import pytest

import microdl
from microdl import distributed, nn
from tests.distributed.test_mpi import LOOPBACK, MPIEXEC, ROOT, needs_mpi


def network():
    microdl.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.BatchNorm1d(12, 1e-3, None, False)
    return nn.Sequential(*layers).double()


def compare_with_one_process():
    distributed.init_process_group()
    whole, shared = network(), nn.SyncBatchNorm.convert_sync_batchnorm(network())
    for sizes in ([4, 2], [0, 3]):
        x, weights = microdl.randn(sum(sizes), 2, 3, 3).double() + 100, microdl.randn(sum(sizes), 12).double()
        expected = whole(x)
        own = [each.split(sizes)[distributed.get_rank()] for each in (x, weights, expected)]
        (expected * weights).sum().backward()
        ((output := shared(own[0])) * own[1]).sum().backward()
        assert microdl.allclose(output, own[2])
    for ours, theirs in zip(shared.parameters(), whole.parameters(), strict=True):
        distributed.all_reduce(ours.grad)
        assert microdl.allclose(ours.grad, theirs.grad)
    assert all(microdl.allclose(*pair) for pair in zip(shared.buffers(), whole.buffers(), strict=True))
    print("agreed")


@needs_mpi
def test_two_ranks_with_unequal_batches():
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "tests.nn.test_sync_batchnorm"]
    environment = os.environ | LOOPBACK | {"MPIEXEC_TIMEOUT": "130"}
    job = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120)
    assert job.stdout.count("agreed") == 2, job.stderr


def test_conversion_keeps_the_tensors_and_alone_it_is_batch_norm():
    model, x = network().eval(), microdl.randn(4, 2, 3, 3).double()
    weight, converted = model[1].weight, nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(converted[1]) is nn.SyncBatchNorm and converted[1].weight is weight and not converted[1].training
    assert microdl.equal(converted.train()(x), network()(x))
    with pytest.raises(NotImplementedError, match="process groups"):
        nn.SyncBatchNorm(2, process_group=[0])


if __name__ == "__main__":
    compare_with_one_process()
