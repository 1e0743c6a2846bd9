"""`transforms.v2` and `tv_tensors`: pictures with their masks and labels."""

import copy
import pickle

import numpy as np
import pytest
from PIL import Image

import microdl
from microdl.utils.data import DataLoader
from microdl.vision import datasets, tv_tensors
from microdl.vision import transforms as T
from microdl.vision.transforms import v2
from microdl.vision.tv_tensors import Mask
from tests.vision.files import PHOTOS

PIXELS = PHOTOS[0, :20, :28]
LARGE = 2**40 + 1  # a label that no float32 holds


@pytest.fixture(autouse=True)
def _seed():
    microdl.manual_seed(0)


@pytest.mark.parametrize(
    "form", [Image.fromarray, v2.ToImage(), T.functional.pil_to_tensor], ids=["PIL", "Image", "plain"]
)
@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomCrop((30, 12), padding=(1, 2), pad_if_needed=True),
        v2.RandomResizedCrop(16, scale=(0.5, 1), interpolation="nearest-exact"),
        v2.RandomRotation(180, expand=True),
        v2.RandomRotation((90, 90), expand=True),
        v2.RandomAffine(30, (0.2, 0.2), (0.8, 1.2), 10),
        v2.RandomPerspective(p=0.8, interpolation="nearest"),
        v2.RandomChoice([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]),
        v2.RandomOrder([v2.Pad((3, 0, 0, 0)), v2.RandomApply([v2.CenterCrop(9)])]),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_a_mask_moves_with_its_picture(transform, form):
    picture = form(Image.fromarray(PIXELS) if form is T.functional.pil_to_tensor else PIXELS)
    mask = Mask(PIXELS[..., 0].astype(np.int64) * LARGE)
    for _ in range(5):
        moved = transform({"name": "a", "pair": [mask, picture], "label": microdl.tensor(3)})
        new_mask, new_picture = moved["pair"]
        assert (type(new_mask), type(new_picture), moved["name"], moved["label"].item()) == (
            Mask,
            type(picture),
            "a",
            3,
        )
        # Pillow works out a position in fixed point, so now and then it picks the neighbour.
        assert np.mean(v2.ToImage()(new_picture).numpy()[0].astype(int) * LARGE == new_mask.numpy()) > 0.98


def test_labels_are_never_blended_or_recoloured():
    mask = Mask(PIXELS[..., 0] > 128, dtype=microdl.uint8) * 9
    picture, mask = v2.ToImage()(PIXELS), Mask(mask)
    recolour = [
        v2.ColorJitter(1, 1, 1, 0.5),
        v2.RandomInvert(1),
        v2.RandomErasing(1),
        v2.GaussianBlur(3),
        v2.Grayscale(),
    ]
    recolour += [v2.RandomSolarize(9, 1), v2.RandomPosterize(1, 1), v2.RandomEqualize(1), v2.RandomAutocontrast(1)]
    recolour += [v2.RandomAdjustSharpness(2, 1), v2.ToDtype(microdl.float32, scale=True), v2.Normalize(0.5, 2)]
    assert v2.Compose(recolour)(picture, mask)[1] is mask
    smooth = [v2.Resize(33, "bicubic"), v2.RandomRotation(20, "bilinear"), v2.RandAugment(30, interpolation="bilinear")]
    assert set(np.unique(v2.Compose(smooth)(picture, mask)[1].numpy())) == {0, 9}


def test_the_kinds_of_tensor():
    mask = Mask(Image.fromarray(PIXELS[..., 0]).convert("P"))
    kept = [mask.clone(), mask.detach(), mask.to(microdl.int64), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))]
    assert [(type(each), each.shape) for each in kept] == [(Mask, (1, 20, 28))] * 5
    assert {type(each) for each in (mask + 1, mask[0], v2.ToPureTensor()(mask))} == {microdl.Tensor}
    assert type(tv_tensors.wrap(mask + 1, like=mask)) is Mask

    plain = microdl.ones(2, 3, requires_grad=True)
    v2.RandomRotation((0, 0), "bilinear")(tv_tensors.Image(plain)).sum().backward()
    np.testing.assert_allclose(plain.grad.numpy(), 1, atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, Image.fromarray])
def test_16_bits_are_scaled_as_16_bits(form):
    levels = np.array([[0, 1, 4095, 65535]], np.uint16)
    steps = v2.Compose(
        [v2.ToImage(), v2.RandomHorizontalFlip(1), v2.RandomInvert(1), v2.ToDtype(microdl.float32, True)]
    )
    np.testing.assert_allclose(steps(form(levels)).numpy()[0], 1 - levels[:, ::-1] / 65535, atol=1e-7)


