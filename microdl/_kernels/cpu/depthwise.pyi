from microdl._kernels.cpu.correlation import Correlation
from microdl._kernels.cpu.plan import Plan

LONGEST_ROW: int
LONGEST_STRIDE: int

class Depthwise(Plan):
    def __init__(self, correlation: Correlation, threads: int, for_weight: bool) -> None: ...
