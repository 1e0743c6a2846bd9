"""Image datasets, transforms, models and grids. This package stands where torchvision would."""

from microdl.vision import datasets, models, transforms, tv_tensors, utils
from microdl.vision._classifier import Classifier, Prediction

__all__ = ["Classifier", "Prediction", "datasets", "models", "transforms", "tv_tensors", "utils"]
