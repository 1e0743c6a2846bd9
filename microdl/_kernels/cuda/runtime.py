"""The GPU as a Backend: its kernels, its memory, and the errors that surface when values come back."""

from typing import Any

import cupy
import numpy as np

from microdl import _errors
from microdl._kernels.backend import Array, Backend
from microdl._kernels.cuda import convolution, elementwise, layout, lists, norm, pointwise, rows, sums, windows
from microdl._kernels.cuda.launcher import FLOAT32, THREADS, ceil_div, kernel

_FUNCTIONS: tuple[Any, ...] = (
    convolution.conv, convolution.conv_input_grad, convolution.conv_weight_grad,
    windows.resample, windows.max_pool, windows.max_pool_backward, layout.cast, layout.clone, layout.cat,
    sums.sum, sums.norm, sums.amax, sums.amin, sums.conv_bias_grad,
    rows.softmax, rows.softmax_backward, rows.log_softmax, rows.log_softmax_backward,
    rows.cross_entropy, rows.cross_entropy_backward, rows.layer_norm, rows.layer_norm_backward,
    elementwise.track_statistics, elementwise.dropout,
    # The rest are no ops: they serve the optimizers and the Trainer.
    lists.update_each, lists.copy_each, rows.count_targets, rows.count_right, elementwise.weighted,
)  # fmt: skip
_KERNELS = {function.__name__: function for function in _FUNCTIONS} | norm.KERNELS | pointwise.KERNELS


class OutOfMemoryError(_errors.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):
    """Also CuPy's own error, which CuPy and its other users in this process may be catching."""

    __reduce__ = RuntimeError.__reduce__


class RangeChecks:
    """Checks of indices that do not wait for the GPU. It notes the first failure, to be raised when values are read.

    CuPy wraps an index that is out of range, so until then results are wrong but memory is safe.
    """

    def __init__(self) -> None:
        self._fault = cupy.zeros(2, np.int64)  # the number of the check that failed, and the index
        self._pending: dict[tuple[str, type[Exception]], int] = {}  # the number of each check since the last read

    def expect(self, complaint: str, error: type[Exception] = IndexError) -> tuple[Array, int]:
        """What a kernel that makes a check of its own needs to `report` a failure."""
        return self._fault, self._pending.setdefault((complaint, error), len(self._pending) + 1)

    def start(self, index: Array, low: int, high: int, complaint: str, error: type[Exception]) -> None:
        """Check on the GPU that low <= index < high."""
        launch, indices = kernel("elementwise.cu", "check_range", FLOAT32), cupy.ascontiguousarray(index, np.int64)
        launch(ceil_div(index.size, THREADS), indices, index.size, low, high, *self.expect(complaint, error))

    def finish(self) -> None:
        """Raise the first failure since the last call, if there was one."""
        if not self._pending:
            return
        number, index = self._fault.get().tolist()
        complaints, self._pending = list(self._pending), {}
        if number:
            self._fault.fill(0)
            complaint, error = complaints[number - 1]
            raise error(f"{complaint.format(index)} (in an earlier op: a GPU reports this late)")


class Gpu:
    """The one GPU that this process uses."""

    def __init__(self, index: int) -> None:
        cupy.cuda.Device(index).use()
        self._allocator, self.pool = cupy.cuda.get_allocator(), cupy.get_default_memory_pool()
        self.peak_bytes = 0
        cupy.cuda.set_allocator(self._allocate)
        self.index, self.checks = index, RangeChecks()
        self.backend = Backend(
            "cuda",
            cupy,
            _KERNELS,
            upload=cupy.asarray,
            download=self._download,
            address=lambda array: array.data.ptr,
            synchronize=self._synchronize,
            index=index,
            elementwise=layout.elementwise,
        )

    def _synchronize(self) -> None:
        cupy.cuda.Device(self.index).synchronize()
        self.checks.finish()

    def _download(self, array: Array) -> np.ndarray:
        self.checks.finish()
        return array.get()

    def _allocate(self, size: int) -> Any:
        try:
            memory = self._allocator(size)
        except cupy.cuda.memory.OutOfMemoryError as error:
            advice = "Use a smaller batch, and keep no graphs between steps: sum loss.item(), not loss"
            raise OutOfMemoryError(f"CUDA out of memory on cuda:{self.index}. {error} {advice}") from None
        self.peak_bytes = max(self.peak_bytes, self.pool.used_bytes())
        return memory
