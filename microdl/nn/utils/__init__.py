"""Tools that act on a model's parameters."""

from microdl._errors import explain_missing_names
from microdl.nn.utils import parametrizations, parametrize, rnn
from microdl.nn.utils._reparametrize import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm
from microdl.nn.utils._vector import parameters_to_vector, vector_to_parameters
from microdl.nn.utils.clip_grad import clip_grad_norm, clip_grad_norm_, clip_grad_value_, get_total_norm
from microdl.nn.utils.fusion import fuse_conv_bn_eval

__all__ = [
    "clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "fuse_conv_bn_eval", "get_total_norm",
    "parameters_to_vector", "parametrizations", "parametrize", "remove_spectral_norm", "remove_weight_norm", "rnn",
    "spectral_norm", "vector_to_parameters", "weight_norm",
]  # fmt: skip
explain_missing_names(__name__)
