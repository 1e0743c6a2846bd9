import numpy as np

from microdl._kernels.cpu.plan import Plan

def correlate(
    plan: Plan, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, target: np.ndarray
) -> bool: ...
def differentiate(plan: Plan, source: np.ndarray, target: np.ndarray, weight: np.ndarray, add: bool) -> bool: ...
