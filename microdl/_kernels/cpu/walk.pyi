from collections.abc import Callable
from typing import Any

import numpy as np

KERNELS: dict[str, Callable[..., Any]]

def clone(x: Any, order: str) -> Any: ...
def assign(target: np.ndarray, source: np.ndarray) -> None: ...
def reordered_elements() -> int: ...
