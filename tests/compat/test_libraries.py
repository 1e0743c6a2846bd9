"""timm's and torchvision's own models, on PyTorch and on microdl: `pip install --no-deps timm torchvision`."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["timm", "torchvision", "torch"])), reason="needs timm, torchvision and torch"
)

MODELS = """
import timm, torch, torchvision

def models():
    for name in "resnet efficientnet byobnet convnext nfnet mambaout".split():
        yield timm.create_model(f"test_{name}", num_classes=3)
    yield timm.create_model("test_vit", num_classes=3, img_size=64)
    yield timm.create_model("mobilevit_xxs", num_classes=3)
    yield timm.create_model("swin_tiny_patch4_window7_224", img_size=64, embed_dim=12, depths=(2, 2), num_heads=(1, 2))
    yield torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    yield torchvision.models.VisionTransformer(64, 16, 1, 2, 8, 16, num_classes=3)
    yield torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=2)

def run(model, images):
    output = model.eval()(images)
    output = output["out"] if isinstance(output, dict) else output
    output.square().sum().backward()
    return output.detach(), torch.cat([each.grad.flatten() for each in model.parameters()])
"""

ON_PYTORCH = """
torch.manual_seed(0)
images, cases = torch.randn(2, 3, 64, 64), []
for model in models():
    for each in model.parameters():
        if each.ndim < 2 or not each.any():  # zeros would hide whole branches
            each.data += torch.randn_like(each) / 10
    cases.append((model.state_dict(), run(model, images)))
torch.save((images, cases), "cases.pt")
"""

ON_MICRODL = """
import pytest

images, cases = torch.load("cases.pt")
for model, (state, expected) in zip(models(), cases, strict=True):
    model.load_state_dict(state)
    for found, wanted in zip(run(model, images), expected):
        assert (found - wanted).norm() < 1e-3 * wanted.norm(), type(model)
    print(type(model).__name__)
with pytest.raises(NotImplementedError, match="microdl.*roi_pool"):
    torchvision.ops.roi_pool(images, torch.ones(1, 5), 2)
"""

# torchvision's C++ ops load only beside the very build of PyTorch that they were compiled for, and none is needed.
WITHOUT_OPS = """
import sys, types
for name in ("torchvision._meta_registrations", "torchvision._autograd_registrations"):
    sys.modules[name] = types.ModuleType(name)
"""


def test_a_dozen_models_give_pytorchs_outputs_and_gradients(python, as_torch):
    python("-c", WITHOUT_OPS + MODELS + ON_PYTORCH)
    assert len(as_torch(MODELS + ON_MICRODL).split()) == 12


def test_timm_trains_without_torchvision(python):
    program = """
        import sys, microdl
        sys.modules["torchvision"] = None
        microdl.as_torch()
        import timm, timm.optim, timm.utils, torch
        from PIL import Image

        model = timm.create_model("test_resnet", num_classes=2)
        transform = timm.data.create_transform(32, is_training=True, auto_augment="rand-m9", re_prob=0.5)
        images = torch.stack([transform(Image.new("RGB", (40, 50), colour)) for colour in ("red", "blue") * 2])
        optimizer, average = timm.optim.create_optimizer_v2(model, "lamb", lr=0.02), timm.utils.ModelEmaV3(model)
        losses = []
        for step in range(8):
            optimizer.zero_grad()
            losses.append(torch.nn.functional.cross_entropy(model(images), torch.tensor([0, 1] * 2)))
            losses[-1].backward()
            optimizer.step()
            average.update(model, step)
        assert losses[-1] < losses[0] * 0.8, losses
    """
    python("-c", program)
