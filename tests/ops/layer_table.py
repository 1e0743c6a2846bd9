"""The op table's rows for norms, pooling, resampling, softmax and dropout."""

import numpy as np
import scipy.ndimage
import scipy.special as special

import microdl
from microdl._ops.attention import _attention
from microdl._ops.dropout import drop
from tests.ops.case import Case, function, functional

IMAGES, CHANNELS = (2, 4, 5, 6), (4,)
MEAN, VARIANCE = [0.5, -1.0, 0.0, 2.0], [1.0, 0.25, 2.0, 4.0]
LABELS, CLASS_WEIGHTS = np.array([[2, 0, -100], [3, 3, 1]]), [0.5, 1.0, 2.0, 0.25]


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def scaled(x, weight, bias):
    return x * weight[:, None, None] + bias[:, None, None]


def windows(x, kernel, stride, padding, fill):
    """(N, C, *lengths, taps)"""
    space = range(2, x.ndim)
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * len(space), constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, [kernel] * len(space), space)
    views = views[:, :, *[slice(None, None, stride)] * len(space)]
    return views.reshape(*views.shape[: x.ndim], -1)


def zoomed(x, factor, order):
    return scipy.ndimage.zoom(x, (1, 1, *[factor] * (x.ndim - 2)), order=order, mode="nearest", grid_mode=True)


def sampled(images, grids):
    places = (np.moveaxis(grids, -1, 1)[:, ::-1] + 1) / 2 * (np.reshape(images.shape[2:], (2, 1, 1)) - 1)
    return np.array([
        [scipy.ndimage.map_coordinates(plane, where, order=1, mode="nearest") for plane in image]
        for image, where in zip(images, places, strict=True)
    ])  # fmt: skip


def smoothed_loss(scores):
    logs, weights = np.moveaxis(special.log_softmax(scores, 1), 1, -1)[LABELS >= 0], np.array(CLASS_WEIGHTS)
    labels = LABELS[LABELS >= 0]
    return -((0.8 * np.eye(4)[labels] + 0.05) * weights * logs).sum() / weights[labels].sum()


def dropped(x):
    return x * (drop(microdl.ones(x.shape), 0.25, 7).numpy() != 0) / 0.75


LAYERS = [
    Case(
        "batch_norm", lambda fw, x, *affine: fw.nn.functional.batch_norm(x, None, None, *affine, training=True),
        lambda x, *affine: scaled(standardized(x, (0, 2, 3)), *affine), IMAGES, CHANNELS, CHANNELS,
    ),
    Case(
        "batch_norm in inference",
        lambda fw, x, *affine: fw.nn.functional.batch_norm(x, x.new_tensor(MEAN), x.new_tensor(VARIANCE), *affine),
        lambda x, w, b: scaled(x - np.reshape(MEAN, (4, 1, 1)), w / np.sqrt(np.add(VARIANCE, 1e-5)), b),
        IMAGES, CHANNELS, CHANNELS,
    ),
    Case(
        "group_norm", lambda fw, x, *affine: fw.nn.functional.group_norm(x, 2, *affine),
        lambda x, *affine: scaled(standardized(x.reshape(2, 2, -1), 2).reshape(IMAGES), *affine),
        IMAGES, CHANNELS, CHANNELS,
    ),
    functional("instance_norm", lambda x: standardized(x, 2), (2, 3, 7)),
    Case(
        "layer_norm", lambda fw, x, *affine: fw.nn.functional.layer_norm(x, (5, 6), *affine),
        lambda x, weight, bias: standardized(x, (2, 3)) * weight + bias, IMAGES, (5, 6), (5, 6),
    ),
    functional("max_pool1d", lambda x: windows(x, 2, 2, 0, 0).max(-1), (2, 3, 7), kernel_size=2),
    functional("max_pool2d", lambda x: windows(x, 3, 2, 1, -9).max(-1), IMAGES, kernel_size=3, stride=2, padding=1),
    functional("adaptive_max_pool3d", lambda x: windows(x, 2, 2, 0, 0).max(-1), (1, 2, 4, 4, 4), output_size=2),
    functional("avg_pool2d", lambda x: windows(x, 3, 2, 1, 0).mean(-1), IMAGES, kernel_size=3, stride=2, padding=1),
    functional("adaptive_avg_pool1d", lambda x: windows(x, 3, 2, 0, 0).mean(-1), (2, 3, 5), output_size=2),
    functional("interpolate", lambda x: zoomed(x, 2, 0), IMAGES, scale_factor=2),
    functional("interpolate", lambda x: zoomed(x, 2, 1), (1, 2, 2, 3, 2), scale_factor=2, mode="trilinear"),
    functional("pad", lambda x: np.pad(x, [(0, 0), (0, 0), (2, 1)], "reflect"), (2, 3, 4), pad=(2, 1), mode="reflect"),
    functional(
        "scaled_dot_product_attention", lambda q, k, v: special.softmax(q @ k.swapaxes(-1, -2) / 2, -1) @ v,
        (1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4),
    ),
    Case(
        "attention", lambda fw, *parts: _attention(*parts, False, 0.5),
        lambda q, k, v, mask: special.softmax(q @ k.swapaxes(-1, -2) / 2 + mask, -1) @ v,
        (2, 3, 4), (2, 5, 4), (2, 5, 2), (3, 5), in_pytorch=False,
    ),
    functional("prelu", lambda x, slopes: np.where(x > 0, x, x * slopes[:, None]), (2, 3, 4), (3,)),
    functional("huber_loss", lambda x, y: special.huber(0.7, x - y), IMAGES, IMAGES, reduction="none", delta=0.7),
    functional("grid_sample", sampled, (2, 3, 4, 5), (2, 2, 3, 2), padding_mode="border", align_corners=True),
    function("softmax", lambda x: special.softmax(x, 1), IMAGES, dim=1),
    function("log_softmax", lambda x: special.log_softmax(x, -1), IMAGES, dim=-1),
    Case(
        "cross_entropy",
        lambda fw, x, y: fw.nn.functional.cross_entropy(x, y, x.new_tensor(CLASS_WEIGHTS), label_smoothing=0.2),
        lambda x, _: smoothed_loss(x), (2, 4, 3), LABELS,
    ),
    functional("nll_loss", lambda x, y: -x[np.arange(3), y], (3, 4), np.array([2, 0, 3]), reduction="none"),
    Case("dropout", lambda fw, x: drop(x, 0.25, 7), dropped, IMAGES, in_pytorch=False),
]  # fmt: skip
