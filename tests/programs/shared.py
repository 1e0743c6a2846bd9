"""Gives a program the same numbers under either framework, since their random streams differ."""

import math
import zlib

import numpy as np


def _generator(label):
    return np.random.default_rng(zlib.crc32(str(label).encode()))


def noise(label, *shape):
    return _generator(label).standard_normal(shape, np.float32)


def uniform(label, *shape):
    return _generator(label).random(shape, np.float32)


def labels(label, classes, *shape):
    return _generator(label).integers(classes, size=shape)


def same_weights(model):
    """Replace the random weights by ones that depend only on their names."""
    for name, parameter in model.named_parameters():
        values = noise(name, *parameter.shape)
        if parameter.dim() > 1:
            values /= math.sqrt(math.prod(parameter.shape[1:]))
        else:
            values = 0.1 * values + name.endswith("weight")
        parameter.detach().numpy()[...] = values
    return model
