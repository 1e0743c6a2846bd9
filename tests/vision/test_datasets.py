import gzip
import os
import pickle
import struct
import unicodedata
from functools import partial

import numpy as np
import pytest
from PIL import Image

import microdl
from microdl.utils.data import DataLoader
from microdl.vision import datasets, transforms
from tests.vision.files import DIGITS, LABELS, PHOTOS, cifar_files, idx, mnist_files, tar, write

IMAGES_FILE, LABELS_FILE = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def assert_holds(dataset, images, labels):
    assert [(type(image), type(label), label) for image, label in dataset] == [(Image.Image, int, n) for n in labels]
    np.testing.assert_array_equal([np.asarray(image) for image, _ in dataset], images)


# MNIST


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "layout",
    ["{dash}", "{dot}", "{dash}.gz", "{dot}.gz", "{dash}/{dash}", "{dash}/{dot}", "MNIST/raw/{dash}", "MNIST/{dot}.gz"],
)
def test_idx_files_load_as_unpackers_leave_them(tmp_path, layout, packed):
    for name, content in mnist_files().items():
        dash = name.removesuffix(".gz")
        path = layout.format(dash=dash, dot=dash.replace("-idx", ".idx"))
        write(tmp_path, {path: content if packed else gzip.decompress(content)})
    assert_holds(datasets.MNIST(tmp_path), DIGITS[:4], LABELS[:4])
    assert_holds(datasets.MNIST(str(tmp_path), train=False), DIGITS[4:], LABELS[4:6])


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        (IMAGES_FILE, mnist_files()[IMAGES_FILE][:1500], "ended before"),
        (IMAGES_FILE, idx(DIGITS[:4])[:-1], "holds only 3,135"),
        (IMAGES_FILE, idx(DIGITS[:4]) + b"\0", "holds more"),
        (IMAGES_FILE, gzip.compress(struct.pack(">4I", 0x803, *[2**32 - 1] * 3)), "holds only 0"),
        (IMAGES_FILE, b"<html>Forbidden</html>", "expected an IDX file"),
        (LABELS_FILE, idx([0, 1, 10, 2]), "sample 2 has label 10"),
        (LABELS_FILE, idx([]), "no samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_idx_file_is_named(tmp_path, name, content, reason):
    with pytest.raises(RuntimeError, match=f"{name}: .*{reason}"):
        datasets.MNIST(write(tmp_path, mnist_files() | {name: content}))


def test_images_and_labels_must_be_equally_many(tmp_path):
    with pytest.raises(RuntimeError, match="4 images but 3 labels"):
        datasets.MNIST(write(tmp_path, mnist_files() | {LABELS_FILE: idx([1, 2, 3])}))


def test_a_half_unpacked_file_does_not_hide_its_archive(tmp_path):
    write(tmp_path, mnist_files() | {"train-images-idx3-ubyte": idx(DIGITS[:4])[:99]})
    assert_holds(datasets.MNIST(tmp_path), DIGITS[:4], LABELS[:4])


def test_fashion_mnist_does_not_take_the_digits_beside_it(tmp_path):
    write(tmp_path / "MNIST" / "raw", mnist_files())
    with pytest.raises(RuntimeError, match=r"download=True, or put train-images.* in .*FashionMNIST"):
        datasets.FashionMNIST(tmp_path)


def test_the_bundled_sample_has_500_of_each_digit():
    train, test = datasets.MNISTSample(), datasets.MNISTSample(train=False)
    assert (train.data.shape, test.data.shape, train.data.dtype) == ((4000, 28, 28), (1000, 28, 28), microdl.uint8)
    assert np.bincount(train.targets.tolist() + test.targets.tolist()).tolist() == [500] * 10
    ink = [train.data.numpy()[train.targets.numpy() == digit].mean() for digit in range(10)]
    assert (np.argmin(ink), np.argmax(ink)) == (1, 0)  # the labels belong to the images


def test_edits_to_data_and_targets_are_seen():
    digits = datasets.MNISTSample(train=False, transform=transforms.ToTensor(), target_transform=lambda n: -n)
    sevens = digits.targets == 7
    digits.data, digits.targets = digits.data[sevens], digits.targets[sevens]
    [(images, labels)] = DataLoader(digits, batch_size=1000)
    assert len(images) == sevens.sum() and set(labels.tolist()) == {-7}


# CIFAR


def python2_pickle(value):
    """As the published files are: protocol 2, with every string as raw bytes and NumPy's old module names."""

    def dump(item):
        match item:
            case str():
                return dump(item.encode())
            case bytes():
                return b"T" + struct.pack("<i", len(item)) + item
            case int():
                return b"J" + struct.pack("<i", item)
            case list():
                return b"](" + b"".join(map(dump, item)) + b"e"
            case dict():
                return b"}(" + b"".join(dump(key) + dump(each) for key, each in item.items()) + b"u"
        empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        uint8 = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN" + dump(-1) * 2 + b"K\x00tb"
        shape = b"".join(map(dump, item.shape)) + b"\x86"
        return empty + b"(K\x01" + shape + uint8 + b"\x89" + dump(item.tobytes()) + b"tb"

    return b"\x80\x02" + dump(value) + b"."


def with_bytes_keys_and_numpy_labels(value):
    value = {key: list(np.array(item)) if key.endswith("labels") else item for key, item in value.items()}
    return pickle.dumps({key.encode(): item for key, item in value.items()})


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("layout", ["folder", "loose", "wrapped", "tar.gz", "tar", "archive as root"])
def test_cifar_loads_in_every_form(tmp_path, classes, binary, layout):
    files, stem = cifar_files(classes, binary), f"cifar-{classes}-{'binary' if binary else 'python'}"
    layouts = {
        "folder": files,
        "loose": {os.path.basename(name): content for name, content in files.items()},
        "wrapped": {f"{stem}/{name}": content for name, content in files.items()},
        "tar": {f"{stem}.tar": tar(files, "w")},
    }
    write(tmp_path, layouts.get(layout, {f"{stem}.tar.gz": tar(files)}))
    root = tmp_path / f"{stem}.tar.gz" if layout == "archive as root" else tmp_path
    kind = getattr(datasets, f"CIFAR{classes}")
    assert_holds(kind(root), PHOTOS[:10], LABELS[:10])
    assert_holds(kind(root, train=False), PHOTOS[10:], LABELS[10:])
    assert kind(root).class_to_idx == {f"class{label}": label for label in range(classes)}


@pytest.mark.parametrize(
    "dumps", [python2_pickle, with_bytes_keys_and_numpy_labels, *(partial(pickle.dumps, protocol=n) for n in (2, 3, 5))]
)
def test_cifar_loads_as_published_or_saved_again(tmp_path, dumps):
    assert_holds(datasets.CIFAR10(write(tmp_path, cifar_files(dumps=dumps))), PHOTOS[:10], LABELS[:10])


def test_cifar_runs_no_pickled_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(RuntimeError, match=r"test_batch.*mkdir.*allow-list"):
        datasets.CIFAR10(write(tmp_path, {"test_batch": pickle.dumps(MakesAFolder())}), train=False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("data_batch_3", None, "is missing"),
        ("data_batch_3", lambda content: content[:999], "999 bytes claims"),
        (
            "data_batch_3",
            lambda _: pickle.dumps({"data": np.array([None]), "labels": [0]}),
            "(allow-list|expected uint8)",
        ),
        ("data_batch_3", lambda _: pickle.dumps({"data": np.ones((1, 3072)), "labels": [0]}), "expected uint8"),
        ("data_batch_3.bin", lambda content: content[:999], "whole number"),
        ("data_batch_3.bin", lambda content: content[:3073], "3073"),
        ("data_batch_3.bin", lambda content: b"\x0a" + content[1:], "label 10"),
    ],
)
def test_a_damaged_cifar_batch_is_named(tmp_path, name, damage, reason):
    write(tmp_path, cifar_files(binary=name.endswith(".bin")))
    [path] = tmp_path.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(RuntimeError, match=f"data_batch_3.*{reason}"):
        datasets.CIFAR10(tmp_path)
    write(tmp_path, {"cifar-10-python.tar.gz": tar(cifar_files())})
    assert_holds(datasets.CIFAR10(tmp_path), PHOTOS[:10], LABELS[:10])


