"""Pictures and folders as people have them."""

import copy
import io
import pickle
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import microdl
from microdl.utils.data import DataLoader
from microdl.vision import transforms as T
from microdl.vision.datasets import ImageFiles, ImageFolder, _decode
from microdl.vision.datasets.folder import default_loader, is_readable
from microdl.vision.transforms import v2
from tests.vision.files import PHOTOS, write

RAMP = np.arange(256).reshape(8, 32)
RED = Image.new("RGB", (4, 2), "red")


def load(folder, content, name="picture.png"):
    return default_loader(write(folder, {name: content}) / name)


def png(values):
    """A 16-bit PNG of (H, W, channels), which Pillow cannot write."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def tiff(values, compressed=False, more=()):
    """A TIFF of (H, W, channels), with the array's own type and byte order."""
    (height, width, channels), order = values.shape, values.dtype.str[0]
    data = zlib.compress(values.tobytes()) if compressed else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if compressed else 1, 262: 1 + (channels > 1)}
    tags |= {273: 8, 277: channels, 278: height, 279: len(data), 339: "_uif".index(values.dtype.kind), **dict(more)}
    fields = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(tags.items()))
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + fields + bytes(4)


# More than 8 bits


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("kind", "channels", "low", "step"),
    [
        *((kind, channels, 30_000, 1) for kind in ("<u2", ">u2") for channels in (1, 3)),
        *((kind, 1, -1024, 16) for kind in ("<i2", ">i2", "<i4", ">i4")),
        ("<u4", 1, 0, 2**24),
        *((kind, 1, low, step) for kind in ("<f4", ">f4") for low, step in ((0, 1e-6), (-500, 9))),
    ],
)
def test_a_deep_tiff_keeps_its_levels_on_one_scale(tmp_path, kind, channels, low, step, compressed):
    values = (low + step * RAMP[..., None] + np.arange(channels)).astype(kind)
    result = T.ToTensor()(load(tmp_path, tiff(values, compressed), "scan.tif"))
    assert (type(result), result.dtype) == (microdl.Tensor, microdl.float32)
    expected = np.broadcast_to(values.transpose(2, 0, 1), (3, 8, 32)) / (1 if "f" in kind else 65535)
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("form", [1, 2, 3, 4, "P5", "P6"])
def test_12_bits_in_a_png_or_ppm_keep_their_levels(tmp_path, form):
    channels = {"P5": 1, "P6": 3}.get(form, form)
    values = np.repeat(RAMP[..., None] * 16 + 1, channels, 2)
    values[..., channels - 1 if channels in (2, 4) else 9 :] = 65535
    content = png(values) if form == channels else f"{form} 32 8 65535\n".encode() + values.astype(">u2").tobytes()
    np.testing.assert_allclose(load(tmp_path, content).numpy(), [values[..., 0] / 65535] * 3, rtol=1e-6)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_deep_picture_is_turned_upright_once(tmp_path, channels):
    content = tiff(np.repeat(RAMP[..., None], channels, 2).astype("<u2"), more={274: 6})
    np.testing.assert_allclose(load(tmp_path, content).numpy()[0] * 65535, np.rot90(RAMP, -1), rtol=1e-6)


@pytest.mark.parametrize("convert", [T.ToTensor(), v2.Compose([v2.ToImage(), v2.ToDtype(microdl.float32, scale=True)])])
def test_deep_and_ordinary_pictures_share_a_batch(tmp_path, convert):
    files = {"a/1.png": Image.new("L", (9, 7), 51), "a/2.png": Image.fromarray(np.full((8, 8), 51 * 257, np.uint16))}
    steps = [T.Resize(6), T.RandomCrop(4), T.ColorJitter(brightness=(2, 2)), convert, T.Normalize([0, 0, 0], 1)]
    [(batch, _)] = DataLoader(ImageFolder(write(tmp_path, files), T.Compose(steps)), batch_size=2)
    np.testing.assert_allclose(batch.numpy(), np.full((2, 3, 4, 4), 0.4), atol=1e-6)


def test_levels_that_would_be_lost_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"picture\.png: float32 cannot tell apart"):
        load(tmp_path, tiff((2**30 + RAMP[..., None]).astype("<i4")))
    with pytest.raises(ValueError, match="separate planes"):
        load(tmp_path, tiff(np.zeros((2, 2, 3), "<u2"), more={284: 2}))
    heights = T.Resize(4)(load(tmp_path, tiff(RAMP[..., None].astype("<f4"))))
    with pytest.raises(ValueError, match="would clip"):
        T.ColorJitter(0.1)(heights)
    assert T.ColorJitter(0.1)(T.Normalize(0, 255)(heights)).max() < 1.01


