import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import microdl
from microdl.utils import data
from microdl.utils.data import DataLoader, _workers

needs_fork = pytest.mark.skipif(not _workers.FORK_IS_SAFE, reason="workers need fork")


class Computed(data.Dataset):
    def __init__(self, size, function):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


NOISY = Computed(11, lambda index: np.array([index, microdl.rand(1).item(), np.random.rand(), random.random()]))


def listed(batches):
    return [batch.tolist() for batch in batches]


def stepped(loader, *position, **shard):
    return [None if step.batch is None else step.batch.tolist() for step in loader._steps(*position, **shard)]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": 2}, [[0, 1], [2, 3], [4]]),
        ({"batch_size": 2, "drop_last": True}, [[0, 1], [2, 3]]),
        ({"batch_size": 2, "sampler": [4, 0, 2]}, [[4, 0], [2]]),
        ({"batch_sampler": [[3], [1, 0]]}, [[3], [1, 0]]),
        ({"batch_size": None}, [0, 1, 2, 3, 4]),
        ({"batch_size": 3, "collate_fn": np.sum}, [3, 7]),
    ],
)
def test_batching(options, expected):
    loader = DataLoader(np.arange(5), **options)
    assert listed(loader) == expected and len(loader) == len(expected)


@pytest.mark.parametrize(
    "options",
    [
        *({"batch_size": 0}, {"batch_size": 2.5}, {"num_workers": -1}, {"shuffle": True, "sampler": [0]}),
        *({"batch_sampler": [[0]], "batch_size": 2}, {"batch_size": None, "drop_last": True}),
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DataLoader([1], **options)


def test_an_empty_dataset_is_named():
    with pytest.raises(ValueError, match="empty dataset"):
        DataLoader([], shuffle=True)


def test_a_collate_fn_gets_a_real_list_of_samples():
    [batch] = DataLoader(data.TensorDataset(microdl.arange(2), microdl.ones(2, 3)), 2, collate_fn=lambda batch: batch)
    assert type(batch) is list
    assert [(x.item(), y.shape) for x, y in batch] == [(0, (3,)), (1, (3,))]


def test_a_subclass_that_overrides_getitem_is_not_bypassed():
    class Indexed(data.TensorDataset):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    [batch] = DataLoader(data.Subset(Indexed(microdl.arange(3) * 10), [2, 1]), batch_size=2)
    assert listed(batch) == [[20, 10], [2, 1]]


def test_an_endless_sampler_is_read_lazily():
    loader = DataLoader(range(3), batch_size=1, sampler=itertools.cycle(range(3)))
    assert listed(itertools.islice(loader, 200)) == [[index % 3] for index in range(200)]


@pytest.mark.parametrize("name", ["batch_size", "sampler", "batch_sampler", "drop_last", "dataset"])
def test_a_built_loader_refuses_a_change_that_it_would_ignore(name):
    with pytest.raises(ValueError, match=name):
        setattr(DataLoader(range(8), 4), name, 2)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=needs_fork)])
def test_a_loop_may_go_on_after_a_bad_batch(workers):
    batches = iter(DataLoader(Computed(4, lambda index: 6 // (index - 1)), None, num_workers=workers))
    assert (len(batches), next(batches)) == (4, -6)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [6, 3]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(Computed(1, lambda _: next(iter(()))), num_workers=workers))


def test_a_loader_on_another_thread_draws_the_same_numbers():
    def load():
        generator = microdl.Generator().manual_seed(0)
        found.append(
            [each.item() for each in DataLoader([0, 1], collate_fn=lambda _: microdl.rand(1), generator=generator)]
        )

    found = []
    load()
    (thread := threading.Thread(target=load)).start()
    thread.join()
    assert found[0] == found[1]


@pytest.mark.parametrize("loads_in_main", [False, True])
@pytest.mark.parametrize("daemon", [False, True])
def test_a_loader_leaves_other_threads_numbers_alone(loads_in_main, daemon):
    inside, drawn, found = threading.Event(), threading.Event(), []
    batches = iter(DataLoader(Computed(1, lambda _: inside.set() or drawn.wait())))

    def seed():
        microdl.manual_seed(0), np.random.seed(0), random.seed(0)

    def draw():
        inside.wait(), found.append(NOISY[0].tolist()), drawn.set()

    seed()
    here, there = (batches.__next__, draw) if loads_in_main else (draw, batches.__next__)
    (thread := threading.Thread(target=there, daemon=daemon)).start()
    here(), thread.join(), draw(), seed()
    assert found == [NOISY[0].tolist(), NOISY[0].tolist()]


@needs_fork
def test_a_seed_gives_the_same_batches_at_any_worker_count():
    def two_epochs(workers):
        microdl.manual_seed(1)
        loader = DataLoader(NOISY, batch_size=2, shuffle=True, num_workers=workers)
        return listed(loader) + listed(loader)

    batches = two_epochs(0)
    assert batches == two_epochs(1) == two_epochs(3)
    noise = np.concatenate(batches)[:, 1:]
    assert len(np.unique(noise)) == noise.size  # no draw repeats, in any batch, epoch or library


@pytest.mark.parametrize("owner", ["loader", "sampler"])
def test_a_generator_fixes_the_order(owner):
    def order(seed):
        generator = microdl.Generator().manual_seed(seed)
        if owner == "loader":
            return listed(DataLoader(range(20), 20, shuffle=True, generator=generator))
        return listed(DataLoader(range(20), 20, sampler=data.RandomSampler(range(20), generator=generator)))

    assert order(0) == order(0) != order(1)


def test_steps_leave_the_global_random_state_alone():
    def draws_after(action):
        microdl.manual_seed(0), np.random.seed(0), random.seed(0)
        action()
        return NOISY[0].tolist()

    assert draws_after(lambda: stepped(DataLoader(NOISY, 2, shuffle=True), 5, 0)) == draws_after(lambda: None)


@pytest.mark.parametrize("own_generator", [False, True])
def test_an_epoch_starts_anywhere_without_loading_what_came_before(own_generator):
    loaded = []
    dataset = Computed(11, lambda index: loaded.append(index) or NOISY[index])
    sampler = data.RandomSampler(dataset, generator=microdl.Generator() if own_generator else None)
    loader = DataLoader(dataset, batch_size=2, sampler=sampler)
    whole = stepped(loader, 5, 1)
    loaded.clear()
    assert stepped(loader, 5, 1, 4) == whole[4:]
    assert len(loaded) == 3
    assert stepped(loader, 5, 2) != whole


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 5), st.booleans(), st.integers(0, 3))
@example(400, 2, 3, False, 0)  # more batches than a sampler is read ahead
def test_ranks_together_see_the_batches_of_one_larger_loader(size, batch_size, ranks, drop_last, start):
    loader = DataLoader(range(size), batch_size, shuffle=True, drop_last=drop_last)
    expected = stepped(DataLoader(range(size), batch_size * ranks, shuffle=True, drop_last=drop_last), 5, 1)
    assert loader._step_count(ranks) == len(expected)
    by_rank = (loader._steps(5, 1, start, rank, ranks) for rank in range(ranks))
    for whole, *parts in zip(expected[start:], *by_rank, strict=True):
        assert [index for part in parts if part.samples for index in part.batch.tolist()] == whole
        assert sum(part.samples for part in parts) == len(whole)


