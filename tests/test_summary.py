import pytest

import microdl as md
from microdl import nn


class Conditioned(nn.Module):
    """Two inputs, a layer that runs twice, a parameter of its own, a plain tensor, a write and a random draw."""

    def __init__(self):
        super().__init__()
        self.embedding, self.shared = nn.Embedding(10, 4), nn.Linear(4, 4)
        self.projection, self.offset = nn.Parameter(md.ones(4, 3)), md.ones(4)

    def forward(self, x, labels):
        x = self.shared(self.shared(x + self.embedding(labels) + self.offset))
        x[:, 0] += md.randn(len(x))
        return x @ self.projection, x


def test_counts_match_the_formulas(capsys):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True),
        nn.ConvTranspose2d(8, 4, 2, stride=2, groups=2, bias=False), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(16, 5),
    )  # fmt: skip
    model[0].requires_grad_(False)
    found = md.summary(model, (2, 3, 8, 8))
    assert [(row.output_shapes[0], row.parameters, row.multiply_adds) for row in found.layers] == [
        ((2, 8, 4, 4), 224, 2 * 8 * 16 * 27),
        ((2, 8, 4, 4), 16, 0),
        ((2, 8, 4, 4), 0, 0),
        ((2, 4, 8, 8), 64, 2 * 8 * 16 * 2 * 4),
        ((2, 4, 2, 2), 0, 0),
        ((2, 16), 0, 0),
        ((2, 5), 85, 2 * 16 * 5),
    ]
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1][:2] == ["0", "Conv2d"] and lines[-2:] == [["total", "389", "9,120"], ["trainable", "165"]]
    assert model[1].training and model[1].num_batches_tracked == 0


def test_several_inputs_and_shared_layers():
    model, random_state = Conditioned(), md.get_rng_state()
    found = md.summary(model, [(6, 4), md.zeros(6, dtype=md.int64)])
    rows = [(row.name, row.parameters, row.multiply_adds) for row in found.layers]
    assert rows == [("embedding", 40, 0), ("shared", 20, 96), ("shared", 0, 96), ("(model)", 12, 72)]
    assert found.layers[-1].output_shapes == [(6, 3), (6, 4)] and md.equal(random_state, md.get_rng_state())


def test_nothing_is_computed():
    model = nn.Sequential(nn.Conv3d(1, 64, 1), nn.GroupNorm(2, 64), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    assert md.summary(model, (1000, 1, 1000, 1000, 1000)).multiply_adds == 64 * 1000**4


def test_errors_name_the_cause():
    with pytest.raises(RuntimeError, match="input channels"):
        md.summary(nn.Conv2d(3, 4, 3), (1, 2, 8, 8))
    model = nn.Identity()
    model.forward = lambda x: x if x.sum() > 0 else -x
    with pytest.raises(RuntimeError, match="reads the values"):
        md.summary(model, (2,))


def test_an_op_without_compute_shape_is_summarised_by_its_definition():
    class Gram(nn.Module):
        def forward(self, x):
            return md.autograd.Op("gram", lambda xp, x: x @ x.T, definition=lambda x: x @ x.T)(x)

    found = md.summary(Gram(), (2, 5))
    assert (found.layers[0].output_shapes, found.multiply_adds) == ([(2, 2)], 20)
