import pytest

import microdl as md
from microdl import nn
from tests.onnx.runs import assert_runs, exported, onnx

SEQUENCE = {"input": {0: "first", 1: "second"}}


@pytest.mark.parametrize(
    ("make", "node"),
    [
        (lambda: nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True), "LSTM"),
        (lambda: nn.GRU(4, 3, 2, dropout=0.5), "GRU"),
        (lambda: nn.GRU(4, 3, bias=False, bidirectional=True), "GRU"),
        (lambda: nn.RNN(4, 3, nonlinearity="relu", bidirectional=True), "RNN"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), "Softmax"),
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, norm_first=True), 2), "Softmax"),
    ],
)
@pytest.mark.parametrize("opset", [11, 17])
def test_batch_and_length_are_free(make, node, opset):
    model = make().eval()
    data = exported(model, md.randn(3, 5, 4), dynamic_axes=SEQUENCE, opset_version=opset)
    assert node in {each.op_type for each in onnx.load_from_string(data).graph.node}
    for shape in [(1, 1, 4), (9, 2, 4), (2, 40, 4)]:
        assert_runs(data, model, md.randn(shape))


def test_a_given_state_is_an_input():
    model, inputs = nn.LSTM(4, 3, 2), (md.randn(5, 2, 4), md.randn(2, 2, 3), md.randn(2, 2, 3))
    assert_runs(exported(model, (inputs[0], inputs[1:]), dynamic_axes={}), lambda x, *state: model(x, state), *inputs)


def test_a_projected_lstm_is_unrolled():
    model = nn.LSTM(4, 3, proj_size=2, batch_first=True)
    assert_runs(exported(model, md.randn(2, 5, 4)), model, md.randn(7, 5, 4))


def test_attention_with_masks_and_two_lengths():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.transformer = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, source, target):
            causal, padding = nn.Transformer.generate_square_subsequent_mask(target.size(1)), source[..., 0] > 2.5
            decoded = self.transformer(source, target, tgt_mask=causal, src_key_padding_mask=padding)
            return self.attention(decoded, source, source, key_padding_mask=padding)

    model, axes = Decoder().eval(), {"input_0": {0: "batch", 1: "source"}, "input_1": {0: "batch", 1: "target"}}
    data = exported(model, (md.randn(2, 5, 4), md.randn(2, 3, 4)), dynamic_axes=axes)
    source = md.rand(3, 9, 4)
    source[1, 6:] = 3
    assert_runs(data, model, source, md.randn(3, 12, 4))
