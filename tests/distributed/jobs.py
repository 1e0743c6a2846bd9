"""What the ranks run: `python -m tests.distributed.jobs FOLDER NAME...` calls the functions of those names."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np

import microdl
from microdl import distributed, nn, optim
from microdl.training import Trainer
from microdl.utils.data import DataLoader, DistributedSampler, Subset
from tests.training.runs import AtStep, linear, plain_trainer, points, rich_run

F = nn.functional
GLOBAL_BATCH = 8
SAMPLES = 17  # so the last global batch has one sample, and all ranks but one sit it out


class Branching(nn.Module):
    """One layer sees only the few samples that some ranks lack, and one is never used."""

    def __init__(self):
        super().__init__()
        self.conv, self.rare, self.unused = nn.Conv2d(1, 3, 2), nn.Linear(4, 3), nn.Linear(1, 1)

    def forward(self, points):
        output, chosen = self.conv(points.view(-1, 1, 2, 2)).flatten(1), points[:, :1] > 1.2
        return output + chosen * self.rare(points) if chosen.any() else output


def own_model():
    microdl.manual_seed(distributed.get_rank())  # unequal until rank 0's weights arrive
    model = Branching()
    return model, optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def trainer_run(folder):
    model, optimizer = own_model()
    batch_size = GLOBAL_BATCH // distributed.get_world_size()
    train, test = DataLoader(points(SAMPLES), batch_size, shuffle=True), points(7, seed=1)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.3, 3 * len(train))
    trainer = Trainer(model, optimizer, F.cross_entropy, scheduler=scheduler, metrics=["accuracy"], clip_grad_norm=1)
    history = trainer.fit(train, DataLoader(test, 3), epochs=3)
    padded = trainer.evaluate(DataLoader(test, 3, sampler=DistributedSampler(test)))
    numbers = [history[name] for name in ("loss", "accuracy", "val_loss", "val_accuracy")]
    return model.state_dict() | {
        "history": microdl.tensor(numbers),
        "padded": microdl.tensor(list(padded.values())),
        "predicted": trainer.predict(DataLoader(test, 1)),
    }


def ready_made_batches(folder):
    trainer = plain_trainer(accumulate=4 // distributed.get_world_size())
    trainer.fit(list(DataLoader(points(SAMPLES), 3)), epochs=2)
    return trainer.model.state_dict()


def own_uneven_data(folder):
    rank, size = distributed.get_rank(), distributed.get_world_size()
    trainer, mine = plain_trainer(metrics=["accuracy"]), Subset(points(SAMPLES), range(rank, SAMPLES, size))
    loader = DataLoader(mine, GLOBAL_BATCH // size)
    trainer.fit(loader, epochs=2)
    return trainer.model.state_dict() | {"results": microdl.tensor(list(trainer.evaluate(loader).values()))}


def hand_written_loop(folder):
    distributed.init_process_group("gloo")
    (module, optimizer), data = own_model(), points(32)
    model = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1e-5)
    sampler = DistributedSampler(data, seed=3)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches = iter(DataLoader(data, GLOBAL_BATCH // distributed.get_world_size(), sampler=sampler))
        for (first, first_labels), (second, second_labels) in zip(batches, batches, strict=True):
            optimizer.zero_grad()
            with model.no_sync():
                F.cross_entropy(model(first), first_labels).backward()
            F.cross_entropy(model(second), second_labels).backward()
            optimizer.step()
    assert module.unused.weight.grad is None
    return module.state_dict()


def joined_loop(folder):
    rank, size = distributed.get_rank(), distributed.get_world_size()
    model = nn.parallel.DistributedDataParallel(linear())
    optimizer, batches = optim.SGD(model.parameters(), 0.1), [points(4, seed).tensors for seed in range(3)]
    with model.join(divide_by_initial_world_size=False):
        for inputs, labels in batches if rank == size - 1 else batches[:1]:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return model.module.state_dict()


def collectives(folder):
    rank, size, ops = distributed.get_rank(), distributed.get_world_size(), distributed.ReduceOp
    ranks, last = list(range(size)), size - 1
    for op, expected in ((ops.SUM, sum(ranks)), (ops.AVG, last / 2), (ops.MAX, last), (ops.MIN, 0), (ops.PRODUCT, 0)):
        for dtype in (microdl.float64, microdl.bfloat16):
            value = microdl.tensor(rank, dtype=dtype)
            assert distributed.all_reduce(value, op, async_op=True).wait()
            assert value.item() == expected
    for op, ufunc in ((ops.BAND, np.bitwise_and), (ops.BOR, np.bitwise_or), (ops.BXOR, np.bitwise_xor)):
        expected = ufunc.reduce([1 + 2 ** (each + 1) for each in ranks])
        bits, flag = microdl.tensor(1 + 2 ** (rank + 1)), microdl.tensor(True)
        distributed.all_reduce(bits, op), distributed.all_reduce(flag, op)
        assert (bits.item(), flag.item()) == (expected, expected % 2)
    strided = microdl.arange(6).reshape(2, 3).T * (rank + 1)
    distributed.broadcast(strided, last)
    assert strided.tolist() == [[0, 3 * size], [size, 4 * size], [2 * size, 5 * size]]
    one, parts, joined = microdl.ones(1), [microdl.zeros(1) for _ in ranks], microdl.zeros(size)
    distributed.reduce(one, last)
    assert one.item() == (size if rank == last else 1)
    distributed.gather(microdl.tensor([-1.0 * rank]), parts if rank == 0 else None)
    distributed.scatter(one, parts if rank == 0 else None)
    assert one.item() == -rank
    distributed.all_gather(parts, -one)
    distributed.all_gather_into_tensor(joined, -one)
    assert [part.item() for part in parts] == joined.tolist() == ranks
    objects = [None] * size
    distributed.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": each} for each in ranks]
    objects = [rank]
    distributed.broadcast_object_list(objects, last)
    assert objects == [last]
    distributed.barrier()
    if size > 1:
        with np.testing.assert_raises_regex(
            RuntimeError, r"out of step.*rank 0 at: all_reduce.*\(1,\).*rank 1 at: .*\(2,\)"
        ):
            distributed.all_reduce(microdl.ones(rank + 1))
    return {}


def threads(folder):
    return {"threads": microdl.get_num_threads()}


def place(folder):
    return [distributed.get_rank(), distributed.get_world_size()]


def faulty(folder, fault=lambda: None):
    trainer = rich_run(folder, [AtStep(3, fault)] if distributed.get_rank() == 1 else [])
    return trainer.model.state_dict()


def exception(folder):
    faulty(folder, lambda: 1 / 0)


def exit_status(folder):
    faulty(folder, lambda: sys.exit(2))


def kill(folder):
    faulty(folder, lambda: os.kill(os.getpid(), signal.SIGKILL))


def terminate(folder):
    faulty(folder, lambda: signal.raise_signal(signal.SIGTERM))


def early_exception(folder):
    if is_rank_1_before_connecting():
        raise FileNotFoundError("no data on this machine")
    distributed.barrier()


def early_exit(folder):
    if is_rank_1_before_connecting():
        sys.exit("no data on this machine")
    distributed.barrier()


def never_connecting(folder):
    if is_rank_1_before_connecting():
        time.sleep(600)
    distributed.init_process_group(timeout=timedelta(seconds=0.5))


def is_rank_1_before_connecting():
    return "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK"))


def exception_while_others_work(folder):
    if distributed.get_rank() == 1:
        raise KeyError("alone")
    time.sleep(600)


def nan_on_one_rank(folder):
    data = points(8)
    data.tensors[0][7] = float("nan")
    plain_trainer().fit(DataLoader(data, 2), epochs=1)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {name: globals()[name](folder) for name in sys.argv[2:]}
    microdl.save(results, folder / f"rank{distributed.get_rank()}")
