from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import microdl
from microdl import nn
from microdl.vision import Classifier, _classifier, models
from microdl.vision import transforms as T
from microdl.vision.transforms import v2
from tests.vision.files import write

STORED = Path(__file__).with_name("classifier-1.safetensors")


def build(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(3, num_classes, bias=False))


def colour_namer():
    model = build(2)
    model.load_state_dict({"3.weight": microdl.tensor([[1.0, 0, 0], [0, 0, 1]])})
    steps = [T.Resize(4, T.InterpolationMode.BICUBIC), T.CenterCrop(3), v2.ToImage(), v2.ToDtype(microdl.float32, True)]
    return Classifier(model, ["red", "blå"], T.Compose([T.Compose(steps), T.Normalize([0.5] * 3, 0.5)]))


@pytest.fixture
def photos(tmp_path):
    return write(
        tmp_path / "new", {"a.png": Image.new("RGB", (9, 5), "blue"), "b.png": Image.new("RGB", (6, 8), "red")}
    )


@pytest.mark.parametrize("source", ["live", "saved", "version 1"])
def test_files_are_labelled(tmp_path, photos, source):
    classifier = colour_namer()
    if source != "live":
        classifier.save(tmp_path / "saved")
        classifier = Classifier.load(STORED if source == "version 1" else tmp_path / "saved", build)
    sure = pytest.approx(1 / (1 + np.exp(-2)))
    assert classifier.predict(photos, batch_size=1) == [
        (str(photos / "a.png"), "blå", sure),
        (str(photos / "b.png"), "red", sure),
    ]
    assert classifier.model[2].training == (source == "live")


ARGUMENTS = {
    "Compose RandomApply RandomChoice RandomOrder": ([T.RandomInvert(), T.Grayscale(3)],),
    "CenterCrop FiveCrop TenCrop Pad RandomCrop RandomResizedCrop Resize GaussianBlur RandomRotation": (5,),
    "RandomPosterize RandomSolarize RandomAdjustSharpness ColorJitter": (1,),
    "RandomAffine": (9, (0.1, 0.2), (1, 2), 5),
    "Normalize": (microdl.tensor([0.1, 0.2, 0.3]), np.array([1.0, 2, 3])),
    "ToDtype": (microdl.float64,),
}


@pytest.mark.parametrize("name", sorted(_classifier._TRANSFORMS))
def test_every_transform_is_saved_with_its_settings(tmp_path, name):
    arguments = next((each for names, each in ARGUMENTS.items() if name.removeprefix("v2.") in names.split()), ())
    is_preset = name == "ImageClassification"
    step = models.ResNet50_Weights.DEFAULT.transforms() if is_preset else _classifier._TRANSFORMS[name](*arguments)
    Classifier(nn.Identity(), [], step).save(tmp_path / "saved")
    loaded = Classifier.load(tmp_path / "saved", nn.Identity()).preprocess
    assert (type(loaded), repr(loaded)) == (type(step), repr(step))


def test_mistakes_are_named(tmp_path, photos):
    path = tmp_path / "saved"
    with pytest.raises(TypeError, match=r"stores no code.*Lambda"):
        Classifier(build(2), "ab", T.Compose([T.Lambda(abs)])).save(path)
    with pytest.raises(ValueError, match=r"\(2, 2\), one for each image and class, got \(2, 3\)"):
        Classifier(build(3), "ab", colour_namer().preprocess).predict(photos)
    for change, message in [
        ({"classifier": None}, "not written by Classifier.save"),
        ({"classifier": 2}, "upgrade microdl"),
        ({"preprocess": {"name": "Lambda", "arguments": {}}}, "saved: .*'Lambda'"),
    ]:
        microdl.save(microdl.load(STORED) | change, path)
        with pytest.raises(ValueError, match=message):
            Classifier.load(path, build)
