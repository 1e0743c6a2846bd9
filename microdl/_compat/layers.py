"""The one layer of `torchvision.ops` that timm imports, and the hooks that PyTorch pickles with a normalised layer."""

from typing import Any

from microdl import nn, ones, zeros
from microdl._tensor import Tensor
from microdl.nn.utils._reparametrize import _SpectralNorm, _WeightNorm


class FrozenBatchNorm2d(nn.Module):
    """Batch norm whose statistics, weight and bias are all fixed."""

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        for name, fill in {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}.items():
            self.register_buffer(name, fill(num_features))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict.pop(f"{prefix}num_batches_tracked", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class WeightNorm(_WeightNorm):
    """The hook of `weight_norm`, from PyTorch's attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.name, self.dim = state["name"], None if state["dim"] == -1 else state["dim"]


class SpectralNorm(_SpectralNorm):
    """The hook of `spectral_norm`, from PyTorch's attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, iterations=state.get("iterations") or state["n_power_iterations"])


class SpectralNormStateDictHook:
    """With this and the next, PyTorch tells its oldest files from newer ones. Here they only keep their state."""

    def __call__(self, *args: Any) -> None:
        pass


class SpectralNormLoadStateDictPreHook(SpectralNormStateDictHook):
    """See `SpectralNormStateDictHook`."""
