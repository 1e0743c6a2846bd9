import datetime
import io
import os
import pickle
import random
import struct
import tarfile
import zipfile
from argparse import Namespace
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest

import microdl
from microdl.serialization._reading import read

# Written by PyTorch 2.13: {"weight": arange(6.0).reshape(2, 3).T, "epoch": 3}
SAMPLE = Path(__file__).with_name("pytorch.pth")


def altered(tmp_path, changes, compression=zipfile.ZIP_STORED):
    """A copy of the sample with some of its entries replaced."""
    with zipfile.ZipFile(SAMPLE) as source, zipfile.ZipFile(tmp_path / "bad.pth", "w", compression) as copy:
        for name in source.namelist():
            copy.writestr(name, changes.get(name.partition("/")[2], source.read(name)))
    return tmp_path / "bad.pth"


def test_the_sample_loads_without_pytorch():
    loaded = microdl.load(SAMPLE)
    assert (loaded["weight"].tolist(), loaded["epoch"]) == ([[0, 3], [1, 4], [2, 5]], 3)


@pytest.mark.parametrize("zipped", [True, False])
def test_every_type_and_layout_matches_pytorch(tmp_path, zipped):
    torch = pytest.importorskip("torch")
    base = torch.arange(48.0).reshape(2, 2, 3, 4)
    types = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float64"]
    tensors = [base.to(getattr(torch, name)) for name in types] + [
        *(base[1, :, 1:, ::2], base[1, 1, 1, 1], base[:0], base[0, 0, 0].expand(3, 4), torch.empty(0)),
        *(base.to(memory_format=torch.channels_last), torch.nn.Parameter(base)),
    ]
    torch.save(tensors, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    for loaded, expected in zip(microdl.load(tmp_path / "w.pth"), tensors, strict=True):
        assert (loaded.shape, loaded.tolist()) == (expected.shape, expected.tolist())
        assert (f"torch.{loaded.dtype.name}", loaded.requires_grad) == (str(expected.dtype), expected.requires_grad)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_training_checkpoint_loads(protocol):
    torch = pytest.importorskip("torch")
    model = torch.nn.BatchNorm1d(2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    extras = {"best": np.float64(0.5), "milestones": Counter([3]), "shape": torch.Size([2]), "seen": {1}}
    extras["args"] = Namespace(lr=0.1, data=Path("/data/photos"))
    buffer = io.BytesIO()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "extras": extras}
    torch.save(state, buffer, pickle_protocol=protocol)
    buffer.seek(0)
    loaded = microdl.load(buffer, map_location="cpu")
    assert list(loaded["model"]) == list(model.state_dict())
    assert loaded["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    assert loaded["optimizer"]["state"][1]["exp_avg"].tolist() == optimizer.state[model.bias]["exp_avg"].tolist()
    assert loaded["extras"] == extras
    assert type(loaded["extras"]["args"]) is Namespace


def test_a_whole_model_is_explained(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "model.pth")
    with pytest.raises(pickle.UnpicklingError, match=r"model\.pth.*Linear.*allow-list"):
        microdl.load(tmp_path / "model.pth")


@pytest.mark.parametrize("weights_only", [None, False])
def test_pickled_code_does_not_run(tmp_path, weights_only):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(RuntimeError, match=r"bad\.pth.*mkdir.*allow-list"):
        microdl.load(altered(tmp_path, {"data.pkl": pickle.dumps(MakesAFolder())}), weights_only=weights_only)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"data/0": bytes(20)}, "claims more than the 5 elements"),
        ({"data/0": bytes(10**6)}, "the limit is 100 times"),
        ({"byteorder": b"big"}, "big-endian"),
        ({"data.pkl": b"\x80\x04\x8e" + (2**40).to_bytes(8, "little")}, "only 0 remain"),
        ({"data.pkl": b"\x80\x02})" + b"q\0h\0\x86" * 45 + b"Ns."}, "far too long"),  # a key of 2**45 tuples
        ({"data.pkl": b"cbuiltins\nset\n()" + b"q\0h\0\x86" * 45 + b"tR."}, "far too long"),
        ({"data.pkl": b"cbuiltins\nset\n(cbuiltins\nrange\n(I99999999999\ntRtR."}, "range in place of a list"),
        ({"data.pkl": b"cbuiltins\nbytearray\n(I99999999999\ntR."}, "int"),
        ({"data.pkl": b"cnumpy\nndarray\n(I99999999999\ntR."}, "calls ndarray"),
        ({"data.pkl": b"]q\0h\0a."}, "contains itself"),
    ],
)
def test_false_claims_are_refused(tmp_path, changes, reason):
    with pytest.raises(RuntimeError, match=rf"bad\.pth.*{reason}"):
        microdl.load(altered(tmp_path, changes, zipfile.ZIP_DEFLATED))


def test_a_pickle_cannot_change_the_class_of_its_arguments(tmp_path):
    sets_an_attribute = b"cargparse\nNamespace\n(N}Vplanted\nI1\nstb."
    with pytest.raises(RuntimeError, match="changes a type"):
        microdl.load(altered(tmp_path, {"data.pkl": sets_an_attribute}))
    assert not hasattr(Namespace, "planted")


