"""Small datasets, written in the published layouts."""

import gzip
import io
import pickle
import struct
import tarfile

import numpy as np
from PIL import Image

STREAM = np.random.default_rng(0)
DIGITS = STREAM.integers(256, size=(6, 28, 28), dtype=np.uint8)
PHOTOS = STREAM.integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
LABELS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


def idx(array):
    array = np.asarray(array, np.uint8)
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def mnist_files():
    """Four training digits and two test digits, as the four published files."""
    files = {}
    for split, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        files[f"{split}-images-idx3-ubyte.gz"] = gzip.compress(idx(DIGITS[rows]), mtime=0)
        files[f"{split}-labels-idx1-ubyte.gz"] = gzip.compress(idx(LABELS[rows]), mtime=0)
    return files


def cifar_files(classes=10, binary=False, dumps=pickle.dumps):
    """Ten training photos and two test photos, keyed by their paths in the published archive."""
    planes = PHOTOS.transpose(0, 3, 1, 2).reshape(12, -1)
    names = [f"class{label}" for label in range(classes)]
    if classes == 10:
        folder = "cifar-10-batches-bin" if binary else "cifar-10-batches-py"
        splits = {f"data_batch_{n + 1}": slice(2 * n, 2 * n + 2) for n in range(5)} | {"test_batch": slice(10, 12)}
        key, meta = "labels", {"batches.meta.txt": names} if binary else {"batches.meta": {"label_names": names}}
    else:
        folder = "cifar-100-binary" if binary else "cifar-100-python"
        splits = {"train": slice(10), "test": slice(10, 12)}
        key, meta = "fine_labels", {"fine_label_names.txt": names} if binary else {"meta": {"fine_label_names": names}}

    files = {name: ("\n".join(value) + "\n\n").encode() if binary else dumps(value) for name, value in meta.items()}
    for name, rows in splits.items():
        if binary:
            coarse = b"\x13" if classes == 100 else b""
            records = zip(LABELS[rows], planes[rows], strict=True)
            files[f"{name}.bin"] = b"".join(coarse + bytes([label]) + pixels.tobytes() for label, pixels in records)
        else:
            files[name] = dumps({"data": planes[rows], key: LABELS[rows]})
    return {f"{folder}/{name}": content for name, content in files.items()}


def tar(files, mode="w:gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write(root, files):
    """Write bytes, or PIL images in the format of their suffix, under `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Image.Image):
            content.save(root / name)
        else:
            (root / name).write_bytes(content)
    return root
