import pytest

import microdl
from microdl import nn
from microdl.vision import models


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


def test_asking_for_published_weights_says_how_to_load_them():
    for options in ({"pretrained": True}, {"weights": "IMAGENET1K_V1"}):
        with pytest.raises(NotImplementedError, match="load_state_dict"):
            models.resnet18(**options)


def test_resnet9_learns_a_batch():
    model, images, labels = models.resnet9(num_classes=4, width=4), microdl.randn(8, 3, 16, 16), microdl.arange(8) % 4
    optimizer = microdl.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert microdl.equal(model(images).argmax(1), labels)
    assert sum(isinstance(each, (nn.Conv2d, nn.Linear)) for each in model.modules()) == 9
