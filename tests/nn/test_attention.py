import numpy as np
import pytest

import microdl
from microdl import nn
from tests.parity import agree

pytestmark = pytest.mark.filterwarnings("ignore")


def hidden(run, *shape):
    """A bool mask that leaves the first key to be seen."""
    return run.fw.tensor((run.rng.random(shape) < 0.4) & (np.arange(shape[-1]) > 0))


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False, "add_zero_attn": True}, {"add_bias_kv": True, "kdim": 3, "vdim": 7}, {"batch_first": True}],
)
def test_attention_agrees_with_pytorch(options, batch):
    def program(run):
        layer = run.filled(run.nn.MultiheadAttention(6, 2, **options))
        sizes = (4, 6), (5, layer.kdim), (5, layer.vdim)
        inputs = [run.normal(*((*batch, n, e) if layer.batch_first else (n, *batch, e))) for n, e in sizes]
        each_head = hidden(run, 2 * (batch or (1,))[0], 4, 5)
        return (
            layer.state_dict(),
            layer(*inputs),
            layer(*inputs, hidden(run, *batch, 5), False, each_head),
            layer(*inputs, hidden(run, *batch, 5), True, each_head, False),
            layer(*inputs, run.normal(*batch, 5), attn_mask=run.normal(4, 5)),
        )

    agree(program)


def test_static_keys_and_values_agree_with_pytorch():
    def program(run):
        x, static = run.normal(4, 3, 6), {"static_k": run.normal(6, 5, 3), "static_v": run.normal(6, 5, 3)}
        args = 6, 2, run.normal(18, 6), None, None, None, False, 0.0, run.normal(6, 6), None
        return run.F.multi_head_attention_forward(x, x, x, *args, **static)

    agree(program)


@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True, "batch_first": True, "activation": "gelu", "bias": False}]
)
def test_transformer_agrees_with_pytorch(options):
    def program(run):
        model = run.filled(run.nn.Transformer(4, 2, 2, 2, 5, 0.0, **options))
        src, tgt = run.normal(3, 3, 4), run.normal(3, 3, 4)
        causal = model.generate_square_subsequent_mask(3, dtype=run.fw.float64)
        masked = model(src, tgt, hidden(run, 3, 3), causal, *(hidden(run, 3, 3) for _ in range(4)))
        return model.state_dict(), masked, model(src, tgt, tgt_mask=causal, tgt_is_causal=True)

    agree(program)


def test_attention_follows_its_equations(device):
    layer, x = nn.MultiheadAttention(4, 2, bias=False), microdl.randn(3, 4)
    into, out = (each.detach().double().numpy() for each in layer.parameters())
    query, key, value = (x.numpy() @ into.T).reshape(3, 3, 2, 2).transpose(1, 2, 0, 3)
    weights = np.tril(np.exp(query @ key.swapaxes(1, 2) / 2**0.5))
    weights /= weights.sum(-1, keepdims=True)
    x, mask = x.to(device), nn.Transformer.generate_square_subsequent_mask(3, device)
    output, attention = layer.to(device)(x, x, x, attn_mask=mask)
    np.testing.assert_allclose(output.tolist(), np.hstack(weights @ value) @ out.T, atol=1e-6)
    np.testing.assert_allclose(attention.tolist(), weights.mean(0), atol=1e-6)


def test_dropout_acts_only_in_training_and_the_layers_start_apart():
    model, x = nn.Transformer(4, 2, 2, 1, 8, dropout=0.5), microdl.randn(3, 2, 4)
    assert not microdl.equal(model(x, x), model(x, x)) and microdl.equal(model.eval()(x, x), model(x, x))
    assert not microdl.equal(*(layer.linear1.weight for layer in model.encoder.layers))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"query": x[..., :2]}, r"needs 4 features, got \(3, 2, 2\)"),
        (lambda x: {"key": x[:, :1]}, r"a key of shape \(3, 2, 4\), got \(3, 1, 4\)"),
        (lambda x: {"value": x[:2]}, "a value of shape"),
        (lambda x: {"attn_mask": x.new_zeros(2, 3, 3)}, r"attn_mask of shape \(3, 3\) or \(4, 3, 3\)"),
        (lambda x: {"key_padding_mask": x.new_zeros(3, 2)}, r"key_padding_mask of shape \(2, 3\)"),
        (lambda x: {"key_padding_mask": x.new_zeros(2, 3).long()}, "bool or floating-point"),
        (lambda x: {"is_causal": True}, "generate_square_subsequent_mask"),
    ],
)
def test_bad_arguments(arguments, message):
    x = microdl.zeros(3, 2, 4)
    with pytest.raises(RuntimeError, match=message):
        nn.MultiheadAttention(4, 2)(**{"query": x, "key": x, "value": x} | arguments(x))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, microdl.bool, microdl.float32], ids=str)
def test_the_tiled_kernel_gives_what_the_formula_does_to_second_order(mask, causal):
    def derivatives(dtype):
        microdl.manual_seed(0)
        joined = microdl.randn(2, 90, 3, 2, 8).to(dtype).requires_grad_()
        noise = microdl.randn(2, 1, 90, 90)
        given = mask and (noise > -1 if mask is microdl.bool else noise.to(dtype))
        result = nn.functional.scaled_dot_product_attention(*joined.permute(2, 0, 3, 1, 4), given, is_causal=causal)
        assert (result.grad_fn.name() == "AttentionBackward") == (dtype is microdl.float32)
        loss = result.transpose(1, 2).view(2, 90, 16).sin().sum()
        (first,) = microdl.autograd.grad(loss, joined, retain_graph=True)
        microdl.autograd.grad(loss, joined, create_graph=True)[0].square().sum().backward()
        return result, first, joined.grad

    for found, expected in zip(derivatives(microdl.float32), derivatives(microdl.float64), strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()
