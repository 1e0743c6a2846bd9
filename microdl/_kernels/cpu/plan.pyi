import numpy as np

class Plan:
    def correlate(
        self, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, target: np.ndarray
    ) -> bool: ...
    def differentiate(self, source: np.ndarray, target: np.ndarray, weight: np.ndarray, add: bool) -> bool: ...