def test_a_distributed_sampler_is_told_the_epoch_and_not_split_again():
    sampler = data.DistributedSampler(range(8), 2, 1)
    loader = DataLoader(range(8), 4, sampler=sampler)
    assert stepped(loader, 0, 3, rank=1, ranks=2) == [list(sampler)]
    assert (sampler.epoch, loader._step_count(2)) == (3, 1)


@needs_fork
class TestWorkers:
    def test_they_are_told_who_they_are(self):
        started = []
        dataset = Computed(4, lambda _: np.array([*started, data.get_worker_info().id]))
        loader = DataLoader(dataset, None, num_workers=2, worker_init_fn=started.append)
        assert listed(loader) == [[0, 0], [1, 1], [0, 0], [1, 1]]
        assert data.get_worker_info() is None

    def test_large_tasks_and_batches_do_not_block_the_pipe(self):
        dataset = data.TensorDataset(microdl.arange(400_000))
        loader = DataLoader(dataset, 100_000, num_workers=1, timeout=30)
        assert [batch[-1].item() for [batch] in loader] == [99_999, 199_999, 299_999, 399_999]

    def test_an_exception_reaches_the_caller_after_the_good_batches(self):
        batches = iter(DataLoader(Computed(9, lambda index: 6 // (3 - index)), None, num_workers=2))
        assert list(itertools.islice(batches, 3)) == [2, 3, 6]
        with pytest.raises(ZeroDivisionError, match=r"(?s)worker 1.*<lambda>"):
            next(batches)

    def test_an_exception_that_cannot_be_pickled_keeps_its_text(self):
        class LocalError(Exception): ...

        def fail(index):
            raise LocalError("bad sample")

        with pytest.raises(RuntimeError, match="LocalError: bad sample"):
            list(DataLoader(Computed(1, fail), num_workers=1))

    def test_a_dead_or_stuck_worker_is_reported(self):
        with pytest.raises(RuntimeError, match="exited unexpectedly"):
            list(DataLoader(Computed(9, os._exit), num_workers=1))
        with pytest.raises(RuntimeError, match="timed out"):
            list(DataLoader(Computed(1, lambda _: time.sleep(60)), num_workers=1, timeout=0.05))

    def test_they_end_with_the_loop(self):
        for pid in DataLoader(Computed(99, lambda _: os.getpid()), None, num_workers=1):
            assert is_running(pid)
            break
        assert not is_running(pid)

    def test_convolution_in_a_worker_after_a_threaded_one(self):
        x, weight = microdl.randn(4, 16, 32, 32), microdl.randn(16, 16, 3, 3)
        dataset = Computed(1, lambda _: microdl.nn.functional.conv2d(x, weight))
        threads = microdl.get_num_threads()
        microdl.set_num_threads(2)
        try:
            expected = dataset[0]
            [result] = DataLoader(dataset, None, num_workers=1, timeout=30)
        finally:
            microdl.set_num_threads(threads)
        np.testing.assert_allclose(result.numpy(), expected.numpy(), atol=1e-4)

    @pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
    def test_none_survives_ctrl_c_or_a_killed_parent(self, name):
        program = """
import os, signal, time, microdl
signal.signal(signal.SIGINT, signal.default_int_handler)
for pid in microdl.utils.data.DataLoader(range(999), num_workers=2, collate_fn=lambda batch: os.getpid()):
    print(pid, flush=True)
    time.sleep(0.05)
"""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **pipes) as process:
            workers = [int(process.stdout.readline()) for _ in range(2)]
            (os.killpg if name == "SIGINT" else os.kill)(process.pid, signal.Signals[name])
            _, errors = process.communicate(timeout=30)  # returns once the workers too have let go of the pipes
        assert errors.count("KeyboardInterrupt") == (name == "SIGINT")
        assert not any(map(is_running, workers))
