import io

import numpy as np
import pytest
from PIL import Image

import microdl
from microdl.utils.data import DataLoader
from microdl.vision import datasets, utils
from microdl.vision import transforms as T
from microdl.vision.transforms import functional as F
from tests.vision.files import PHOTOS

PIXELS = PHOTOS[0, :7, :10]  # (7, 10, 3)
PICTURE = Image.fromarray(PIXELS)


def pixels_of(image):
    return image.numpy().transpose(1, 2, 0) if isinstance(image, microdl.Tensor) else np.asarray(image)


def padded(top, bottom, left, right, mode="constant"):
    return np.pad(PIXELS, ((top, bottom), (left, right), (0, 0)), mode)


def whole_batch(transform, images):
    [(batch, _)] = DataLoader(datasets.ImageArray(images, [0] * len(images), transform), batch_size=len(images))
    return batch.numpy()


def one_by_one(transform, images):
    return np.stack([transform(Image.fromarray(image)).numpy() for image in images])


@pytest.fixture(params=["picture", "tensor"])
def image(request):
    return PICTURE if request.param == "picture" else F.pil_to_tensor(PICTURE)


@pytest.fixture(params=[whole_batch, one_by_one])
def run(request):
    microdl.manual_seed(0)
    return request.param


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.RandomHorizontalFlip(1), PIXELS[:, ::-1]),
        (T.RandomVerticalFlip(1), PIXELS[::-1]),
        (T.RandomVerticalFlip(0), PIXELS),
        (T.CenterCrop(4), PIXELS[2:6, 3:7]),
        (T.CenterCrop((10, 5)), padded(1, 2, 0, 0)[:, 2:7]),
        (T.Pad(1), padded(1, 1, 1, 1)),
        (T.Pad((2, 1), padding_mode="edge"), padded(1, 1, 2, 2, "edge")),
        (T.Pad((1, 2, 3, 4), padding_mode="reflect"), padded(2, 4, 1, 3, "reflect")),
        (T.Pad((-1, 2)), padded(2, 2, 0, 0)[:, 1:-1]),
        (T.Pad([3], padding_mode="symmetric"), padded(3, 3, 3, 3, "symmetric")),
        (T.Pad((0, 1, 0, 0), fill=(1, 2, 3)), np.concatenate([np.full((1, 10, 3), (1, 2, 3)), PIXELS])),
        (T.RandomCrop((9, 12), padding=1), padded(1, 1, 1, 1)),
        (T.Resize((14, 20), Image.NEAREST), PIXELS.repeat(2, 0).repeat(2, 1)),
        (lambda image: F.crop(image, -1, 8, 3, 4), padded(1, 0, 0, 2)[:3, 8:]),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else type(value).__name__,
)
def test_geometry(image, transform, expected):
    result = transform(image)
    assert type(result) is type(image)
    np.testing.assert_array_equal(pixels_of(result), expected)


@pytest.mark.parametrize(
    ("size", "max_size", "shape"), [(5, None, (5, 7)), ([14], 15, (10, 15)), ((3, 9), None, (3, 9))]
)
def test_resize_sizes(image, size, max_size, shape):
    assert pixels_of(T.Resize(size, max_size=max_size)(image)).shape == (*shape, 3)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(3, 4), (11, 16)])
