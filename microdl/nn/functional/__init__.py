"""The layers and losses as plain functions, with their weights as arguments."""

# isort: off
from microdl._errors import explain_missing_names
from microdl._ops.activation import (
    elu, gelu, hardsigmoid, hardswish, hardtanh, leaky_relu, logsigmoid, relu, silu, softplus,
)  # fmt: skip
from microdl._ops.matmul import linear
from microdl._ops.norm import batch_norm, group_norm, instance_norm, layer_norm
from microdl._ops.publishing import published as _published
from microdl._ops.resample import interpolate
from microdl._ops.transcendental import sigmoid, tanh
from microdl.nn.functional._activation import (
    celu, celu_, elu_, glu, hardshrink, hardtanh_, leaky_relu_, log_softmax, mish, prelu, relu6, relu_, rrelu, rrelu_,
    scaled_dot_product_attention, selu, selu_, softmax, softmin, softshrink, softsign, tanhshrink, threshold,
    threshold_,
)  # fmt: skip
from microdl.nn.functional._attention import multi_head_attention_forward
from microdl.nn.functional._distance import cosine_similarity, normalize, pairwise_distance
from microdl.nn.functional._dropout import (
    alpha_dropout, dropout, dropout1d, dropout2d, dropout3d, feature_alpha_dropout,
)  # fmt: skip
from microdl.nn.functional._likelihood import ctc_loss, gaussian_nll_loss, poisson_nll_loss
from microdl.nn.functional._lookup import embedding, one_hot
from microdl.nn.functional._loss import (
    binary_cross_entropy, binary_cross_entropy_with_logits, cosine_embedding_loss, cross_entropy, huber_loss, kl_div,
    l1_loss, margin_ranking_loss, mse_loss, multilabel_soft_margin_loss, nll_loss, smooth_l1_loss, soft_margin_loss,
    triplet_margin_loss,
)  # fmt: skip
from microdl.nn.functional._relaxed import gumbel_softmax
from microdl.nn.functional._spatial import channel_shuffle, fold, pad, pixel_shuffle, pixel_unshuffle, unfold, upsample
from microdl.nn.functional._upsampling import upsample_bilinear, upsample_nearest
from microdl.nn.functional._warp import affine_grid, grid_sample
from microdl.nn.functional._windows import (
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d, adaptive_max_pool2d,
    adaptive_max_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d,
    conv_transpose3d, local_response_norm, lp_pool1d, lp_pool2d, lp_pool3d, max_pool1d, max_pool2d, max_pool3d,
    max_unpool1d, max_unpool2d, max_unpool3d, rms_norm,
)  # fmt: skip

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "affine_grid", "alpha_dropout", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "celu", "celu_", "channel_shuffle", "conv1d", "conv2d",
    "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss", "cosine_similarity",
    "cross_entropy", "ctc_loss", "dropout", "dropout1d", "dropout2d", "dropout3d", "elu", "elu_", "embedding",
    "feature_alpha_dropout", "fold", "gaussian_nll_loss", "gelu", "glu", "grid_sample", "group_norm", "gumbel_softmax",
    "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "hardtanh_", "huber_loss", "instance_norm", "interpolate",
    "kl_div", "l1_loss", "layer_norm", "leaky_relu", "leaky_relu_", "linear", "local_response_norm", "log_softmax",
    "logsigmoid", "lp_pool1d", "lp_pool2d", "lp_pool3d", "margin_ranking_loss", "max_pool1d", "max_pool2d",
    "max_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d", "mish", "mse_loss", "multi_head_attention_forward",
    "multilabel_soft_margin_loss", "nll_loss", "normalize", "one_hot", "pad", "pairwise_distance", "pixel_shuffle",
    "pixel_unshuffle", "poisson_nll_loss", "prelu", "relu", "relu6", "relu_", "rms_norm", "rrelu", "rrelu_",
    "scaled_dot_product_attention", "selu", "selu_", "sigmoid", "silu", "smooth_l1_loss", "soft_margin_loss", "softmax",
    "softmin", "softplus", "softshrink", "softsign", "tanh", "tanhshrink", "threshold", "threshold_",
    "triplet_margin_loss", "unfold", "upsample", "upsample_bilinear", "upsample_nearest",
]  # fmt: skip
explain_missing_names(__name__)
globals().update(_published(globals(), __name__))
