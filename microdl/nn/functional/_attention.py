"""Multi-head attention (Vaswani et al., 2017)."""

from __future__ import annotations

import math

from microdl import _dtype
from microdl._errors import DTypeError, ShapeError
from microdl._ops.attention import finely
from microdl._ops.join import cat, constant_pad
from microdl._ops.matmul import linear
from microdl._size import Shape
from microdl._tensor import Tensor
from microdl.nn.functional._activation import scaled_dot_product_attention
from microdl.nn.functional._dropout import dropout
from microdl.nn.functional._variants import check_rank


def _check_shape(name: str, tensor: Tensor, *shapes: Shape) -> None:
    if tensor.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ShapeError(f"multi-head attention needs {name} of shape {expected}, got {tuple(tensor.shape)}")


def _penalty(name: str, mask: Tensor, like: Tensor, *shapes: Shape) -> Tensor:
    """What a mask adds to the scores."""
    _check_shape(name, mask, *shapes)
    if mask.dtype is _dtype.bool:
        return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise DTypeError(f"multi-head attention needs a bool or floating-point {name}, got {mask.dtype}")
    return mask.to(like.dtype)


def multi_head_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, embed_dim_to_check: int, num_heads: int, in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None, bias_k: Tensor | None, bias_v: Tensor | None, add_zero_attn: bool, dropout_p: float,
    out_proj_weight: Tensor, out_proj_bias: Tensor | None, training: bool = True,
    key_padding_mask: Tensor | None = None, need_weights: bool = True, attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False, q_proj_weight: Tensor | None = None, k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None, static_k: Tensor | None = None, static_v: Tensor | None = None,
    average_attn_weights: bool = True, is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`nn.MultiheadAttention` of a query (L, [N,] E) with keys and values (S, [N,] features).

    `static_k` and `static_v`, (N * heads, S, E / heads), replace the projected keys and values.
    """
    check_rank("multi-head attention", query, 2, 3)
    targets, *batch, width = query.shape
    if width != embed_dim_to_check or width % num_heads:
        raise ShapeError(f"{num_heads}-head attention needs {embed_dim_to_check} features, got {tuple(query.shape)}")
    for name, each in (("a key", key), ("a value", value)):
        _check_shape(name, each, (len(key), *batch, each.size(-1)))
    if is_causal and attn_mask is None:
        raise ShapeError("is_causal only describes attn_mask: pass Transformer.generate_square_subsequent_mask too")

    matrices = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else [in_proj_weight]
    if any(each is None for each in matrices) or (bias_k is None) != (bias_v is None):
        raise ShapeError("multi-head attention needs all its projections' weights, and both or neither of bias_k and v")
    parts = _project((query, key, value), [each for each in matrices if each is not None], in_proj_bias)
    for place, extra, static in ((1, bias_k, static_k), (2, bias_v, static_v)):
        if extra is not None and static is not None:
            raise ShapeError("multi-head attention cannot add bias_k and bias_v to static keys and values")
        if extra is not None:
            parts[place] = cat([parts[place], extra.reshape(width).expand(1, *batch, width)])
        elif static is not None:
            parts[place] = static.transpose(0, 1).reshape(static.size(1), *batch, width)
    # From here on: ([N,] heads, length, E / heads).
    queries, keys, values = (part.unflatten(-1, (num_heads, width // num_heads)).movedim(0, -2) for part in parts)
    if add_zero_attn:
        keys, values = constant_pad(keys, (0, 0, 0, 1)), constant_pad(values, (0, 0, 0, 1))

    mask, sources = None, len(key) if static_k is None else static_k.size(1)
    pairs = targets, sources
    is_causal = is_causal and key_padding_mask is None and not need_weights
    if attn_mask is not None and not is_causal:
        mask = _penalty("attn_mask", attn_mask, query, pairs, (math.prod(batch) * num_heads, *pairs))
        mask = mask.reshape(*batch, num_heads, *pairs) if mask.ndim == 3 else mask
    if key_padding_mask is not None:
        padding = _penalty("key_padding_mask", key_padding_mask, query, (*batch, sources))[..., None, None, :]
        mask = padding if mask is None else mask + padding
    if mask is not None and keys.size(-2) > sources:  # every query sees the added keys
        mask = constant_pad(mask, (0, keys.size(-2) - sources))

    weights, dropout_p = None, dropout_p if training else 0.0
    if need_weights:
        with finely():
            scores = (queries * queries.size(-1) ** -0.5) @ keys.mT
            weights = dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
            mixed, weights = weights @ values, weights.mean(-3) if average_attn_weights else weights
    else:
        mixed = scaled_dot_product_attention(queries, keys, values, mask, dropout_p, is_causal)
    return linear(mixed.movedim(-2, 0).flatten(-2), out_proj_weight, out_proj_bias), weights


def _project(inputs: tuple[Tensor, Tensor, Tensor], weights: list[Tensor], bias: Tensor | None) -> list[Tensor]:
    """The query, key and value through three weights, or through the thirds of one."""
    if len(weights) == 1 and inputs[0] is inputs[1] is inputs[2]:
        return list(linear(inputs[0], weights[0], bias).chunk(3, -1))
    thirds = weights[0].chunk(3) if len(weights) == 1 else weights
    return list(map(linear, inputs, thirds, [None] * 3 if bias is None else bias.chunk(3)))