@pytest.mark.parametrize("end", [15_000, -4])
def test_a_cut_off_cifar_archive_is_named(tmp_path, end):
    with pytest.raises(RuntimeError, match=r"cifar-10-python\.tar\.gz: .*ended before"):
        datasets.CIFAR10(write(tmp_path, {"cifar-10-python.tar.gz": tar(cifar_files())[:end]}))


# Folders of images

RED = Image.new("RGB", (4, 2), "red")


def test_clutter_is_skipped(tmp_path):
    clutter = [".ipynb_checkpoints/1.png", "__MACOSX/ant/._1.jpg", ".DS_Store", "notes.txt", "ant/.DS_Store"]
    clutter += ["ant/._1.jpg", "ant/Thumbs.db", "bee/.ipynb_checkpoints/1-checkpoint.png"]
    images = {"bee/rgba.png": RED.convert("RGBA"), "bee/more/grey.png": RED.convert("L"), "ant/2.JPG": RED}
    folder = datasets.ImageFolder(write(tmp_path, dict.fromkeys(clutter, b"junk") | images), transforms.ToTensor())
    assert (folder.classes, folder.targets) == (["ant", "bee"], [0, 1, 1])
    assert next(iter(DataLoader(folder, batch_size=3)))[0].shape == (3, 3, 2, 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.Png", Image.new("L", (4, 2), 90), (90, 90, 90)),
        ("bits.bmp", Image.new("1", (4, 2), 1), (255, 255, 255)),
        ("palette.gif", RED.convert("P"), (255, 0, 0)),
        ("palette.png", Image.new("RGBA", (4, 2), (255, 0, 0, 128)).quantize(), (255, 0, 0)),
        ("print.jpeg", RED.convert("CMYK"), (255, 0, 0)),
        ("café à Zürich.TIFF", RED, (255, 0, 0)),
    ],
)
def test_every_kind_of_photo_loads_as_rgb(tmp_path, name, image, colour):
    [(loaded, _)] = datasets.ImageFolder(write(tmp_path, {f"a/{name}": image}))
    np.testing.assert_allclose(np.asarray(loaded), np.broadcast_to(colour, (2, 4, 3)), atol=2)


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    Image.fromarray(PHOTOS[0, :8]).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(datasets.folder.default_loader(tmp_path / "turned.png"), np.rot90(PHOTOS[0, :8], -1))


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_accented_classes_get_the_same_labels_from_any_system(tmp_path, form):
    folder = datasets.ImageFolder(write(tmp_path, {unicodedata.normalize(form, "été/1.png"): RED, "fall/1.png": RED}))
    assert (folder.class_to_idx, folder.targets) == ({"fall": 0, "été": 1}, [0, 1])


