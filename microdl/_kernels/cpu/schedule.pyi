import numpy as np

from microdl._kernels.cpu.plan import Plan
from microdl._kernels.cpu.review import Review

def correlate(
    plan: Plan,
    source: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    target: np.ndarray,
    review: Review | None = None,
) -> bool: ...
def differentiate(
    plan: Plan, source: np.ndarray, target: np.ndarray, weight: np.ndarray, add: bool, review: Review | None = None
) -> bool: ...