def test_a_resized_tensor_matches_pillow(mode, size):
    plane = PIXELS[..., 0].astype(np.float32)
    expected = Image.fromarray(plane).resize(size[::-1], Image.Resampling[mode.upper()])
    result = T.Resize(size, T.InterpolationMode(mode))(microdl.from_numpy(plane[None]))
    np.testing.assert_allclose(result.numpy()[0], expected, atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
def test_grayscale(image, channels):
    expected = np.repeat(PIXELS @ [[0.299], [0.587], [0.114]], channels, axis=2)
    np.testing.assert_allclose(np.atleast_3d(pixels_of(T.Grayscale(channels)(image))), expected, atol=1.1)


def test_conversions():
    tensor = T.ToTensor()(PICTURE)
    assert tensor.dtype == microdl.float32
    np.testing.assert_array_equal(pixels_of(tensor), PIXELS.astype(np.float32) / 255)
    np.testing.assert_array_equal(T.ToTensor()(PIXELS).numpy(), tensor.numpy())
    np.testing.assert_array_equal(T.ToPILImage()(tensor), PIXELS)
    assert T.ToTensor()(np.full((1, 1), 7.0)).tolist() == [[[7.0]]]
    assert T.ToTensor()(Image.new("1", (1, 1), 1)).tolist() == [[[1.0]]]
    assert T.ToPILImage("HSV")(tensor).mode == "HSV"


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_padding_keeps_a_palette(mode):
    mask = PICTURE.quantize(4)
    np.testing.assert_array_equal(
        F.center_crop(F.pad(mask, 1, padding_mode=mode), (7, 10)).convert("RGB"), mask.convert("RGB")
    )


def test_normalize_is_a_differentiable_layer():
    x = microdl.ones(2, 3, 1, 1, requires_grad=True)
    y = microdl.nn.Sequential(T.Normalize((0, 1, 2), (1, 2, 4)))(x)
    y.sum().backward()
    assert (y[1].flatten().tolist(), x.grad[1].flatten().tolist()) == ([1, 0, -0.25], [1, 0.5, 0.25])
    assert repr(T.Compose([T.Normalize(0, 1)])) == "Compose([Normalize(mean=0, std=1, inplace=False)])"


class Inverted(T.ToTensor):
    def forward(self, picture):
        return 1 - super().forward(picture)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        [T.ToTensor(), T.Normalize((0.4,), (0.2,), inplace=True)],
        [T.Pad(3, fill=9), T.RandomHorizontalFlip(1), T.CenterCrop((40, 21)), T.PILToTensor()],
        [T.Resize(20), T.Grayscale(3), T.Compose([T.RandomVerticalFlip(1), T.ToTensor()])],
        [T.ToTensor(), T.Resize(20), T.Grayscale(), T.Pad(2, padding_mode="reflect")],
        [lambda picture: picture.rotate(30), T.ToTensor(), T.Lambda(microdl.flatten)],
        [np.array, T.ToTensor(), T.ToPILImage(), Inverted(), T.Normalize(0.5, 0.5)],
    ],
)
def test_a_whole_batch_gets_the_values_of_single_images(steps, grey):
    images = PHOTOS[:3, ..., 0] if grey else PHOTOS[:3]
    before = images.copy()
    np.testing.assert_allclose(whole_batch(T.Compose(steps), images), one_by_one(T.Compose(steps), images), atol=1e-6)
    np.testing.assert_array_equal(images, before)


def test_the_usual_augmentation_never_handles_single_images(monkeypatch):
    monkeypatch.setattr(T._batch, "_unstack", None)
    steps = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.5), T.RandomErasing()]
    assert whole_batch(T.Compose(steps), PHOTOS).shape == (12, 3, 32, 32)


