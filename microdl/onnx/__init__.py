"""Export to ONNX, for other runtimes. It needs the `onnx` package."""

from microdl.onnx._builder import OnnxExporterError
from microdl.onnx._export import export

__all__ = ["OnnxExporterError", "export"]
