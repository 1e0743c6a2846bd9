"""Each example, run briefly from its command line."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import microdl
from tests.vision.files import cifar_files, mnist_files, tar, write

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run an example in an empty folder, and return the lines of its standard output."""

    def run(name, arguments=""):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def accuracy(lines):
    return float(re.fullmatch(r"test accuracy: (\d+\.\d\d)%", lines[-1])[1])


def size_of(path):
    with Image.open(path) as picture:
        assert np.asarray(picture).std() > 0
        return picture.size


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_help(run, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        run(name, "--help")
    assert "--device" in capsys.readouterr().out


def test_mnist_learns_from_the_bundled_sample(run):
    lines = run("mnist.py", "--epochs 1")
    assert "bundled sample" in lines[0]
    assert accuracy(lines) > 90


def test_mnist_reads_a_folder_and_resumes(run, tmp_path):
    write(tmp_path / "digits", mnist_files())
    first, second = (run("mnist.py", "--data digits --epochs 2 --checkpoints saved") for _ in range(2))
    assert "resuming" in second[0] and accuracy(second) == accuracy(first)


def test_mnist_plots(run, tmp_path):
    pytest.importorskip("matplotlib")
    write(tmp_path / "clothes", mnist_files())
    run("mnist.py", "--fashion --data clothes --epochs 2 --plots plots")
    assert size_of(tmp_path / "plots" / "curves.png") and size_of(tmp_path / "plots" / "mistakes.png")


@pytest.mark.parametrize("name", ["mnist.py", "cifar10.py", "dcgan.py"])
def test_missing_data_is_explained(run, name):
    with pytest.raises(SystemExit, match=r"absent.*--download"):
        run(name, "--data absent")


def test_cifar10_reads_the_official_archive(run, tmp_path):
    write(tmp_path / "data", {"cifar-10-python.tar.gz": tar(cifar_files())})
    assert accuracy(run("cifar10.py", "--width 4 --epochs 1")) in (0, 50, 100)


def test_cifar10_learns_from_folders_of_pictures(run, tmp_path):
    pictures = {
        f"{split}/{colour}/{index}.JPG": Image.new("RGB", (30 + 9 * index, 40), colour)
        for split, colours in (("train", ["blue", "green", "red"]), ("test", ["green", "red"]))
        for colour in colours
        for index in range(8)
    }
    write(tmp_path / "mine", pictures)
    assert accuracy(run("cifar10.py", "--data mine --width 4 --epochs 10 --batch-size 12 --out out")) == 100
    trained = microdl.load(tmp_path / "out" / "model.safetensors")
    microdl.vision.models.resnet9(len(trained["classes"]), trained["width"]).load_state_dict(trained["model"])
    assert trained["classes"] == ["blue", "green", "red"]
    assert len((tmp_path / "out" / "log.csv").read_text().splitlines()) == 11


def test_dcgan(run, tmp_path):
    write(tmp_path / "digits", mnist_files())
    run("dcgan.py", "--data digits --width 4 --epochs 2 --out out")
    assert size_of(tmp_path / "out" / "samples.png") == (482, 182)


def test_finetune_learns_and_labels_new_photos(run, tmp_path):
    pytest.importorskip("matplotlib")
    microdl.manual_seed(0)
    start = microdl.vision.models.resnet18()
    with microdl.no_grad():  # pretrained weights come with statistics, which the example keeps
        for _ in range(30):
            start(1.5 * microdl.randn(16, 3, 1, 1).expand(-1, -1, 33, 33))
    microdl.save(start.state_dict(), tmp_path / "start.safetensors")
    colours = {"$sky^$": "blue", "rose": "red"}
    write(
        tmp_path / "mine",
        {
            f"{name}/{n}.JPG": Image.new("RGB", (40 + 9 * n, 90), colour)
            for name, colour in colours.items()
            for n in range(5)
        },
    )
    write(tmp_path, {"new/a.png": Image.new("RGB", (50, 70), "red"), "b.png": Image.new("RGB", (99, 40), "blue")})
    lines = run("finetune.py", "mine --weights start.safetensors --size 33 --epochs 8 --out out")
    assert accuracy(lines) == 100 and size_of(tmp_path / "out/confusion.png") and size_of(tmp_path / "out/mistakes.png")
    labelled = [line.split("\t")[:2] for line in run("finetune.py", "--predict new b.png --out out")]
    assert labelled == [[str(Path("new/a.png")), "rose"], ["b.png", "$sky^$"]]
    with pytest.raises(SystemExit, match=r"classifier\.safetensors"):
        run("finetune.py", "--predict new")


def test_segment2d_exports_for_any_size(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    lines = run("segment2d.py", "--pictures 10 --size 24 --width 2 --epochs 3")
    assert re.fullmatch(r"held-out IoU: 0\.\d{3}", lines[-1]) and size_of(tmp_path / "masks.png") == (54, 80)
    unet = runpy.run_path(str(EXAMPLES / "segment2d.py"))["UNet"]
    model = microdl.nn.Sequential(unet(3, 2, depth=3), microdl.nn.Conv2d(2, 3, 1)).eval()
    model.load_state_dict(microdl.load(tmp_path / "unet.safetensors")["model"])
    session = onnxruntime.InferenceSession(tmp_path / "unet.onnx")
    for pictures in (microdl.rand(1, 3, 37, 50), microdl.rand(3, 3, 16, 9)):
        [scores] = session.run(None, {"input": pictures.numpy()})
        np.testing.assert_allclose(scores, model(pictures).detach().numpy(), atol=1e-4)


def test_segment2d_learns_from_folders_of_pictures_and_masks(run, tmp_path):
    pytest.importorskip("onnx")
    for number in range(10):
        mask = np.zeros((30, 40 + number), np.uint8)
        mask[5:25, number : number + 20] = 255
        picture = Image.fromarray(mask).convert("RGB")
        write(tmp_path / "mine", {f"images/{number}.jpg": picture, f"masks/{number}_mask.png": Image.fromarray(mask)})
    assert float(run("segment2d.py", "--data mine --size 16 --width 4 --epochs 30")[-1].split()[-1]) > 0.8
    (tmp_path / "mine/masks/3_mask.png").unlink()
    with pytest.raises(SystemExit, match=r"no mask for .*3\.jpg"):
        run("segment2d.py", "--data mine")


def test_segment3d(run, tmp_path):
    lines = run("segment3d.py", "--volumes 4 --width 2 --epochs 2")
    first, second = (float(re.search(r" loss (\S+)", line)[1]) for line in lines[:2])
    assert second < first and re.fullmatch(r"held-out Dice: 0\.\d{3}", lines[-1])
    assert size_of(tmp_path / "slices.png") == (68, 200)


def test_custom_layer(run):
    lines = run("custom_layer.py", "--steps 100")
    assert lines[0].startswith("gradcheck passed")
    assert float(lines[-1].split()[-1]) < 0.1 * float(lines[1].split()[-1])
