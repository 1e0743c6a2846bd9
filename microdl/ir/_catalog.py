"""Every record class by name.

Only the convolutions' records are fixed. The others follow the ops, so whoever drops or renames an op, or one of its
arguments, says in `FORMER` how to read the graphs that were stored with it.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from microdl import _ops
from microdl._engine import OPS
from microdl.ir._convolutions import CONV_NAMES, CONV_OPS, conv_class
from microdl.ir._record import Record, class_for, name_of
from microdl.ir._values import FORMER, register

for _module in pkgutil.iter_modules(_ops.__path__):  # a stored graph may name an op that nothing has used yet
    importlib.import_module(f"{_ops.__name__}.{_module.name}")

TRANSFER = OPS["transfer"]  # never recorded: a graph runs on the device of its inputs
RECORDS: dict[str, Callable[[], type[Record]]] = {
    **{name_of(op): functools.partial(class_for, op) for op in OPS.values() if op not in {*CONV_OPS, TRANSFER}},
    **{name: functools.partial(conv_class, *form) for name, form in CONV_NAMES.items()},
}
register(**RECORDS)


def _lerp(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """It once had a `start`, the end from which its weight was measured."""
    start, input = fields.pop("start", fields.get("input")), fields.get("input")
    is_from_input = getattr(start, "id", start) == getattr(input, "id", input)
    return "Lerp", fields if is_from_input else fields | {"weight": fields["weight"] + 1}


FORMER.update(Lerp=_lerp, Pack=lambda fields: ("Clone", fields | {"order": "rows"}))
