from collections.abc import Sequence

from microdl._kernels.cpu.correlation import Correlation
from microdl._kernels.cpu.forms import Form
from microdl._kernels.cpu.plan import Plan
from microdl._kernels.cpu.review import Stencil
from microdl._kernels.cpu.tiling import Tiling

class Winograd(Plan):
    stencil: Stencil
    def __init__(
        self,
        correlation: Correlation,
        tilings: Sequence[Tiling],
        threads: int,
        for_weight: bool,
        form: Form | None = None,
    ) -> None: ...
