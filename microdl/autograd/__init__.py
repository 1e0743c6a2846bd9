"""Differentiation: gradients on demand, operations of your own, and checks on both."""

from microdl._engine import enable_grad, inference_mode, no_grad, set_grad_enabled
from microdl._errors import explain_missing_names
from microdl.autograd import function, functional
from microdl.autograd._anomaly import detect_anomaly, set_detect_anomaly
from microdl.autograd._gradcheck import GradcheckError, gradcheck, gradgradcheck
from microdl.autograd._op import Op
from microdl.autograd._reverse import Variable, backward, grad
from microdl.autograd.function import Function

__all__ = [
    "Function", "GradcheckError", "Op", "Variable", "backward", "detect_anomaly", "enable_grad", "function",
    "functional", "grad", "gradcheck", "gradgradcheck", "inference_mode", "no_grad", "set_detect_anomaly",
    "set_grad_enabled",
]  # fmt: skip
explain_missing_names(__name__)
