"""`torch.save`, `torch.load`, `torch.hub` and `safetensors.torch` under the alias."""

import functools
import hashlib
import http.server
import threading

import pytest

import microdl

# What each side writes, and checks of the other's. `torch` is PyTorch here, and microdl in the child.
BOTH_SIDES = """
import argparse, copy, torch
from torch import nn

def layers():
    images, sequence, matrix = torch.randn(2, 4, 6, 6), torch.randn(3, 2, 4), torch.rand(3, 4)
    simple = "ReLU ReLU6 GELU SiLU Mish ELU CELU SELU PReLU RReLU LeakyReLU Hardtanh Hardswish Hardsigmoid Hardshrink"
    simple += " Softplus Softshrink Sigmoid Tanh GLU Identity Flatten Dropout Dropout2d AlphaDropout"
    by_size = "BatchNorm2d SyncBatchNorm InstanceNorm2d MaxPool2d AvgPool2d AdaptiveAvgPool2d AdaptiveMaxPool2d"
    by_size += " ZeroPad2d ReflectionPad2d ReplicationPad2d CircularPad2d LocalResponseNorm Unfold Upsample"
    for layer in [
        *(getattr(nn, name)() for name in simple.split()), *(getattr(nn, name)(4) for name in by_size.split()),
        nn.Conv2d(4, 2, (2, 3), padding="same", padding_mode="reflect"), nn.Conv2d(4, 4, 3, 2, (1, 2), groups=2),
        nn.Conv2d(4, 2, 3, padding=(1, 2), padding_mode="circular"), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.Conv1d(4, 2, 1).requires_grad_(False), nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.RMSNorm(6), nn.Softmax(1),
        nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2), nn.ConstantPad2d(1, 2.0), nn.LPPool2d(2, 2),
        nn.Unflatten(1, (2, 2)), nn.Threshold(0.1, 2.0), nn.Sequential(nn.Linear(6, 2), nn.LogSoftmax(1)),
        nn.DataParallel(nn.Linear(6, 2)), nn.utils.weight_norm(nn.Linear(6, 2)),
        nn.utils.weight_norm(nn.Linear(6, 2), dim=None), nn.utils.spectral_norm(nn.Conv2d(4, 2, 1)),
    ]:
        yield layer, [images[0, :, 0] if isinstance(layer, nn.Conv1d) else images]
    for layer in nn.LSTM(4, 3, 2), nn.GRU(4, 3, bidirectional=True), nn.RNN(4, 3):
        yield layer, [sequence]
    yield nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 1, enable_nested_tensor=False), [sequence]
    yield nn.TransformerDecoderLayer(4, 2, 8, activation="gelu"), [sequence] * 2
    yield nn.MultiheadAttention(4, 2), [sequence] * 3
    yield nn.LSTMCell(4, 2), [matrix]
    yield nn.Embedding(4, 2), [torch.tensor([1, 3])]
    for name in "MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss CrossEntropyLoss".split():
        yield getattr(nn, name)(), [matrix, matrix.flip(0)]

def output(layer, inputs):
    result = layer(*inputs)
    return (result[0] if isinstance(result, tuple) else result).detach()

def write(path):
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "c": nn.ParameterList([torch.ones(1)])})
    model.d = nn.ParameterDict({"e": torch.ones(1)})
    model.b.weight = model.a.weight
    model.act = torch.zeros_like, nn.functional.gelu
    model.a.bias.note = "no decay"
    optimizer = torch.optim.AdamW(model.a.parameters())
    model.a(torch.ones(2)).sum().backward()
    optimizer.step()
    kinds = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    plain = {
        "state": model.state_dict(), "optimizer": optimizer.state_dict(), "parameter": model.a.weight,
        "values": [torch.arange(6).view(2, 3).t().to(kind) for kind in kinds], "empty": torch.ones(0, 2),
        "others": [torch.float16, torch.Size([2]), torch.device("cpu"), {1}, b"x", torch.tensor(2.0)],
    }
    torch.save(plain, f"{path}.plain")
    cases = [(layer.eval(), inputs, output(layer, inputs)) for layer, inputs in layers()]
    torch.save((model, optimizer, cases), path)

def check(path):
    plain = torch.load(f"{path}.plain")
    state = plain["state"]
    assert state["a.weight"].data_ptr() == state["b.weight"].data_ptr() and state._metadata["a"] == {"version": 1}
    assert type(plain["parameter"]) is nn.Parameter and plain["empty"].shape == (0, 2)
    assert all(torch.equal(each, torch.tensor([[0, 3], [1, 4], [2, 5]]).to(each.dtype)) for each in plain["values"])
    assert plain["others"] == [torch.float16, torch.Size([2]), torch.device("cpu"), {1}, b"x", 2.0]

    model, optimizer, cases = torch.load(path, weights_only=False)
    assert type(model.a) is nn.Linear and model.b.weight is model.a.weight and model.a.bias.note == "no decay"
    assert model.act[1] is nn.functional.gelu and model.act[0](model.c[0]) < 1 and [*model.d] == ["e"]
    model.a(torch.ones(2)).sum().backward()
    optimizer.step()
    assert not torch.equal(model.a.weight, state["a.weight"]) and optimizer.state[model.a.weight]["step"] == 2
    optimizer.load_state_dict(plain["optimizer"])
    optimizer.step()
    failures = []
    for layer, inputs, expected in cases:
        try:
            torch.testing.assert_close(output(layer, inputs), expected, atol=1e-4, rtol=1e-4)
            layer.load_state_dict(layer.state_dict())
            repr(layer), layer.train()(*inputs)
        except Exception as error:
            failures.append(f"{type(layer)}: {error!r}")
    assert not failures, "\\n".join(failures)
"""


