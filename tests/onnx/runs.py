"""Exporting a model, and holding ONNX Runtime's result to microdl's."""

import io

import numpy as np
import pytest

import microdl as md
import microdl.nn.functional as F
from microdl import nn
from microdl._tree import leaves_of
from microdl.onnx import export

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def exported(model, args, **options):
    export(model, args, file := io.BytesIO(), **options)
    return file.getvalue()


def assert_runs(data, model, *inputs, atol=1e-4):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(data, options)
    feed = {each.name: x.contiguous().numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    with md.no_grad():
        expected = [each for each in leaves_of(model(*inputs)) if each is not None]
    for ours, theirs in zip(expected, session.run(None, feed), strict=True):
        np.testing.assert_allclose(theirs, ours.numpy(), rtol=1e-5, atol=atol, strict=True)


def with_statistics(model):
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    return model


class UNet(nn.Module):
    def __init__(self, rank):
        super().__init__()
        conv, up, norm, pool = (getattr(nn, f"{x}{rank}d") for x in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool"))
        self.down = nn.Sequential(conv(2, 4, 3, padding=1), norm(4), nn.ReLU(inplace=True))
        self.middle = nn.Sequential(pool(2), conv(4, 8, 3, padding=1), nn.Dropout(), up(8, 4, 2, stride=2))
        self.head = conv(8, 3, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.middle(skip)
        margins = [side for a, b in zip(skip.shape[:1:-1], x.shape[:1:-1], strict=True) for side in (0, a - b)]
        return self.head(md.cat([skip, F.pad(x, margins)], 1))
