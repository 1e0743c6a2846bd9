"""Finding the files and the classes in a folder, as people's folders really are."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from microdl.vision.datasets._decode import HEIC_EXTENSIONS

IMG_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".ppm", ".pgm", ".pbm", ".pnm", ".bmp", ".gif", ".tga"),
    *(".tif", ".tiff", ".webp", ".avif", *HEIC_EXTENSIONS),
)

_HELD_OUT = r"test(?:ing)?|val(?:id(?:ation)?)?|eval|dev|pred"
_WORD = r"(?i)(?<![a-z])(?:{})(?=(?:set|data)?(?![a-z]))"  # as in "val", "seg_test", "Testset" and "val2017"


def has_image_suffix(path: str) -> bool:
    """Whether a file's name says that it is an image."""
    return path.lower().endswith(IMG_EXTENSIONS)


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, which would change the name's sorted place, and so its label."""
    return unicodedata.normalize("NFC", name)


def subfolders(folder: str) -> list[str]:
    """The sorted names of the folders in this one, but for clutter and for links that lead back up."""
    with os.scandir(folder) as entries:
        paths = [entry.path for entry in entries if not _is_clutter(entry.name) and os.path.isdir(entry)]
    return sorted(os.path.basename(path) for path in paths if not _leads_up(path))


def files_under(folder: str, owners: dict[str, str]) -> Iterator[str]:
    """The files at any depth, each folder's once. `owners` gives each real folder the one whose walk has been there."""
    pending = [folder]
    while pending:
        parent = pending.pop()
        real = os.path.realpath(parent)
        if owners.get(real, folder) != folder:
            raise ValueError(
                f"a link puts {real} under both {owners[real]} and {folder}, so its images have two labels"
            )
        if real not in owners:
            owners[real] = folder
            paths = (os.path.join(parent, name) for name in sorted(os.listdir(parent)) if not _is_clutter(name))
            yield from (path for path in paths if not os.path.isdir(path))
            pending += [os.path.join(parent, name) for name in reversed(subfolders(parent))]


def class_names(root: str) -> list[str]:
    """The classes of the images under `root`, in the order of their labels."""
    names = subfolders(root)
    if not names:
        cure = "for images without labels, use ImageFiles"
        raise FileNotFoundError(f"{root} holds no class folders; expected images such as {root}/cat/1.jpg; {cure}")
    if inner := _wrapped(root, names):
        raise ValueError(
            f"{inner} seems to hold class folders and not to be one. Give that folder as the root, or if the classes "
            f"really are {names}, say so with classes="
        )
    classes = sorted(set(map(composed, names)))
    known = _training_classes(root)
    return known + [name for name in classes if name not in known] if set(known) & set(classes) else classes


def _wrapped(root: str, names: list[str]) -> str | None:
    """The folder that was probably meant, if what look like classes are a wrapper or a dataset's splits."""
    folders = {name: os.path.join(root, name) for name in names}
    are_splits = all(re.search(_WORD.format(f"train(?:ing)?|{_HELD_OUT}"), name) for name in names)
    for name, folder in folders.items():
        inner = subfolders(folder)
        while len(names) == 1 and len(inner) == 1:
            folder = os.path.join(folder, inner[0])
            inner = subfolders(folder)
        repeats_the_rest = 1 < len(names) - 1 <= len(inner) and folders.keys() - inner <= {name}
        if len(names) == 1 or are_splits or repeats_the_rest:
            filled = (any(map(has_image_suffix, files_under(os.path.join(folder, each), {}))) for each in inner)
            if sum(filled) > 1:
                return folder
    return None


def _training_classes(root: str) -> list[str]:
    """The classes of the training folder that stands beside `root`, if the name of `root` says it is held out."""
    path = Path(os.path.abspath(root))
    depth = 2 if path.name == path.parent.name else 1  # test/test goes with train/train
    for word in ("train", "training", "Train", "Training", "TRAIN"):
        name = re.sub(_WORD.format(_HELD_OUT), word, path.name)
        if name != path.name and os.path.isdir(sibling := path.parents[depth - 1].joinpath(*[name] * depth)):
            return sorted(set(map(composed, subfolders(str(sibling)))))
    return []


def _leads_up(path: str) -> bool:
    """Whether this is a link to a folder that it lies in, by the way it was reached or in fact."""
    if not os.path.islink(path):
        return False
    target = Path(path).resolve()
    return any(above.resolve().is_relative_to(target) for above in Path(path).absolute().parents)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")
