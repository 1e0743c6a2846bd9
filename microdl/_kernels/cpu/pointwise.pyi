from collections.abc import Callable
from typing import Any

KERNELS: dict[str, Callable[..., Any]]

def add_each(pairs: list[tuple[Any, Any]]) -> None: ...
