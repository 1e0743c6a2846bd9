import errno
import io
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import tracemalloc
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import microdl

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def saved(value):
    buffer = io.BytesIO()
    microdl.save(value, buffer)
    return buffer.getvalue()


def round_trip(value, **options):
    return microdl.load(io.BytesIO(saved(value)), **options)


def safetensors_file(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def document(value, version=1, header=(), data=b""):
    metadata = {"microdl": f'{{"version": {version}, "value": {value}}}'}
    return safetensors_file({"__metadata__": metadata, **dict(header)}, data)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.none() | st.integers() | st.text() | st.tuples(st.integers(), st.text())
plain_values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner), max_leaves=12
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(plain_values)
def test_plain_values_survive(value):
    assert repr(round_trip(value)) == repr(value)


def test_the_values_in_optimizer_and_random_states_survive():
    value = OrderedDict(
        milestones=Counter({3: 1, 8: 2}),
        best=(math.inf, -math.inf, -0.0, None),
        kinds=[{1, 2}, microdl.Size([2, 3]), microdl.device("cpu"), microdl.bfloat16, {"tensor": "text"}],
        python=random.getstate(),
        numpy=np.random.get_state(),
    )
    assert repr(round_trip(value)) == repr(value)


def test_a_scripts_arguments_survive():
    arguments = Namespace(lr=0.1, data=Path("photos/été"), sizes=[1, 2], resume=None)
    assert round_trip({"args": arguments}) == {"args": arguments}


def test_numpy_numbers_become_python_numbers():
    assert repr(round_trip([np.float32(0.5), np.float64("inf"), np.int64(3), np.True_])) == "[0.5, inf, 3, True]"


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_tensors_keep_type_shape_and_values(name, shape):
    tensor = microdl.arange(math.prod(shape)).reshape(shape).to(getattr(microdl, name))
    loaded = round_trip(tensor)
    assert (loaded.dtype, loaded.shape, loaded.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())
    assert loaded.numpy().flags.writeable


def test_requires_grad_survives_but_the_graph_does_not():
    loaded = round_trip(microdl.ones(2, requires_grad=True) * 2)
    assert loaded.requires_grad and loaded.grad_fn is None


def test_other_readers_see_the_keys_and_the_logical_order(tmp_path):
    microdl.save({"layer": {"weight": microdl.arange(6).reshape(2, 3).T}}, tmp_path / "w")
    expected = [[0, 3], [1, 4], [2, 5]]
    assert microdl.load(tmp_path / "w")["layer"]["weight"].tolist() == expected
    assert safetensors.numpy.load_file(tmp_path / "w")["layer.weight"].tolist() == expected


def test_keys_that_spell_the_same_name_stay_apart():
    one, two, three, four = microdl.arange(1, 5)
    loaded = round_trip({"a.0": one, "a": {0: two, "0": three}, "__metadata__": four})
    assert [t.item() for t in (loaded["a.0"], loaded["a"][0], loaded["a"]["0"], loaded["__metadata__"])] == [1, 2, 3, 4]


def test_a_plain_safetensors_file_loads_as_a_dict(tmp_path):
    safetensors.numpy.save_file({"w": np.eye(2, dtype=np.float16)}, tmp_path / "w", {"format": "pt"})
    assert {name: tensor.tolist() for name, tensor in microdl.load(tmp_path / "w").items()} == {"w": [[1, 0], [0, 1]]}


def test_the_stored_version_1_file_loads():
    loaded = microdl.load(Path(__file__).with_name("version1.safetensors"))
    weight, step = loaded["model"].pop("weight"), loaded["state"].pop(0)
    assert (weight.dtype, weight.tolist(), step.dtype, step.item()) == (microdl.float32, [[1, 2]], microdl.int64, 7)
    assert loaded.pop("array").tolist() == [1, 2]
    assert loaded == {
        "model": OrderedDict(),
        "state": {},
        "plain": [None, True, 1, 0.5, "text", b"\x00\xff", math.inf, (1, 2), {3}, Counter({4: 2})],
        "named": [microdl.Size([2]), microdl.device("cpu"), microdl.float16],
    }


def test_the_stored_version_2_file_loads():
    loaded = microdl.load(Path(__file__).with_name("version2.safetensors"))
    assert loaded.pop("weight").tolist() == [1, 2]
    assert loaded == {"args": Namespace(lr=0.5, data=Path("photos/train"))}


@pytest.mark.parametrize(("value", "version"), [({"a": [1]}, 1), ([Path("a")], 2), (Namespace(), 2)])
def test_a_file_has_the_lowest_version_that_can_hold_it(value, version):
    microdl.save(value, file := io.BytesIO())
    assert rb"{\"version\":%d," % version in file.getvalue()


SAVED_FROM_GPU = document(
    '{"tensor": ["w", "cuda:99", false]}',
    header={"w": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}},
    data=b"\7",
)


