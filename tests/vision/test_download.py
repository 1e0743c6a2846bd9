"""Downloads, from a server on the loopback interface. A mirror's first path segment says how it behaves."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from microdl.utils import _download
from microdl.vision import datasets
from tests.vision.files import cifar_files, mnist_files, tar, write

ARCHIVE = "cifar-10-python.tar.gz"
FILES = mnist_files() | {ARCHIVE: tar(cifar_files())}
FAULTS = ["403", "503", "silent", "html", "half"]


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        _, behaviour, name = self.path.split("/")
        self.server.requested.append(name)
        if behaviour == "silent":
            self.rfile.read()  # until the client gives up
            return
        body = b"<html>Please sign in</html>" if behaviour == "html" else FILES[name]
        self.send_response(int(behaviour) if behaviour.isdigit() else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if behaviour == "half" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(monkeypatch):
    """Point a dataset at local mirrors. Returns the list of the names that they are asked for."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.requested = []
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_download, "TIMEOUT", 1)

    def serve(kind, behaviours):
        monkeypatch.setattr(kind, "mirrors", [f"http://127.0.0.1:{server.server_port}/{each}/" for each in behaviours])
        checksums = [(name, hashlib.md5(FILES[name]).hexdigest()) for name, _ in kind.resources]
        monkeypatch.setattr(kind, "resources", checksums)
        return server.requested

    yield serve
    server.shutdown()
    server.server_close()


def test_each_failing_mirror_gives_way_to_the_next(serve, tmp_path):
    requested = serve(datasets.CIFAR10, [*FAULTS, "good", "good"])
    assert len(datasets.CIFAR10(tmp_path / "new", download=True)) == 10
    assert len(datasets.CIFAR10(tmp_path / "new", train=False, download=True)) == 2
    assert requested == [ARCHIVE] * 6


def test_when_all_fail_it_says_which_files_to_put_where(serve, tmp_path):
    serve(datasets.MNIST, ["403", "html", "half"])
    with pytest.raises(RuntimeError, match=r"(?s)403.*MD5.*put train-images.*t10k-labels.* in .*MNIST.raw"):
        datasets.MNIST(tmp_path, download=True)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_one_download_serves_both_splits(serve, tmp_path, capsys):
    serve(datasets.FashionMNIST, ["good"])
    assert len(datasets.FashionMNIST(tmp_path, download=True)) == 4
    assert len(datasets.FashionMNIST(tmp_path, train=False)) == 2
    assert "100%" in capsys.readouterr().err


def test_the_network_is_touched_only_when_asked_and_needed(serve, tmp_path):
    requested = serve(datasets.MNIST, ["good"])
    with pytest.raises(RuntimeError, match="download=True"):
        datasets.MNIST(tmp_path)
    datasets.MNIST(write(tmp_path, mnist_files()), download=True)
    assert requested == []


@pytest.mark.parametrize(
    ("kind", "folder", "name"),
    [(datasets.MNIST, "MNIST/raw", "train-images-idx3-ubyte.gz"), (datasets.CIFAR10, "", ARCHIVE)],
)
def test_only_a_cut_off_file_is_fetched_again(serve, tmp_path, kind, folder, name):
    requested = serve(kind, ["good"])
    write(tmp_path / folder, FILES | {name: FILES[name][:999]})
    kind(tmp_path, download=True)
    assert requested == [name]
    assert (tmp_path / folder / name).read_bytes() == FILES[name]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_a_download_has_the_permissions_of_any_new_file(serve, tmp_path, umask, mode):
    serve(datasets.CIFAR10, ["good"])
    previous = os.umask(umask)
    try:
        datasets.CIFAR10(tmp_path, download=True)
    finally:
        os.umask(previous)
    assert (tmp_path / ARCHIVE).stat().st_mode & 0o777 == mode


@pytest.mark.parametrize(
    "checksum", [None, "sha256:" + hashlib.sha256(FILES[ARCHIVE]).hexdigest()[:8]], ids=["none", "short"]
)
def test_a_short_checksum_or_none(serve, tmp_path, checksum):
    requested = serve(datasets.CIFAR10, ["half", "good"])
    for _ in range(2):
        path = _download.download([mirror + ARCHIVE for mirror in datasets.CIFAR10.mirrors], tmp_path / "a", checksum)
    assert path.read_bytes() == FILES[ARCHIVE]
    assert len(requested) == 2
