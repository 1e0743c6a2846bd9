from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from PIL import Image

import microdl
from microdl.utils import data

Point = namedtuple("Point", "x y")


def generator(seed=0):
    return microdl.Generator().manual_seed(seed)


def test_datasets_compose():
    squares = data.TensorDataset(microdl.arange(5), microdl.arange(5) ** 2)
    joined = data.Subset(squares, [4, 1]) + data.ConcatDataset([[], squares])
    assert len(joined) == 7
    assert [int(y) for _, y in joined] == [16, 1, 0, 1, 4, 9, 16]
    assert int(joined[-7][0]) == 4


@pytest.mark.parametrize("indices", [[3, 0], np.array([3, 0]), microdl.tensor([3, 0])])
def test_a_subset_takes_any_kind_of_indices(indices):
    subset = data.Subset(data.TensorDataset(microdl.arange(5) * 10), indices)
    assert next(iter(data.DataLoader(subset, batch_size=2)))[0].tolist() == [30, 0]


def test_tensor_dataset_names_a_mismatch():
    with pytest.raises(ValueError, match=r"\(3, 2\), \(4,\)"):
        data.TensorDataset(microdl.ones(3, 2), microdl.ones(4))
    with pytest.raises(TypeError, match="ndarray"):
        data.TensorDataset(np.ones(3))


@pytest.mark.parametrize(("lengths", "sizes"), [([8, 3], [8, 3]), ([0.5, 0.3, 0.2], [6, 3, 2]), ([11, 0], [11, 0])])
def test_random_split_deals_every_sample_once(lengths, sizes):
    parts = data.random_split(range(11), lengths, generator())
    assert [len(part) for part in parts] == sizes
    assert sorted(sample for part in parts for sample in part) == list(range(11))
    assert parts[0].indices == data.random_split(range(11), lengths, generator())[0].indices != list(range(sizes[0]))


@pytest.mark.parametrize("lengths", [[8, 2], [12, -1], [0.5, 0.4]])
def test_random_split_refuses_wrong_lengths(lengths):
    with pytest.raises(ValueError, match="11 samples"):
        data.random_split(range(11), lengths)


def test_random_samplers():
    sampler = data.RandomSampler(range(20), generator=generator())
    first, second = list(sampler), list(sampler)
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert len(set(data.RandomSampler(range(50), replacement=True, generator=generator()))) < 50
    assert sorted(data.SubsetRandomSampler([9, 4, 7])) == [4, 7, 9]


def test_weighted_sampler_follows_its_weights():
    counts = np.bincount(list(data.WeightedRandomSampler(microdl.tensor([1.0, 0, 3]), 4000, generator=generator())))
    np.testing.assert_allclose(counts / 4000, [0.25, 0, 0.75], atol=0.03)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]
    with pytest.raises(ValueError, match="negative"):
        data.WeightedRandomSampler([2, -1], 1)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [1, 9, 10])
def test_unshuffled_samplers_match_pytorch(size, drop_last):
    theirs = pytest.importorskip("torch").utils.data

    def indices(module):
        samplers = [module.DistributedSampler(range(size), 3, rank, False, drop_last=drop_last) for rank in range(3)]
        samplers.append(module.BatchSampler(module.SequentialSampler(range(size)), 3, drop_last))
        return [(len(sampler), list(sampler)) for sampler in samplers]

    assert indices(data) == indices(theirs)


def test_distributed_sampler_shares_one_shuffle_for_each_epoch():
    samplers = [data.DistributedSampler(range(12), 3, rank) for rank in range(3)]
    before = list(samplers[0])
    for sampler in samplers:
        sampler.set_epoch(1)
    assert sorted(index for sampler in samplers for index in sampler) == list(range(12))
    assert list(samplers[0]) != before
    assert len(data.DistributedSampler(range(12))) == 12


def described(value):
    if hasattr(value, "dtype"):
        return str(value.dtype).rpartition(".")[2], value.tolist()
    if isinstance(value, dict):
        return type(value), {key: described(item) for key, item in value.items()}
    return (type(value), [described(item) for item in value]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize(
    "sample",
    [
        *(1, 0.5, True, "text", np.float32(1), np.uint8(2), np.ones((2, 3), np.int16).T),
        *((1, "a", [0.5, 2]), Point(np.ones(2), 3), OrderedDict(image=np.ones(1), meta={"id": 7})),
    ],
    ids=repr,
)
def test_collation_matches_pytorch(sample):
    theirs = pytest.importorskip("torch").utils.data
    assert described(data.default_collate([sample] * 2)) == described(theirs.default_collate([sample] * 2))
    assert described(data.default_convert(sample)) == described(theirs.default_convert(sample))


@pytest.mark.parametrize(
    ("batch", "kind", "message"),
    [
        ([microdl.ones(3, 4, 4), microdl.ones(3, 4, 5)], RuntimeError, r"\(3, 4, 4\).*\(3, 4, 5\).*Resize"),
        ([np.ones(1), np.ones(2)], RuntimeError, "equal sizes"),
        ([[1], [1, 2]], RuntimeError, "equal lengths"),
        ([Image.new("L", (1, 1))], TypeError, "ToTensor"),
        ([None], TypeError, "NoneType.*collate_fn"),
    ],
)
def test_collation_names_the_cure(batch, kind, message):
    with pytest.raises(kind, match=message):
        data.default_collate(batch)
