"""The transforms give torchvision's numbers, and the random ones draw from its distributions."""

import sys
import types

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import microdl
from tests.vision.files import PHOTOS

torch = pytest.importorskip("torch")
# Only its Python half is needed, so a build whose operators were compiled for another PyTorch will do.
sys.modules.setdefault("torchvision._meta_registrations", types.ModuleType("operators"))
torchvision = pytest.importorskip("torchvision")
pytest.importorskip("torchvision.transforms.v2")

LIBRARIES = [(microdl, microdl.vision), (torch, torchvision)]
PIXELS = np.array(Image.fromarray(PHOTOS[0, :9, :11]).resize((26, 21), Image.Resampling.BICUBIC)) // 4 * 3 + 20
PIXELS[0, :4] = [[0, 0, 0], [200, 200, 200], [200, 200, 0], [0, 90, 90]]
CORNERS, PULLED = [[0, 0], [25, 0], [25, 20], [0, 20]], [[3, 1], [21, 4], [24, 19], [2, 15]]

QUALITIES = "brightness", "contrast", "saturation", "hue"

WARPS = [
    *((name, (), {}) for name in ("hflip", "vflip")),
    ("crop", (-2, 3, 9, 30), {}),
    ("center_crop", ([8, 31],), {}),
    ("pad", ([1, 2, 3, 4],), {"fill": 1}),
    ("pad", ([3, 2],), {"padding_mode": "reflect"}),
    ("five_crop", ([5, 8],), {}),
    ("ten_crop", ([6, 6], True), {}),
    *(("resize", ([13],), {"interpolation": mode}) for mode in (0, 2, 3)),
    ("resized_crop", (2, 3, 9, 14, [20, 17]), {}),
    *(("rotate", (angle,), {"expand": expand}) for angle in (-17.0, 131.0, 180) for expand in (False, True)),
    ("rotate", (90,), {"expand": True}),
    ("rotate", (31.0,), {"interpolation": 2}),
    ("rotate", (31.0,), {"interpolation": 2, "center": [4, 7], "fill": [1.0]}),
    ("affine", (21.0, [3, -2], 1.3, [11.0, -7.0]), {"fill": [1.0]}),
    ("affine", (-40.0, [0, 1], 0.7, 9.0), {"interpolation": 2, "center": [0, 0], "fill": [0.0]}),
    ("affine", (0.0, [5, 0], 1.0, [0.0]), {}),
    ("perspective", (CORNERS, PULLED), {"fill": [1.0]}),
    ("perspective", (PULLED, CORNERS), {"interpolation": 0}),
]
RECOLOURINGS = [
    *(
        (f"adjust_{quality}", (factor,), {})
        for quality in ("brightness", "contrast", "saturation", "sharpness", "gamma")
        for factor in (0.3, 1.7)
    ),
    *(("adjust_hue", (turn,), {}) for turn in (-0.5, -0.07, 0.0, 0.31)),
    *((name, (), {}) for name in ("invert", "autocontrast", "equalize", "rgb_to_grayscale")),
    ("posterize", (3,), {}),
    ("solarize", (0.5,), {}),
    ("gaussian_blur", ([5, 3],), {}),
    ("gaussian_blur", ([3, 7], [0.4, 2.0]), {}),
]


