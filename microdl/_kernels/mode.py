"""How precise the products of float32 matrices must be: a setting of the process, which a thread may override."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

PRECISIONS = ("highest", "high", "medium")


class Mode(threading.local):
    """The class's attributes are the process's settings, and an instance's are a thread's."""

    precision = "highest"
    autocast: Mapping[str, Any] = MappingProxyType({})  # the types of device for which it is on, with their dtypes

    @contextlib.contextmanager
    def holding(self, **settings: Any) -> Iterator[None]:
        """Give this thread these settings alone, for the length of a `with` block."""
        previous, own = vars(self).copy(), vars(self)
        own.clear()
        own.update(settings)
        try:
            yield
        finally:
            own.clear()
            own.update(previous)


mode = Mode()
