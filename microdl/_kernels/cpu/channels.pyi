from collections.abc import Callable
from typing import Any

KERNELS: dict[str, Callable[..., Any]]

def sum_to_size_of(small: Any, x: Any, factor: Any) -> Any: ...
def conv_bias_grad(g: Any, geometry: Any) -> Any: ...
