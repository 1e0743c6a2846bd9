import hashlib
import io
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

import microdl
from microdl import nn
from microdl.vision import models, transforms

SMALL = models.MobileNet_V3_Small_Weights


@pytest.fixture
def without_data(monkeypatch):
    """Skip the drawing of millions of weights."""
    monkeypatch.setattr(nn.init, "uniform_", lambda tensor, *_: tensor)
    monkeypatch.setattr(nn.init, "normal_", lambda tensor, *_: tensor)


@pytest.mark.parametrize(
    ("build", "parameters", "entries", "last"),
    [  # torchvision's figures
        (models.resnet18, 11_689_512, 122, "layer4.1.bn2"),
        (models.resnet34, 21_797_672, 218, "layer4.2.bn2"),
        (models.resnet50, 25_557_032, 320, "layer4.2.bn3"),
    ],
)
def test_resnets_have_torchvisions_sizes_and_keys(without_data, build, parameters, entries, last):
    model = build(weights=None, zero_init_residual=True)
    keys = list(model.state_dict())
    assert sum(each.numel() for each in model.parameters()) == parameters and len(keys) == entries
    assert keys[-3:] == [f"{last}.num_batches_tracked", "fc.weight", "fc.bias"] and "layer2.0.downsample.1.bias" in keys
    assert not model.get_submodule(last).weight.any() and model.layer4[0].bn1.weight.all()
    assert model.to("meta")(microdl.empty(2, 3, 224, 224, device="meta")).shape == (2, 1000)


def test_dilation_keeps_the_resolution(without_data):
    options = {"groups": 32, "width_per_group": 4, "replace_stride_with_dilation": [False, True, True]}
    model = models.ResNet(models.Bottleneck, [1, 1, 2, 2], **options).to("meta")
    assert nn.Sequential(*list(model.children())[:-2])(microdl.empty(1, 3, 64, 64, device="meta")).shape[1:] == (
        2048,
        8,
        8,
    )
    assert [block.conv2.dilation[0] for block in (*model.layer3, *model.layer4)] == [1, 2, 2, 4]
    assert model.layer1[0].conv2.weight.shape == (128, 4, 3, 3)


@pytest.mark.parametrize("name", ["vgg11", "vgg19_bn", "mobilenet_v3_small", "mobilenet_v3_large"])
def test_models_have_the_published_number_of_parameters(without_data, name):
    choices = next(getattr(models, each) for each in models.__all__ if each.lower() == f"{name}_weights")
    model = getattr(models, name)().to("meta")
    assert sum(each.numel() for each in model.parameters()) == choices.DEFAULT.meta["num_params"]
    assert model(microdl.empty(2, 3, 64, 64, device="meta")).shape == (2, 1000)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Serves a small model's weights on the loopback interface. Returns them, and the paths that are asked for."""
    state, file, requested = models.mobilenet_v3_small().state_dict(), io.BytesIO(), []
    microdl.save(state, file)

    class Publisher(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(file.getvalue())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/small-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.pth"
        monkeypatch.setattr(SMALL.DEFAULT.value, "url", url)
        yield state, requested
        server.shutdown()


def test_weights_are_downloaded_once_into_pytorchs_cache(published, tmp_path):
    state, requested = published
    spellings = {"weights": SMALL.DEFAULT}, {"weights": "DEFAULT"}, {"pretrained": True}
    for options in spellings:
        model = models.mobilenet_v3_small(progress=False, **options)
        assert all(microdl.equal(state[key], value) for key, value in model.state_dict().items())
    assert [f"/{each.name}" for each in (tmp_path / "hub" / "checkpoints").iterdir()] == requested


def test_a_file_with_another_checksum_is_not_kept(published, tmp_path, monkeypatch):
    monkeypatch.setattr(SMALL.DEFAULT.value, "url", SMALL.DEFAULT.url[:-12] + "00000000.pth")
    with pytest.raises(RuntimeError, match="SHA256"):
        models.mobilenet_v3_small(weights="DEFAULT", progress=False)
    assert not list(tmp_path.rglob("*.pth*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "BEST"}, "IMAGENET1K_V1, DEFAULT; got 'BEST'"),
        ({"weights": models.ResNet18_Weights.DEFAULT}, "got ResNet18_Weights.IMAGENET1K_V1"),
        ({"weights": "DEFAULT", "num_classes": 2}, "replace its last layer"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_a_download(published, options, message):
    with pytest.raises(ValueError, match=message):
        models.mobilenet_v3_small(**options)
    assert not published[1]


def test_weights_name_their_classes_and_prepare_pictures():
    weights = pickle.loads(pickle.dumps(models.ResNet50_Weights.DEFAULT))
    names, prepare = weights.meta["categories"], weights.transforms()
    assert weights is models.ResNet50_Weights.IMAGENET1K_V2 and prepare.resize_size == [232]
    assert (len(names), names[0], names[207], names[-1]) == (1000, "tench", "golden retriever", "toilet tissue")
    expected = microdl.tensor([(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]).view(3, 1, 1)
    picture = Image.new("RGB", (90, 60), (255, 0, 51))
    for given in (picture, transforms.functional.pil_to_tensor(picture), transforms.functional.to_tensor(picture)):
        assert prepare(given).shape == (3, 224, 224) and microdl.allclose(prepare(given), expected, atol=1e-5)


def test_pickles_of_the_first_release_find_their_classes():
    for name in ("ResNet", "BasicBlock", "Bottleneck", "_Residual", "_Scale"):
        assert issubclass(pickle.loads(f"cmicrodl.vision.models\n{name}\n.".encode()), nn.Module)


def test_resnet9_learns_a_batch():
    model, images, labels = models.resnet9(num_classes=4, width=4), microdl.randn(8, 3, 16, 16), microdl.arange(8) % 4
    optimizer = microdl.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert microdl.equal(model(images).argmax(1), labels)
    assert sum(isinstance(each, (nn.Conv2d, nn.Linear)) for each in model.modules()) == 9
