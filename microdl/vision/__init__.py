"""Image datasets, transforms, models and grids. This package stands where torchvision would."""

from microdl.vision import datasets, models, transforms, tv_tensors, utils

__all__ = ["datasets", "models", "transforms", "tv_tensors", "utils"]
