from microdl._kernels.cpu.correlation import Correlation
from microdl._kernels.cpu.forms import Form
from microdl._kernels.cpu.plan import Plan

class Direct(Plan):
    def __init__(
        self, correlation: Correlation, item: int, threads: int, name: str, for_weight: bool, form: Form | None = None
    ) -> None: ...
