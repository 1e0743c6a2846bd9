import numpy as np
import pytest

import microdl
from microdl import nn
from microdl.nn.utils import rnn
from tests.parity import agree

DEEP = {"num_layers": 2, "bidirectional": True}
LAYERS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu", "batch_first": True, **DEEP}),
    ("GRU", {"batch_first": True}),
    ("GRU", {"bias": False, **DEEP}),
    ("LSTM", {}),
    ("LSTM", {"proj_size": 2, "batch_first": True, **DEEP}),
    ("LSTM", {"proj_size": 3, "bias": False, "num_layers": 3, "dropout": 1.0}),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(4, 3), (4, 2, 3), (1, 1, 3)])
@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_layer_agrees_with_pytorch(name, options, shape):
    def program(run):
        layer = run.filled(getattr(run.nn, name)(3, 5, **options))
        first, state = layer(run.normal(*shape))
        return first, layer.eval()(run.normal(*shape), state), layer.state_dict(), repr(layer), layer.all_weights

    agree(program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("lengths", "is_sorted"), [([4, 2, 2, 1], True), ([2, 5, 1, 3], False)])
@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_packed_sequences_agree_with_pytorch(name, options, lengths, is_sorted):
    def program(run):
        tools, layer = run.nn.utils.rnn, run.filled(getattr(run.nn, name)(3, 5, **options))
        packed = tools.pack_padded_sequence(run.normal(4, 6, 3), lengths, True, is_sorted)
        output, state = layer(packed, layer(packed)[1])
        return packed, output, state, tools.pad_packed_sequence(output), tools.pad_packed_sequence(output, True, -1, 7)

    agree(program)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("name", "args"), [("RNNCell", ()), ("RNNCell", (False, "relu")), ("GRUCell", ()), ("LSTMCell", (False,))]
)
def test_cell_agrees_with_pytorch(name, args, batch):
    def program(run):
        cell = run.filled(getattr(run.nn, name)(3, 5, *args))
        return cell(run.normal(*batch, 3), cell(run.normal(*batch, 3))), cell.state_dict(), repr(cell)

    agree(program)


def test_padding_lists_agrees_with_pytorch():
    def program(run):
        tools, sequences = run.nn.utils.rnn, [run.normal(length, 2) for length in (2, 4, 1)]
        padded = tools.pad_sequence(sequences, True, 7.0), tools.pad_sequence(sequences, padding_side="left")
        packed = tools.pack_sequence(sequences, enforce_sorted=False).to(run.fw.float32)
        return padded, packed, tools.unpack_sequence(packed)

    agree(program, 1e-6)


def test_lstm_follows_its_equations(device):
    layer, x = nn.LSTM(2, 3), microdl.randn(5, 2)
    w_ih, w_hh, b_ih, b_hh = (each.detach().double().numpy() for each in layer.parameters())
    h = c = np.zeros(3)
    for step in x.numpy():
        gates = (w_ih @ step + b_ih + w_hh @ h + b_hh).reshape(4, 3)
        i, f, _, o = 1 / (1 + np.exp(-gates))
        c = f * c + i * np.tanh(gates[2])
        h = o * np.tanh(c)
    output, (_, cell) = layer.to(device)(x.to(device))
    np.testing.assert_allclose([output[-1].tolist(), cell[0].tolist()], [h, c], atol=1e-6)
    assert 0.4 < np.abs(w_hh).max() <= 3**-0.5


@pytest.mark.parametrize(("batch", "size"), [(2, 5), (3, 1), (1, 1), (1, 17)])
def test_a_long_lstm_agrees_with_its_steps_taken_one_by_one(batch, size):
    layer, x = nn.LSTM(3, size, bidirectional=True), microdl.randn(150, batch, 3, requires_grad=True)
    found = []
    for output, (_, cell) in (layer(x), layer(rnn.pack_padded_sequence(x, [150] * batch))):
        output = output if microdl.is_tensor(output) else rnn.pad_packed_sequence(output)[0]
        found.append([output, cell, *microdl.autograd.grad(output.sin().sum() + cell.sum(), [x, *layer.parameters()])])
    assert all(swept.allclose(stepped, 1e-4, 1e-4) for swept, stepped in zip(*found, strict=True))


def test_summary_counts_both_products_of_an_lstm():
    assert microdl.summary(nn.LSTM(3, 5), microdl.randn(70, 2, 3)).multiply_adds == 70 * 2 * 4 * 5 * (3 + 5)


def test_a_packed_sequence_gets_what_it_would_alone():
    layer, sequences = nn.GRU(2, 3, 2, bidirectional=True), [microdl.randn(length, 2) for length in (1, 4, 3)]
    output, state = layer(rnn.pack_sequence(sequences, enforce_sorted=False))
    for number, each in enumerate(rnn.unpack_sequence(output)):
        alone, own_state = layer(sequences[number])
        assert microdl.allclose(each, alone, atol=1e-6) and microdl.allclose(state[:, number], own_state, atol=1e-6)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: nn.GRU(2, 5)(x), r"2 features in the last axis, got \(4, 2, 3\)"),
        (lambda x: nn.GRU(3, 5)(x, microdl.zeros(1, 1, 5)), r"state of \(1, 2, 5\) for this input, got \(1, 1, 5\)"),
        (lambda x: nn.LSTM(3, 5)(x, microdl.zeros(1, 2, 5)), r"state of \(1, 2, 5\) and \(1, 2, 5\)"),
        (lambda x: nn.LSTM(3, 5)(x[:0]), "at least one step"),
        (lambda x: nn.LSTMCell(3, 5)(x), "1-D or 2-D"),
        (lambda x: nn.LSTM(3, 5, proj_size=5), "proj_size"),
        (lambda x: nn.RNN(3, 0), "positive"),
        (lambda x: nn.RNN(3, 5, nonlinearity="gelu"), "'tanh' or 'relu'"),
        (lambda x: rnn.pack_padded_sequence(x, [5, 1]), "2 lengths from 1 to 4"),
        (lambda x: rnn.pack_padded_sequence(x, [1, 2]), "enforce_sorted=False"),
        (lambda x: rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, [3, 2]), total_length=2), "at least 3"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(microdl.zeros(4, 2, 3))
