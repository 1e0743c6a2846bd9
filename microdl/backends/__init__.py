"""Controls for the kernels. Only `cpu` has any effect: the others let PyTorch scripts run as they are."""

from microdl.backends import cpu, cuda, cudnn, mps

__all__ = ["cpu", "cuda", "cudnn", "mps"]