def test_each_image_gets_its_own_crop_and_flip(run):
    grid = np.arange(12, dtype=np.uint8).reshape(3, 4)
    results = run(T.Compose([T.RandomCrop(2), T.RandomHorizontalFlip(0.25), T.PILToTensor()]), np.stack([grid] * 300))
    crops = [grid[top : top + 2, left : left + 2] for top in range(2) for left in range(3)]
    assert {result.tobytes() for result in results} == {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    assert 0.15 < np.mean(results[:, 0, 0, 0] > results[:, 0, 0, 1]) < 0.35


def test_random_crop_pads_if_needed(image):
    assert pixels_of(T.RandomCrop(9, pad_if_needed=True)(image)).shape == (9, 9, 3)


@pytest.mark.parametrize("value", [2, (2, 3, 4), "random"])
def test_random_erasing_fills_one_rectangle(run, value):
    erasing = T.RandomErasing(0.5, scale=(0.1, 0.2), ratio=(2, 3), value=value)
    changed = run(T.Compose([T.ToTensor(), erasing]), np.zeros((60, 32, 32, 3), np.uint8))[:, 1] != 0
    rows, columns, area = changed.any(2).sum(1), changed.any(1).sum(1), changed.sum((1, 2))
    erased = area > 0
    assert (rows * columns == area).all() and 15 < erased.sum() < 45
    assert (abs(area[erased] / 1024 - 0.15) < 0.07).all() and (rows > columns)[erased].all()


def test_random_resized_crop_keeps_to_its_ranges(image):
    microdl.manual_seed(0)
    large = F.resize(image, (200, 300))
    top, left, height, width = np.transpose(
        [T.RandomResizedCrop.get_params(large, (0.1, 0.3), (1, 2)) for _ in range(99)]
    )
    assert (top + height <= 200).all() and (left + width <= 300).all() and len(set(left)) > 50
    assert (abs(height * width / 60_000 - 0.2) < 0.11).all() and (abs(width / height - 1.5) < 0.52).all()
    assert T.RandomResizedCrop.get_params(large, (1, 1), (1, 1)) == (0, 50, 200, 200)
    assert pixels_of(T.RandomResizedCrop((4, 5))(image)).shape == (4, 5, 3)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.Normalize(0, 1)], r"put ToTensor\(\) before"),
        ([T.RandomErasing()], r"put ToTensor\(\) before"),
        ([T.ToTensor(), T.ToTensor()], "already a tensor"),
        ([T.PILToTensor(), T.Normalize(0, 1)], "float tensor"),
        ([T.Grayscale(), T.ToTensor(), T.Normalize((0, 0, 0), 1)], "3 values, but the image has 1 channel"),
        ([T.ToTensor(), T.Normalize(0, 0)], "std must not be zero"),
        ([T.RandomCrop(33)], r"cannot cut \(33, 33\)"),
        ([T.Resize(0)], "positive"),
        ([T.Pad(1, padding_mode="wrap")], "padding_mode"),
        ([np.array, T.Resize(3)], "got ndarray"),
    ],
)
def test_mistakes_are_named(run, steps, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(T.Compose(steps), PHOTOS[:2])


def test_make_grid():
    images = microdl.tensor([[1.0, 2], [3, 5], [5, 9]]).reshape(3, 1, 1, 2)
    grid = utils.make_grid(images, nrow=2, padding=1, pad_value=-1)
    border = [-1] * 7
    assert grid.tolist() == [[border, [-1, 1, 2, -1, 3, 5, -1], border, [-1, 5, 9, -1, -1, -1, -1], border]] * 3
    assert utils.make_grid(list(images), padding=0, normalize=True)[0, 0].tolist() == [0, 0.125, 0.25, 0.5, 0.5, 1]
    assert utils.make_grid(images, padding=0, normalize=True, scale_each=True)[0, 0].tolist() == [0, 1] * 3
    assert utils.make_grid(images[1], normalize=True, value_range=(2, 4)).tolist() == [[[0.5, 1]]] * 3


def test_save_image(tmp_path):
    tensor, buffer = F.to_tensor(PICTURE).requires_grad_(), io.BytesIO()
    utils.save_image(tensor, tmp_path / "one.PNG")
    utils.save_image([tensor, tensor + 9], buffer, "png", padding=0)
    with Image.open(tmp_path / "one.PNG") as one, Image.open(buffer) as two:
        np.testing.assert_array_equal(one, PIXELS)
        np.testing.assert_array_equal(two, np.hstack([PIXELS, np.full_like(PIXELS, 255)]))
    with pytest.raises(ValueError, match="no image format"):
        utils.save_image(tensor, tmp_path / "one")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.get_dimensions(microdl.zeros(3)), r"must have shape \(..., C, H, W\), got \(3,\)"),
        (lambda: F.to_pil_image(PIXELS, "L"), "mode 'L' does not fit"),
        (lambda: F.to_tensor(PHOTOS), r"must have shape \(H, W\) or"),
        (lambda: F.normalize(microdl.zeros(2, 2), 0, 1), r"normalize takes a tensor \(..., C, H, W\)"),
        (lambda: F.normalize(F.pil_to_tensor(PICTURE), 0, 1), "needs a float tensor"),
        (lambda: F.rgb_to_grayscale(PICTURE, 2), "must be 1 or 3, got 2"),
        (lambda: F.rgb_to_grayscale(microdl.zeros(4, 2, 2)), "needs 1 or 3 channels"),
        (lambda: F.pad(PICTURE, 1, padding_mode="wrap"), "got 'wrap'"),
        (lambda: F.resize(PICTURE, (2, 2), max_size=4), "max_size needs a size of one number"),
        (lambda: T.RandomErasing(value="noise"), "got 'noise'"),
        (lambda: utils.make_grid(microdl.zeros(0, 3, 2, 2)), "one or more images"),
        (lambda: utils.make_grid(microdl.zeros(2, 3, 2, 2), nrow=0), "nrow must be positive"),
    ],
)
def test_refusals_say_what_arrived(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call()