@pytest.mark.parametrize("end", [0, 1000])
def test_an_unreadable_image_is_named_and_can_be_left_out(tmp_path, end):
    path = write(tmp_path, {"a/broken.png": Image.fromarray(PHOTOS[0])}) / "a" / "broken.png"
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(RuntimeError, match=r"(?s)broken\.png.*is_valid_file=datasets\.folder\.is_readable"):
        datasets.ImageFolder(tmp_path)[0]
    write(tmp_path, {"a/sound.PNG": RED, "a/notes.txt": b""})
    with pytest.warns(UserWarning, match=r"broken\.png.*left out") as warned:
        folder = datasets.ImageFolder(tmp_path, is_valid_file=datasets.folder.is_readable)
    assert (folder.samples, len(warned)) == ([(str(tmp_path / "a" / "sound.PNG"), 0)], 1)


def test_mixed_sizes_suggest_resize(tmp_path):
    folder = datasets.ImageFolder(
        write(tmp_path, {"a/1.png": RED, "a/2.png": RED.resize((3, 3))}), transforms.ToTensor()
    )
    with pytest.raises(RuntimeError, match="Resize"):
        list(DataLoader(folder, batch_size=2))


def test_empty_folders_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no class folders"):
        datasets.ImageFolder(write(tmp_path, {"1.png": RED}))
    with pytest.raises(FileNotFoundError, match="bee holds no images"):
        datasets.ImageFolder(write(tmp_path, {"ant/1.png": RED, "bee/notes.txt": b""}))
    assert datasets.ImageFolder(tmp_path, allow_empty=True).classes == ["ant", "bee"]
    assert datasets.ImageFolder(tmp_path, loader=os.path.basename, is_valid_file=bool)[1] == ("notes.txt", 1)


# Images that need no files


def test_image_array_checks_its_arguments():
    assert_holds(datasets.ImageArray(PHOTOS, np.array(LABELS)), PHOTOS, LABELS)
    with pytest.raises(TypeError, match="uint8"):
        datasets.ImageArray(PHOTOS / 255, LABELS)
    with pytest.raises(ValueError, match=r"got \(12, 3, 32, 32\)"):
        datasets.ImageArray(PHOTOS.transpose(0, 3, 1, 2), LABELS)


def test_fake_data_repeats():
    first, second = (list(datasets.FakeData(3, (1, 4, 5), num_classes=2)) for _ in range(2))
    assert first == second and first[0][0] != first[1][0]
    assert [(image.size, label in (0, 1)) for image, label in first] == [((5, 4), True)] * 3