@pytest.mark.parametrize("place", ["cpu", microdl.device("cpu"), {"cuda:99": "cpu"}, lambda tensor, location: tensor])
def test_map_location(place):
    assert microdl.load(io.BytesIO(SAVED_FROM_GPU), map_location=place, weights_only=True).item() == 7


def test_a_missing_device_suggests_map_location():
    with pytest.raises(RuntimeError, match=r"cuda:99.*map_location='cpu'"):
        microdl.load(io.BytesIO(SAVED_FROM_GPU))


def test_an_object_is_refused_by_its_place_and_nothing_is_written(tmp_path):
    class Network:
        def state_dict(self): ...

    with pytest.raises(TypeError, match=r"obj\['models'\]\[0\] is a Network.*state_dict\(\)"):
        microdl.save({"models": [Network()]}, tmp_path / "w")
    assert os.listdir(tmp_path) == []


def test_nesting_has_a_limit():
    value = []
    for _ in range(100):
        value = [value]
    assert round_trip(value) == value
    value.append(value)
    with pytest.raises(ValueError, match="100 levels"):
        saved(value)


BAD_FILES = {
    "no bytes": b"",
    "starts with b'<!DOCTYPE": b"<!DOCTYPE html><title>404</title>",
    "cut off": saved(microdl.ones(100))[:-1],
    "cut off or damaged": (2**31).to_bytes(8, "little") + b"{}",
    "does not fit": safetensors_file({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
    "unsupported type C64": safetensors_file({"w": {"dtype": "C64", "shape": [], "data_offsets": [0, 8]}}, bytes(8)),
    "version 3": document("null", version=3),
    "unknown kind": document('{"socket": 1}'),
    "100 levels": document("[" * 200 + "]" * 200),
    "more than 100 levels": document("[" * 100_000 + "]" * 100_000),
}


@pytest.mark.parametrize("reason", BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, reason):
    (tmp_path / "bad.pt").write_bytes(BAD_FILES[reason])
    with pytest.raises(RuntimeError, match=rf"bad\.pt: .*{re.escape(reason)}"):
        microdl.load(tmp_path / "bad.pt")


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        microdl.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="absent/w'"):
        microdl.save(1, tmp_path / "absent" / "w")


def test_a_failed_write_raises_and_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    microdl.save("old", tmp_path / "w")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        microdl.save("new", tmp_path / "w")
    assert microdl.load(tmp_path / "w") == "old"
    assert os.listdir(tmp_path) == ["w"]


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a file size limit")
def test_a_process_killed_in_mid_write_keeps_the_old_file(tmp_path):
    microdl.save("old", tmp_path / "w")
    program = """
import resource, signal, sys, microdl
microdl.save(1, sys.argv[1] + ".first")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
microdl.save(microdl.ones(1000), sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "w"]).returncode == -signal.SIGXFSZ
    assert microdl.load(tmp_path / "w") == "old"


def test_overwriting_keeps_links_and_permissions(tmp_path):
    microdl.save("old", tmp_path / "w")
    (tmp_path / "w").chmod(0o600)
    (tmp_path / "latest").symlink_to("w")
    microdl.save("new", tmp_path / "latest")
    assert microdl.load(tmp_path / "w") == "new"
    assert (tmp_path / "w").stat().st_mode & 0o777 == 0o600


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_saving_and_loading_take_no_second_copy(tmp_path):
    tensor = microdl.arange(2.0**22).reshape(2**11, -1).t()
    assert peak_of(lambda: microdl.save(tensor, tmp_path / "w")) < tensor.nbytes / 4
    assert peak_of(lambda: microdl.load(tmp_path / "w")) < tensor.nbytes * 1.25
    assert microdl.equal(microdl.load(tmp_path / "w"), tensor)

    def refused():
        with pytest.raises(RuntimeError, match="cut off"):
            microdl.load(tmp_path / "w")

    os.truncate(tmp_path / "w", tensor.nbytes)
    assert peak_of(refused) < 2**20


@pytest.mark.parametrize("fault", [MemoryError(), OSError(errno.EIO, "Input/output error")])
def test_a_fault_of_the_machine_is_not_called_damage(fault):
    class Failing(io.BytesIO):
        def read(self, count):
            if self.tell():
                raise fault
            return super().read(count)

    with pytest.raises(type(fault)):
        microdl.load(Failing(saved(microdl.ones(2))))


def test_a_big_endian_array_keeps_its_values():
    assert round_trip(np.arange(3, dtype=">f4")).tolist() == [0, 1, 2]


def test_a_state_dict_keeps_its_modules_versions():
    inner, outer = OrderedDict(), OrderedDict(plain=OrderedDict())
    inner._metadata, outer._metadata, outer["inner"] = OrderedDict(a={"version": 2}), {"": {"version": 3}}, inner
    loaded = round_trip(outer)
    assert (loaded._metadata, loaded["inner"]._metadata) == (outer._metadata, inner._metadata)
    assert not hasattr(loaded["plain"], "_metadata")