def image_of(kind, framework, vision):
    planes = framework.from_numpy(PIXELS.transpose(2, 0, 1).copy())
    return {
        "picture": Image.fromarray(PIXELS),
        "grey picture": Image.fromarray(PIXELS[..., 0]),
        "bytes": planes,
        "floats": planes / 255,
        "grey floats": planes[:1] / 255,
        "batch": framework.stack([planes, planes.flip(0) // 2]) / 255,
        "Image": vision.tv_tensors.Image(planes),
        "Mask": vision.tv_tensors.Mask(planes[0].long() // 16),
    }[kind]


def assert_same(ours, theirs, levels=1):
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, levels)
        return
    assert type(ours).__name__ == type(theirs).__name__
    exact = isinstance(theirs, Image.Image) or type(theirs).__name__ == "Mask"
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    np.testing.assert_allclose(ours, theirs, 0, 0 if exact else 1e-5 if ours.dtype.kind == "f" else levels)


@pytest.mark.parametrize("kind", ["picture", "grey picture", "bytes", "floats", "grey floats", "batch", "Image"])
@pytest.mark.parametrize(("name", "args", "options"), WARPS + RECOLOURINGS)
def test_functions(kind, name, args, options):
    # The first API knows no kinds of tensor, counts only the levels of bytes, and pads a quarter turn by a pixel.
    second = kind == "Image" or name in ("posterize", "equalize") or args == (90,)
    if name == "solarize" and kind.endswith(("picture", "bytes", "Image")):
        args = (128,)
    results = []
    for framework, vision in LIBRARIES:
        functions = (vision.transforms.v2 if second else vision.transforms).functional
        results.append(getattr(functions, name)(image_of(kind, framework, vision), *args, **options))
    assert_same(*results)


@pytest.mark.parametrize(
    ("name", "args", "options"), [warp for warp in WARPS if warp[0] not in ("five_crop", "ten_crop")]
)
def test_masks(name, args, options):
    functions = [getattr(vision.transforms.v2.functional, name) for _, vision in LIBRARIES]
    masks = [image_of("Mask", *library) for library in LIBRARIES]
    assert_same(*(function(mask, *args, **options) for function, mask in zip(functions, masks, strict=True)))


@pytest.mark.parametrize("mode", [2, 3])
def test_a_large_photo(mode):
    picture = Image.fromarray(PIXELS).resize((901, 701))
    bytes_of = [vision.transforms.functional.pil_to_tensor(picture) for _, vision in LIBRARIES]
    assert_same(*bytes_of, levels=0)
    functions = [vision.transforms.functional.resize for _, vision in LIBRARIES]
    assert_same(*(resize(image[None, :, 9:], 100, mode) for resize, image in zip(functions, bytes_of, strict=True)))


@pytest.mark.parametrize("old", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("new", ["uint8", "int16", "float32", "float64"])
def test_scaling_between_types(old, new):
    results = []
    for framework, vision in LIBRARIES:
        ramp = framework.arange(256, dtype=framework.uint8).reshape(1, 16, 16)
        steps = [vision.transforms.ConvertImageDtype(getattr(framework, name)) for name in (old, new)]
        results.append(vision.transforms.Compose(steps)(ramp))
    assert_same(*results, levels=0)


def test_a_pipeline_for_a_picture_and_its_mask():
    results = []
    for framework, vision in LIBRARIES:
        v2, kinds = vision.transforms.v2, vision.tv_tensors
        steps = [
            v2.ToImage(),
            v2.ToDtype({kinds.Image: framework.float32, kinds.Mask: framework.int32, "others": None}, scale=True),
            v2.Resize(None, max_size=40),
            v2.Pad(2, fill={kinds.Mask: 255, "others": 0.5}),
            v2.RandomAffine((20, 20), scale=(1.1, 1.1), shear=(5, 5, 3, 3), interpolation="bilinear"),
            v2.RandomApply([v2.RandomHorizontalFlip(1), v2.ColorJitter(hue=(0.2, 0.2))], 1),
            v2.GaussianBlur(3, 0.8),
            v2.RandomGrayscale(1),
            v2.Normalize([0.5], [0.5]),
        ]
        sample = Image.fromarray(PIXELS), image_of("Mask", framework, vision), framework.tensor(3)
        results.append(v2.Compose(steps)(*sample))
    assert_same(*results)


@pytest.mark.parametrize(
    "draw",
    [
        lambda T: np.hstack(T.RandomAffine.get_params([-9, 30], [0.1, 0.3], [0.5, 2], [-4, 4, 1, 9], [40, 20])),
        lambda T: np.ravel(T.RandomPerspective.get_params(21, 10, 0.7)),
        lambda T: np.hstack(
            T.ColorJitter.get_params(*(getattr(T.ColorJitter(1.5, 0.2, (1, 3), 0.1), name) for name in QUALITIES))
        ),
    ],
)
def test_draws(draw):
    microdl.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (np.array([draw(vision.transforms) for _ in range(300)]) for _, vision in LIBRARIES)
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 1e-3
    assert (abs(np.ptp(ours, 0) - np.ptp(theirs, 0)) <= 0.05 * np.ptp(theirs, 0)).all()


@pytest.mark.parametrize(
    "policy", [lambda T: T.RandAugment(1, 17, fill=7), lambda T: T.TrivialAugmentWide(2, fill=7)], ids=["rand", "wide"]
)
def test_a_policy_can_give_the_same_pictures(policy):
    microdl.manual_seed(0), torch.manual_seed(0)
    picture = Image.fromarray(PIXELS).resize((47, 41))
    policies = [policy(vision.transforms) for _, vision in LIBRARIES]
    ours, theirs = ({transform(picture).tobytes() for _ in range(500)} for transform in policies)
    ours, theirs = (np.array([list(each) for each in pictures], np.int16) for pictures in (ours, theirs))
    alike = abs(ours[:, None] - theirs).max(2) <= 1
    assert len(ours) > 20 and alike.any(0).all() and alike.any(1).all()
