"""`torch.hub`: weights by their address, kept in the folder in which PyTorch keeps them."""

import importlib.util
import os
import re
import shutil
import sys
from typing import Any
from urllib.parse import urlparse

from tqdm import tqdm as tqdm

from microdl._compat import files
from microdl.utils._download import download
from microdl.vision.models._weights import hub_folder

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")  # as in resnet18-f37072fd.pth
_chosen_dir: str | None = None


def _get_torch_home() -> str:
    return str(hub_folder().parent)


def get_dir() -> str:
    """The folder for downloads: the one given to `set_dir`, or `hub` in $TORCH_HOME or ~/.cache/torch."""
    return _chosen_dir or str(hub_folder())


def set_dir(d: str | os.PathLike[str]) -> None:
    """Choose the folder for downloads."""
    global _chosen_dir
    _chosen_dir = os.path.expanduser(d)


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Download to `dst`, which is replaced only by a whole file whose SHA-256 starts with `hash_prefix`."""
    target = os.path.expanduser(dst)
    fresh = os.path.join(os.path.dirname(target), f".{os.urandom(4).hex()}", os.path.basename(target))
    try:  # elsewhere at first, since `download` is content with a file that is there
        os.replace(download(url, fresh, f"sha256:{hash_prefix}" if hash_prefix else None, progress), target)
    finally:
        shutil.rmtree(os.path.dirname(fresh), ignore_errors=True)


def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike[str] | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """`torch.load` of a file that is downloaded once. Unlike PyTorch's, it runs no code from it by default."""
    file_name = file_name or os.path.basename(urlparse(url).path)
    if file_name in ("", ".", ".."):
        raise ValueError(f"load_state_dict_from_url needs a file_name, as {url!r} does not end in one")
    path = os.path.join(model_dir or os.path.join(get_dir(), "checkpoints"), file_name)
    if not os.path.exists(path):
        print(f'Downloading: "{url}" to {path}', file=sys.stderr)
        digits = HASH_REGEX.search(file_name) if check_hash else None
        download_url_to_file(url, path, digits[1] if digits else None, progress)
    return files.load(path, map_location, weights_only=weights_only)


def load(
    repo_or_dir: str, model: str, *args: Any, source: str = "github", trust_repo: Any = None,
    force_reload: bool = False, verbose: bool = True, skip_validation: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    """Call the function `model` of a folder's hubconf.py."""
    if source != "local":
        raise NotImplementedError(
            f"microdl, which is standing in for PyTorch, does not download code: clone {repo_or_dir}, "
            "and give torch.hub.load its folder and source='local'"
        )
    sys.path.insert(0, folder := os.fspath(repo_or_dir))
    try:
        spec: Any = importlib.util.spec_from_file_location("hubconf", os.path.join(folder, "hubconf.py"))
        spec.loader.exec_module(hubconf := importlib.util.module_from_spec(spec))
        if not callable(entry := getattr(hubconf, model, None)):
            raise RuntimeError(f"the hubconf.py in {folder} has no function {model!r}")
        return entry(*args, **kwargs)
    finally:
        sys.path.remove(folder)
