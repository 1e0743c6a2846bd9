"""Workers that persist, read streams, are spawned, or answer out of order."""

import copy
import multiprocessing.spawn  # now, or it would keep the mock of get_start_method
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

import microdl
from microdl.utils import data
from microdl.utils.data import DataLoader, _workers
from tests.utils.test_dataloader import Computed, is_running, listed, needs_fork, stepped

pytestmark = needs_fork


def shards_of(library):
    class Shards(library.IterableDataset):
        def __iter__(self):
            worker = library.get_worker_info()
            return iter(range(100 * worker.id, 100 * worker.id + [7, 0, 3][worker.id]))

    return Shards()


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"batch_size": 2, "drop_last": True}, {"batch_size": None}])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_stream_comes_in_pytorchs_order(options):
    theirs = pytest.importorskip("torch").utils.data
    expected = [np.asarray(each).tolist() for each in theirs.DataLoader(shards_of(theirs), num_workers=3, **options)]
    loader = DataLoader(shards_of(data), num_workers=3, persistent_workers=True, **options)
    next(iter(loader))
    for _ in range(2):
        assert [np.asarray(each).tolist() for each in loader] == expected


def test_a_streams_workers_draw_apart_and_know_their_common_seed():
    class Noise(data.IterableDataset):
        def __iter__(self):
            worker = data.get_worker_info()
            return ((worker.seed - worker.id, microdl.initial_seed() - worker.id, random.random()) for _ in range(1))

    loader = DataLoader(Noise(), None, num_workers=2)
    epochs = [list(loader), list(loader)]
    assert all(len({seed for row in epoch for seed in row[:2]}) == 1 for epoch in epochs)
    assert len({row[2] for epoch in epochs for row in epoch}) == 4


def test_a_stream_resumes_and_is_shared_among_ranks():
    loader = DataLoader(shards_of(data), 2, num_workers=3)
    assert stepped(loader, 5, 0, 2) == stepped(loader, 5, 0)[2:]
    parts = [batch for rank in range(2) for batch in stepped(loader, 5, 0, rank=rank, ranks=2)]
    assert sorted(each for batch in parts for each in batch or ()) == [*range(7), 200, 201, 202]


def test_persistent_workers_keep_their_state_and_end_with_the_loader():
    calls = iter(range(99))
    dataset = Computed(3, lambda index: (os.getpid(), index, next(calls)))
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    (pid, _, _), *_ = loader
    assert list(loader) == [[pid, index, 3 + index] for index in range(3)]
    assert next(iter(loader))[:2] == next(iter(loader))[:2] == [pid, 0]  # what was loaded ahead is dropped
    assert next(iter(copy.copy(loader)))[0] != pid
    assert [(a[1], b[1]) for a, b in zip(loader, loader, strict=True)] == [(0, 0), (1, 1), (2, 2)]
    last = next(iter(loader))[0]
    del loader
    assert not is_running(pid) and not is_running(last)


def test_out_of_order_a_slow_batch_holds_up_no_other():
    go = multiprocessing.Event()
    dataset = Computed(6, lambda index: index if index or go.wait(60) else None)
    batches = iter(DataLoader(dataset, None, num_workers=2, prefetch_factor=1, in_order=False))
    assert [next(batches) for _ in range(5)] == [1, 2, 3, 4, 5]
    go.set()
    assert list(batches) == [0]


def test_pytorchs_generator_is_seeded_too():
    torch = pytest.importorskip("torch")

    def draws(workers):
        microdl.manual_seed(0)
        loader = DataLoader(Computed(4, lambda _: torch.rand(()).item()), None, num_workers=workers)
        return [*loader, *loader]

    assert draws(0) == draws(2) and len(set(draws(2))) == 8


def test_an_error_arrives_while_large_tasks_are_on_their_way():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Computed(10**6, lambda index: 1 // (index - 150_000)), 100_000, num_workers=1))


def test_a_failed_start_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(2), num_workers=1, worker_init_fn=lambda number: 1 / number))


def test_a_workers_children_can_be_ended():
    def status(_):
        child = subprocess.Popen(["sleep", "60"])
        child.terminate()
        return child.wait()

    assert list(DataLoader(Computed(1, status), None, num_workers=1)) == [-signal.SIGTERM]


def test_a_daemon_may_have_workers():
    daemon = multiprocessing.get_context("fork").Process(
        target=list, args=[DataLoader([1], num_workers=1)], daemon=True
    )
    daemon.start(), daemon.join()
    assert daemon.exitcode == 0


SCRIPT = """
import multiprocessing, os, random, re, sys, threading, time, microdl
from microdl.utils.data import DataLoader, _workers, get_worker_info

class Noisy:
    def __init__(self, count):
        self.count, self.ballast = count, microdl.zeros(10**5)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.count.value += 1
        return index + microdl.rand(()).item() + random.random()

def epoch(**options):
    microdl.manual_seed(0)
    count = multiprocessing.get_context("spawn").Value("i")
    return [each.tolist() for each in DataLoader(Noisy(count), 2, True, **options)], count.value

def stall(batch):
    print(os.getpid(), flush=True)
    re.match("(a+)+b", "a" * 99) if sys.argv[1] == "main" else time.sleep(99)  # with the GIL, or without
"""


def start(folder, code, *arguments):
    (folder / "script.py").write_text(SCRIPT + code)
    paths = {"PYTHONPATH": os.path.dirname(microdl.__path__[0])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, folder / "script.py", *arguments], env=os.environ | paths, **pipes)


def test_spawned_workers_give_the_same_batches(tmp_path):
    code = """
if __name__ == "__main__":
    _workers.FORK_IS_SAFE = False
    assert epoch() == epoch(num_workers=1) == epoch(num_workers=1, multiprocessing_context="forkserver")
    kept = DataLoader([1], num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    print(*kept)  # and the script still ends
"""
    assert start(tmp_path, code).communicate(timeout=120) == ("tensor([1])\n", "")


def test_spawning_names_what_it_needs(tmp_path, monkeypatch):
    _, errors = start(tmp_path, "epoch(num_workers=1, multiprocessing_context='spawn')").communicate(timeout=120)
    assert '__name__ == "__main__"' in errors.splitlines()[-1]
    monkeypatch.setattr(_workers, "FORK_IS_SAFE", False)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: None)
    with pytest.raises(Exception, match="collate_fn and worker_init_fn that pickle"):
        listed(DataLoader([1], num_workers=1, collate_fn=lambda batch: batch))


@pytest.mark.parametrize("thread", ["main", "other"])
def test_a_stalled_worker_ends_with_a_killed_parent(tmp_path, thread):
    if thread == "main" and sys.platform != "linux":
        pytest.skip("only Linux ends a worker that holds the GIL")
    code = "loading = threading.Thread(target=list, args=[DataLoader([1], num_workers=1, collate_fn=stall)])\n"
    with start(
        tmp_path, code + ("loading.run()" if thread == "main" else "loading.start(); loading.join()"), thread
    ) as process:
        worker = int(process.stdout.readline())
        process.kill()
        try:
            process.communicate(timeout=30)  # returns once the worker too has let go of the pipes
        except subprocess.TimeoutExpired:
            os.kill(worker, signal.SIGKILL)
            raise