def test_cut_off_and_foreign_zip_files_are_refused(tmp_path):
    (tmp_path / "half.pth").write_bytes(SAMPLE.read_bytes()[:700])
    with pytest.raises(RuntimeError, match=r"half\.pth.*cut off"):
        microdl.load(tmp_path / "half.pth")
    np.savez(tmp_path / "arrays.npz", np.ones(2))
    with pytest.raises(RuntimeError, match=r"arrays\.npz.*not one that torch\.save wrote"):
        microdl.load(tmp_path / "arrays.npz")


def test_a_damaged_pickle_loads_or_is_named(tmp_path):
    with zipfile.ZipFile(SAMPLE) as archive:
        original = archive.read("pytorch/data.pkl")
    stream, refusals = random.Random(0), 0
    for _ in range(200):
        damaged = bytearray(original)
        damaged[stream.randrange(len(damaged))] = stream.randrange(256)
        try:
            microdl.load(altered(tmp_path, {"data.pkl": bytes(damaged)}))
        except RuntimeError as error:
            assert "bad.pth" in str(error)
            refusals += 1
    assert refusals > 100


def test_deep_nesting_is_refused_before_it_is_built(tmp_path):
    with zipfile.ZipFile(tmp_path / "deep.pth", "w") as archive:
        archive.writestr(
            "deep/data.pkl", b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns."
        )  # a tuple in a tuple... as a key
    with pytest.raises(RuntimeError, match=r"deep\.pth.*nests more than 100"):
        microdl.load(tmp_path / "deep.pth")


def through_pytorch(value, **options):
    pytest.importorskip("torch").save(value, file := io.BytesIO(), **options)
    file.seek(0)
    return file


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_ordinary_extras_load(protocol, zipped):
    torch = pytest.importorskip("torch")
    grid = np.arange(24.0).reshape(2, 3, 4)
    extras = [
        *(grid, grid, grid.T, grid.transpose(1, 0, 2), grid[:0], grid > 3, np.array(2), np.array(["cat", "été"])),
        *(np.array([None, {"a": 1}]), np.float32(0.5), np.str_("x"), np.dtype("int16"), np.float32, 1j, b"", b"\xff"),
        *(deque([1, 2], 5), defaultdict(list, a=[1]), defaultdict(set), frozenset([1]), bytearray(b"ab"), range(3)),
        *(np.random.get_state(), datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1), slice(2)),
    ]
    tagged, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    tagged.units, parameter.no_decay = "mm", True
    value = [extras, tagged, parameter, torch.float16, torch.__version__, torch.nn.BatchNorm1d(2).state_dict()]
    file = through_pytorch(value, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    loaded, tagged, parameter, dtype, version, state = microdl.load(file)
    assert repr(loaded) == repr(extras) and loaded[0] is loaded[1] and loaded[0].flags.writeable
    assert (tagged.units, parameter.no_decay, parameter.requires_grad) == ("mm", True, True)
    assert (dtype, version, state._metadata) == (microdl.float16, torch.__version__, {"": {"version": 2}})


def test_a_cut_off_file_from_before_1_6_is_named():
    torch = pytest.importorskip("torch")
    data = through_pytorch({"w": torch.ones(3)}, _use_new_zipfile_serialization=False).read()
    for length in range(len(data)):
        with pytest.raises(RuntimeError, match="cannot read"):
            microdl.load(io.BytesIO(data[:length]))


def test_strings_of_python_2_are_decoded_as_asked(tmp_path):
    array = b"cnumpy.core.multiarray\n_reconstruct\n)R(K\1K\3\x85cnumpy\ndtype\nU\2u1\x85R\x89U\3\xc3\xa9\xfftb"
    path = altered(tmp_path, {"data.pkl": b"U\2\xc3\xa9" + array + b"\x86."})
    for encoding, text in [(None, "é"), ("latin1", "Ã©"), ("bytes", b"\xc3\xa9")]:
        found, values = microdl.load(path, encoding=encoding)
        assert (found, values.tolist()) == (text, [195, 169, 255])


def test_the_tar_files_of_the_first_releases_load(tmp_path):
    entries = {
        "storages": b"K\1.(K\7U\3cpuctorch\nFloatStorage\nt." + struct.pack("<q7f", 7, *range(7)) + b"].",
        "tensors": b"K\1.(K\x08K\7ctorch\nFloatTensor\nt." + struct.pack("<i4x5q", 2, 3, 2, 1, 3, 1),
        "pickle": b"\x80\2ccollections\nOrderedDict\n]](U\1wU\x018Qea\x85R.",
    }
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        for name, data in entries.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    expected = [[1, 4], [2, 5], [3, 6]]
    assert microdl.load(tmp_path / "old.pth")["w"].tolist() == expected
    assert pytest.importorskip("torch").load(tmp_path / "old.pth", weights_only=False)["w"].tolist() == expected


@pytest.mark.parametrize("zipped", [True, False])
def test_a_resolver_gives_the_classes_of_a_trusted_file(zipped):
    class Layer: ...

    def resolve(module, name):
        return Layer if name == "Linear" else getattr(__import__(module), name)

    layer = pytest.importorskip("torch").nn.Linear(2, 3)
    loaded = read(through_pytorch(layer, _use_new_zipfile_serialization=zipped), resolve=resolve)
    assert type(loaded) is Layer and loaded._parameters["weight"].tolist() == layer.weight.tolist()