@pytest.mark.parametrize("order", ["<u2", ">u2"])
def test_to_tensor_keeps_the_top_half_of_16_bits(order):
    with Image.open(io.BytesIO(tiff((RAMP[..., None] * 257).astype(order)))) as image:
        np.testing.assert_array_equal(T.ToTensor()(image).numpy()[0], RAMP * 257)


# Transparency


@pytest.mark.parametrize("form", ["RGBA", "LA", "palette", "webp", "deep"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (128, 255), (255, 0)])
def test_a_drawing_on_a_transparent_ground_is_visible(tmp_path, form, ink, ground):
    pixels = np.full((8, 8, 4), ink, np.uint8)
    pixels[..., 3] = np.eye(8) * 255
    drawing, file = Image.fromarray(pixels), io.BytesIO()
    drawing = drawing.quantize() if form == "palette" else drawing.convert("LA") if form == "LA" else drawing
    drawing.save(file, "webp" if form == "webp" else "png", lossless=True)
    result = T.ToTensor()(load(tmp_path, png(pixels.astype(int) * 257) if form == "deep" else file.getvalue()))
    np.testing.assert_allclose(result.numpy() * 255, [np.where(np.eye(8), ink, ground)] * 3, atol=1e-3)


def test_an_alpha_channel_that_is_all_zero_hides_nothing(tmp_path):
    assert load(tmp_path, Image.new("RGBA", (1, 1), (1, 2, 3, 0))).getpixel((0, 0)) == (1, 2, 3)


# EXIF


