"""Image datasets. As in torchvision, a sample is a PIL image and an int, until `transform` says otherwise."""

from microdl.vision.datasets import cifar, folder, mnist
from microdl.vision.datasets._base import FakeData, ImageArray, VisionDataset
from microdl.vision.datasets.cifar import CIFAR10, CIFAR100
from microdl.vision.datasets.folder import ImageFiles, ImageFolder
from microdl.vision.datasets.mnist import MNIST, FashionMNIST, MNISTSample

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "FakeData",
    "FashionMNIST",
    "ImageArray",
    "ImageFiles",
    "ImageFolder",
    "MNISTSample",
    "VisionDataset",
    "cifar",
    "folder",
    "mnist",
]
