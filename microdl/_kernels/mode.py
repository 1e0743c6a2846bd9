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

    def enter(self, **settings: Any) -> None:
        """Give this thread these settings alone, until it calls `leave`."""
        self._replace(settings | {"outer": vars(self).copy()})

    def leave(self) -> None:
        """Go back to the settings from before this thread's last `enter`."""
        self._replace(vars(self).get("outer", {}))

    def _replace(self, settings: dict[str, Any]) -> None:
        vars(self).clear()
        vars(self).update(settings)

    @contextlib.contextmanager
    def holding(self, **settings: Any) -> Iterator[None]:
        """`enter` for the length of a `with` block."""
        self.enter(**settings)
        try:
            yield
        finally:
            self.leave()


mode = Mode()
