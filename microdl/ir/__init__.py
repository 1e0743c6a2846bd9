"""Computations as data: a record for each op, and graphs of records that can be traced, stored and run.

Every built-in op has a record class here under its name in CamelCase, such as `ir.Relu` or `ir.BatchNorm`. The
convolutions have Burn's: `ir.Conv2d`, `ir.Conv2dXBackward`, `ir.ConvTranspose2dWeightBackward` and their siblings.
"""

from microdl.ir import _catalog
from microdl.ir._convolutions import ConvOptions, ConvTransposeOptions
from microdl.ir._graph import Graph
from microdl.ir._record import Record, TensorSpec, TensorStatus
from microdl.ir._trace import trace

__all__ = ["ConvOptions", "ConvTransposeOptions", "Graph", "Record", "TensorSpec", "TensorStatus", "trace"]


def __getattr__(name: str) -> type[Record]:
    if name not in _catalog.RECORDS:
        raise AttributeError(f"module 'microdl.ir' has no attribute {name!r}")
    return _catalog.RECORDS[name]()


def __dir__() -> list[str]:
    return [*__all__, *_catalog.RECORDS]