def photo(*entries, cut=None):
    """A JPEG with little-endian EXIF data from (tag, type, count, four bytes of value)."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif, file = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + fields + bytes(4), io.BytesIO()
    Image.fromarray(PHOTOS[0, :8]).save(file, "jpeg", exif=exif[:cut])
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation(tmp_path, orientation):
    content = photo((0x0112, 3, 1, bytes([orientation])))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    for use in (
        ImageOps.exif_transpose,  # which must find nothing left to do
        copy.deepcopy,
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: image.crop((-1, 2.5, 5, 7)).crop((1, 0, 4, 3)),
        lambda image: image.convert("L").rotate(30),
        lambda image: image.thumbnail((5, 5)) or image,
        lambda image: image.paste("red", (0, 0, 2, 3)) or image.crop((1, 1, 4, 4)),
        *(lambda image, mode=mode: image.crop((1, 0, 7, 8)).resize((3, 5), mode) for mode in Image.Resampling),
    ):
        np.testing.assert_array_equal(use(load(tmp_path, content)), use(expected.copy()))
    assert load(tmp_path, content) == load(tmp_path, content)


def test_a_sideways_photo_is_turned_only_once_it_is_small(tmp_path, monkeypatch):
    turned, transpose = [], Image.Image.transpose
    monkeypatch.setattr(Image.Image, "transpose", lambda image, how: turned.append(image.size) or transpose(image, how))
    T.RandomResizedCrop(2)(load(tmp_path, photo((0x0112, 3, 1, b"\6"))))
    assert [height for _, height in turned] == [2]


@pytest.mark.filterwarnings("ignore")
def test_no_faulty_field_stops_a_photo(tmp_path):
    turned, unit = (0x0112, 3, 1, b"\6"), (0x0128, 3, 1, b"\2")
    for kind in range(14):
        for count in (0, 1, 2, 3, 2**31):
            for tag in (0x011A, 0x8769, 0x8825):  # the resolution, and two links to further fields
                assert load(tmp_path, photo(turned, unit, (tag, kind, count, b"7"))).size == (8, 32)
            assert load(tmp_path, photo((0x010F, kind, count, b"\xff\xff"), turned)).size == (8, 32)  # the maker
            assert load(tmp_path, photo((0x0112, kind, count, b"\1"))).size == (32, 8)
    for cut in range(6, 20):
        assert load(tmp_path, photo(turned, cut=cut)).size == (32, 8)
    assert load(tmp_path, photo((0x0112, 2, 2, b"6"))).size == (8, 32)


# HEIC


@pytest.fixture
def without_heic(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(_decode, "_can_read_heic", _decode._can_read_heic.__wrapped__)


def test_heic_without_its_decoder_is_an_error(tmp_path, without_heic):
    heic = b"\0\0\0\x18ftypheic"
    write(tmp_path, {"a/cat/0.jpg": RED, "a/cat/1.HEIC": heic, "b/cat/renamed.jpg": heic})
    for read in (
        lambda: ImageFolder(tmp_path / "a"),
        lambda: ImageFiles(tmp_path / "a"),
        lambda: ImageFolder(tmp_path / "a", is_valid_file=is_readable),
        lambda: ImageFolder(tmp_path / "b")[0],
    ):
        with pytest.raises(ValueError, match=r"cat.\w+\.\w+ is a HEIC photo.*pip install pillow-heif"):
            read()
    assert len(ImageFolder(tmp_path / "a", loader=len)) == 2


def test_heic_is_read_and_turned_once(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    picture, exif, file = (
        Image.fromarray(RAMP.astype(np.uint8)).resize((64, 32)).convert("RGB"),
        Image.Exif(),
        io.BytesIO(),
    )
    exif[0x0112] = 6
    pillow_heif.from_pillow(picture).save(file, exif=exif.tobytes(), quality=95)
    [(loaded, _)] = ImageFolder(write(tmp_path, {"cat/1.HEIC": file.getvalue()}))
    np.testing.assert_allclose(loaded, np.rot90(picture, -1), atol=6)


# Folders


def folder_of(root, *paths):
    return write(root, {f"{path}/1.png": RED for path in paths})


@pytest.mark.parametrize(
    "links",
    [
        {"cat/loop": "."},
        {"cat/all": ".."},
        {"cat/more/up": "../../.."},
        {"loop": "."},
        {"cat/again": "more", "cat/more/back": "..", "cat/self": "self"},
    ],
    ids=str,
)
def test_links_that_loop_count_nothing_twice(tmp_path, links):
    root = folder_of(tmp_path / "pets", "cat", "cat/more", "dog", "../beside")
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert (ImageFolder(root).classes, ImageFolder(root).targets, len(ImageFiles(root))) == (
        ["cat", "dog"],
        [0, 0, 1],
        3,
    )


def test_links_are_followed_but_give_no_image_two_labels(tmp_path):
    root = folder_of(tmp_path / "pets", "cat", "../store/dog", "../store/dog/young")
    (root / "dog").symlink_to("../store/dog")
    (tmp_path / "store/dog/home").symlink_to(root)
    assert ImageFolder(root).targets == [0, 1, 1]
    (root / "cat/pups").symlink_to("../dog/young")
    with pytest.raises(ValueError, match=r"young under both .*cat and .*dog"):
        ImageFolder(root)


@pytest.mark.parametrize(
    ("paths", "meant"),
    [
        (["train/cat", "train/dog"], "train"),
        (["archive/pets/cat", "archive/pets/dog", "__MACOSX/archive"], "pets"),
        (["seg_train/cat", "seg_train/dog", "test"], "seg_train"),
        (["cat", "dog", "copy/cat", "copy/dog"], "copy"),
    ],
)
def test_a_wrapper_is_not_taken_for_a_class(tmp_path, paths, meant):
    with pytest.raises(ValueError, match=f"{meant} seems to hold class folders"):
        ImageFolder(folder_of(tmp_path, *paths))
    outer = sorted({path.split("/")[0] for path in paths} - {"__MACOSX"})
    assert ImageFolder(tmp_path, classes=outer).classes == outer


@pytest.mark.parametrize("paths", [["faces"], ["faces/all"], ["bus/in", "bus/out", "train/in", "train/out"]])
def test_classes_may_have_subfolders(tmp_path, paths):
    assert len(ImageFolder(folder_of(tmp_path, *paths))) == len(paths)


@pytest.mark.parametrize(
    ("train", "val"), [("train", "val"), ("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test")]
)
def test_a_held_out_folder_has_the_labels_of_its_training_folder(tmp_path, train, val):
    folder_of(tmp_path / train, "bird", "cat", "dog")
    held_out = ImageFolder(folder_of(tmp_path / val, "ant", "cat", "dog"))
    assert (held_out.classes, held_out.targets) == (["bird", "cat", "dog", "ant"], [3, 1, 2])


def test_given_classes(tmp_path):
    folder_of(tmp_path, "cat", "dog")
    assert ImageFolder(tmp_path, classes=["dog", "bird", "cat"]).targets == [2, 0]
    with pytest.raises(ValueError, match=r"\['cat', 'dog'\], got \['cat'\]"):
        ImageFolder(tmp_path, classes=["cat"])


def test_images_without_labels_come_with_their_paths(tmp_path):
    write(tmp_path, {"new/b.png": RED, "new/more/a.JPG": RED, "new/notes.txt": b"", "one.png": RED, "none/.a.png": RED})
    [(batch, paths)] = DataLoader(ImageFiles([tmp_path / "new", tmp_path / "one.png"], T.ToTensor()), batch_size=9)
    assert batch.shape == (3, 3, 2, 4)
    assert list(paths) == [str(tmp_path / name) for name in ("new/b.png", "new/more/a.JPG", "one.png")]
    for name in ("none", "absent"):
        with pytest.raises(FileNotFoundError, match=name):
            ImageFiles(tmp_path / name)
