"""PyTorch's switch for TF32 matrix products. It may be set and changes nothing."""

from types import SimpleNamespace

__all__ = ["matmul"]

matmul = SimpleNamespace(allow_tf32=False)