def test_a_transform_of_ones_own():
    class Shift(v2.Transform):
        def make_params(self, flat_inputs):
            return {"by": len(flat_inputs)}

        def transform(self, inpt, params):
            return inpt + params["by"]

    zeros = microdl.zeros(1, 1)
    assert [each.item() for each in Shift()(zeros, Mask(zeros), zeros)] == [2, 2, 0]
    assert [each.item() for each in v2.Lambda(microdl.exp, Mask)(zeros, Mask(zeros))] == [0, 1]
    assert v2.Identity()(1, 2) == (1, 2)


def test_the_loader_gives_a_whole_batch_the_values_of_single_pictures():
    steps = [v2.Pad(1, fill={Image.Image: 9, "others": 0}), v2.RandomHorizontalFlip(1), v2.ToImage()]
    steps += [v2.RandomVerticalFlip(1), v2.RandomSolarize(99, 1), v2.Resize(9)]
    steps += [v2.ToDtype({tv_tensors.Image: microdl.float32, "others": None}, scale=True), v2.Normalize(0.5, 0.2)]
    pictures = datasets.ImageArray(PHOTOS, [0] * 12, v2.Compose(steps))
    [(batch, _)] = DataLoader(pictures, batch_size=12)
    np.testing.assert_allclose(batch.numpy(), [picture.numpy() for picture, _ in pictures], atol=1e-6)


def test_the_loader_draws_for_each_picture():
    steps = T.Compose([T.ToTensor(), T.ColorJitter(brightness=0.5), T.RandomApply([T.RandomInvert(1)], 0.25)])
    [(batch, _)] = DataLoader(datasets.ImageArray(np.full((200, 1, 1), 51, np.uint8), [0] * 200, steps), 200)
    assert len(np.unique(batch.numpy())) == 200 and 30 < (batch > 0.5).sum() < 70


def test_random_choice_follows_its_weights():
    choice = T.RandomChoice([lambda _: 0, lambda _: 1, lambda _: 2], p=[3, 0, 1])
    np.testing.assert_allclose(np.bincount([choice(None) for _ in range(400)]), [300, 0, 100], rtol=0.25)


@pytest.mark.parametrize("kind", [v2.MixUp, v2.CutMix])
def test_mixed_labels_say_how_much_of_each_picture_there_is(kind):
    labels = microdl.tensor([2, 0, 1])
    pictures = microdl.eye(3)[labels][..., None, None].repeat(1, 1, 10, 14)  # each class has a channel of its own
    own = []
    for _ in range(200):
        mixed, shares = kind(num_classes=3)(pictures, labels)
        np.testing.assert_allclose(mixed.mean((2, 3)).numpy(), shares.numpy(), atol=1e-6)
        own.append(shares[0, 2].item())
    assert shares[0, 0] == 0 and np.std(own) > 0.1
    assert abs(np.mean(own) - (0.5 if kind is v2.MixUp else 0.75)) < 0.06  # the edges clip CutMix's rectangle
    assert kind()({"x": tv_tensors.Image(pictures), "soft_labels": shares})["soft_labels"].shape == (3, 3)


BATCH, CLASSES = microdl.zeros(2, 3, 4, 4), microdl.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: v2.RandomCrop(2)(BATCH, Mask(PIXELS[..., 0])), r"one \(height, width\), got \[\(4, 4\), \(20, 28\)\]"),
        (lambda: v2.Resize(2)(PIXELS, 3), "got ndarray, int"),
        (lambda: T.Resize(2)([BATCH, BATCH]), "got list"),
        (lambda: v2.Pad(1, {Mask: 1})(BATCH), "no entry for Tensor"),
        (lambda: v2.MixUp()(BATCH, CLASSES), "needs num_classes"),
        (lambda: v2.MixUp(num_classes=2)(BATCH.byte(), CLASSES), "needs float pictures"),
        (lambda: v2.MixUp(num_classes=2)(BATCH[0], CLASSES), "after the DataLoader"),
        (lambda: v2.CutMix(num_classes=2)(BATCH, 1), "labels_getter"),
        (lambda: v2.CutMix(num_classes=2)(BATCH, CLASSES, Mask(BATCH)), "got a Mask"),
        (lambda: Mask([1, 2]), r"at least \(H, W\)"),
        (lambda: T.ColorJitter(hue=0.6), "hue must be.*-0.5 to 0.5"),
        (lambda: T.ColorJitter(-1), "brightness must be"),
        (lambda: T.RandomRotation(-5), "degrees must be"),
        (lambda: T.RandomAffine(0, translate=(3, 3)), "two shares"),
        (lambda: T.GaussianBlur(4), "odd"),
        (lambda: T.RandomGrayscale(50), "p must be from 0 to 1"),
        (lambda: T.RandomApply(T.RandomInvert()), "a list of transforms"),
        (lambda: T.RandAugment(magnitude=31), "from 0 to 30"),
        (lambda: T.FiveCrop(5)(BATCH), "cannot cut"),
        (lambda: T.RandomSolarize(128, 1)(BATCH), "at most 1"),
        (lambda: T.RandomRotation(5, "bicubic")(BATCH), "NEAREST or BILINEAR"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