@pytest.mark.filterwarnings("ignore")
def test_files_go_both_ways_whole_models_included(as_torch, tmp_path):
    torch = pytest.importorskip("torch")
    exec(BOTH_SIDES, pytorch := {})
    pytorch["write"](tmp_path / "theirs.pt")
    as_torch(f"{BOTH_SIDES}\nwrite('ours.pt'); check('ours.pt'); check('theirs.pt')")
    pytorch["check"](tmp_path / "ours.pt")
    assert torch.load(tmp_path / "ours.pt.plain", mmap=True)["values"][-1].data_ptr() % 64 == 0


def test_code_in_a_file_runs_only_when_asked_for(as_torch):
    as_torch("""
        import io, os, pickle, pytest, microdl, torch

        class Payload:
            def __reduce__(self):
                return os.mkdir, ("ran",)

        class Options:
            pass

        torch.save(Payload(), "payload.pt")
        for load in torch.load, lambda path: microdl.load(path, weights_only=False):
            with pytest.raises(pickle.UnpicklingError), torch.serialization.safe_globals([Options]):
                load("payload.pt")
        assert not os.path.exists("ran")
        torch.load("payload.pt", weights_only=False)
        assert os.path.exists("ran")

        torch.save([Options(), torch.ones(1)], file := io.BytesIO())
        with torch.serialization.safe_globals([Options]):
            assert type(torch.load(io.BytesIO(file.getvalue()))[0]) is Options
        with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
            torch.load(io.BytesIO(file.getvalue()))

        microdl.save([torch.ones(1)], "own.pt")
        with pytest.raises(Exception, match="pickle"):
            torch.save(lambda: 0, "own.pt")
        assert torch.load("own.pt") == [1] and open("own.pt", "rb").read(2) != b"PK"
    """)


def test_safetensors(as_torch):
    as_torch("""
        import microdl, safetensors, torch
        from safetensors.torch import load, load_file, load_model, save, save_file, save_model

        tensors = {"a": torch.nn.Conv2d(2, 3, 1)(torch.randn(2, 2, 4, 4)).detach(), "b": torch.tensor(3)}
        tensors |= {"c": torch.randn(3).bfloat16(), "d": torch.ones(0, 2), "e": torch.tensor([True, False])}
        save_file(tensors, "file")
        for loaded in load_file("file"), load(save(tensors)), microdl.load("file"):
            assert all(loaded[key].dtype is each.dtype and loaded[key].equal(each) for key, each in tensors.items())
        load_file("file")["a"].zero_()
        with safetensors.safe_open("file", "pt") as file:
            assert file.get_slice("a")[1:, :2].equal(tensors["a"][1:, :2])

        first, second = (torch.nn.Sequential(*[torch.nn.Linear(2, 2)] * 2) for _ in range(2))
        save_model(first, "model")
        load_model(second, "model")
        assert second[1].weight.equal(first[0].weight)
    """)


def test_hub_downloads_once_into_pytorchs_cache(as_torch, tmp_path):
    (served := tmp_path / "served").mkdir()
    microdl.save({"weight": microdl.ones(2)}, served / "net-0000.pth")
    data = (served / "net-0000.pth").read_bytes()
    (served / (name := f"net-{hashlib.sha256(data).hexdigest()[:8]}.pth")).write_bytes(data)
    (served / "hubconf.py").write_text("import torch\ndef net(width):\n    return torch.nn.Linear(width, 1)")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            program = f"""
                import os, pytest, torch
                from torch.utils.model_zoo import load_url

                site = "http://127.0.0.1:{server.server_port}"
                with pytest.raises(RuntimeError, match="SHA256"):
                    load_url(f"{{site}}/net-0000.pth", check_hash=True)
                assert load_url(f"{{site}}/{name}?query", check_hash=True)["weight"].tolist() == [1, 1]
                os.remove("served/{name}")
                assert "weight" in torch.hub.load_state_dict_from_url(f"{{site}}/{name}")
                open("old", "w").close()
                torch.hub.download_url_to_file(f"{{site}}/net-0000.pth", "old")
                assert torch.hub.load("served", "net", 3, source="local").in_features == 3
            """
            as_torch(program, no_proxy="127.0.0.1")
        finally:
            server.shutdown()
    assert [path.name for path in (tmp_path / "home/hub/checkpoints").iterdir()] == [name]
    assert (tmp_path / "old").read_bytes() == data
