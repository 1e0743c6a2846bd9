"""A threaded walk over float32 arrays of any strides, and the kernels that only move values."""

cimport numpy as cnp

from microdl._kernels.cpu.pool cimport empty
from microdl._kernels.cpu.product cimport Matrix, kernels_for
from microdl._kernels.cpu.runtime cimport Job, ceil_div, keep_denormals, round_up, threads_for

cnp.import_array()


cdef enum:
    TASK = 1 << 15  # elements: long enough for the prefetcher to pay off
    STAGED = 1 << 12  # elements in a tile that is transposed, which should stay in the first-level cache
    STAGED_COLUMNS = 64


cdef cnp.dtype FLOAT32 = cnp.PyArray_DescrFromType(cnp.NPY_FLOAT32)
cdef Index reordered = 0


def reordered_elements():
    """How many elements have so far been copied only to change their order in memory."""
    return reordered


cdef class Walk(Job):
    """Applies a function, tile by tile, to operands that broadcast to the first, in the order of its memory.

    The first operand's innermost step must be one float. An input that runs across it is transposed on the way.
    """

    cdef int add(self, operand) except -1:
        """Appends an array, a number, or None for a null pointer."""
        cdef int axis, skipped, place = self.operands
        cdef cnp.ndarray array
        self.operands = self.arrays = place + 1
        if isinstance(operand, cnp.ndarray):
            array = operand
            if place == 0:
                self.rank = array.ndim
                for axis in range(array.ndim):
                    self.sizes[axis] = array.shape[axis]
            self.tile.data[place], skipped = array.data, self.rank - array.ndim
            for axis in range(array.ndim):
                self.steps[skipped + axis][place] = array.strides[axis] if array.shape[axis] > 1 else 0
        elif operand is not None:
            self.numbers[place] = operand
            self.tile.data[place] = <char*>&self.numbers[place]
        return 0

    cdef void swap(self, int first, int second) noexcept:
        cdef int place
        self.sizes[first], self.sizes[second] = self.sizes[second], self.sizes[first]
        for place in range(OPERANDS):
            self.steps[first][place], self.steps[second][place] = self.steps[second][place], self.steps[first][place]

    cdef bint arrange(self) noexcept:
        """Sorts the axes, innermost first, and merges those that it can. Tells whether an input needs transposing."""
        cdef int axis, other, place, kept = 0
        cdef bint follows
        for axis in range(self.rank):
            for other in range(axis + 1, self.rank):
                if abs(self.steps[other][0]) < abs(self.steps[axis][0]):
                    self.swap(axis, other)
        for axis in range(self.rank):
            follows = kept > 0
            for place in range(self.operands):
                follows = follows and self.steps[axis][place] == self.steps[kept - 1][place] * self.sizes[kept - 1]
            if follows:
                self.sizes[kept - 1] *= self.sizes[axis]
            elif self.sizes[axis] > 1:
                self.swap(kept, axis)
                kept += 1
        self.rank = max(kept, 2)
        for axis in range(kept, 2):
            self.sizes[axis] = 1
            for place in range(self.operands):
                self.steps[axis][place] = ITEM

        for place in range(1, self.arrays):
            if self.steps[0][place] not in (0, ITEM):
                for axis in range(2, self.rank):
                    if self.steps[axis][place] == ITEM:
                        self.swap(1, axis)
                return True
        return False

    cdef int run(self, TileFunction function, double cycles) except -1:
        """`cycles` is the cost of one element. With no function, operand 1 is copied to operand 0."""
        global reordered
        cdef bint staged = self.arrange()
        cdef Index rows = self.sizes[1], columns = self.sizes[0], planes = 1
        cdef int axis
        for axis in range(2, self.rank):
            planes *= self.sizes[axis]
        cdef Index total = planes * rows * columns
        cdef int threads = threads_for(total * (cycles + staged))
        cdef Index share = min(TASK, round_up(ceil_div(total, 2 * threads - 1 + (threads > 1)), 16))
        if staged:
            reordered += total
            self.tile_columns = min(columns, max(STAGED_COLUMNS, STAGED // rows // 16 * 16))
            self.tile_rows = min(rows, STAGED // self.tile_columns // 4 * 4 or 1)
        else:
            self.tile_columns = min(columns, share)
            self.tile_rows = min(rows, share // self.tile_columns)
        self.function, self.runs_backward = function, True
        self.tile_count = planes * ceil_div(rows, self.tile_rows) * ceil_div(columns, self.tile_columns)
        self.tiles_in_task = max(1, share // (self.tile_rows * self.tile_columns))
        cdef Index scratch = OPERANDS * STAGED * ITEM if staged and function else 0
        return self.launch(ceil_div(self.tile_count, self.tiles_in_task), threads, scratch)

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index number, first = index * self.tiles_in_task
        if self.keep_denormals:
            keep_denormals()
        for number in range(first, min(first + self.tiles_in_task, self.tile_count)):
            self.visit(number, scratch)

    cdef void visit(self, Index number, char* scratch) noexcept nogil:
        cdef Tile tile = self.tile
        cdef Matrix source, target
        cdef Index position, extent, count
        cdef int axis, place
        for axis in range(self.rank):
            extent = self.tile_columns if axis == 0 else self.tile_rows if axis == 1 else 1
            count = ceil_div(self.sizes[axis], extent)
            position, number = number % count * extent, number // count
            for place in range(self.operands):
                tile.data[place] += position * self.steps[axis][place]
            if axis == 0:
                tile.columns = min(extent, self.sizes[0] - position)
            elif axis == 1:
                tile.rows = min(extent, self.sizes[1] - position)

        cdef bint one_row = True
        for place in range(self.operands):
            source = Matrix(tile.data[place], self.steps[1][place], self.steps[0][place])
            if self.function == NULL and place == 1:
                target = Matrix(tile.data[0], tile.row_step[0], ITEM)
                kernels_for(ITEM).copy(&source, &target, tile.rows, tile.columns, False)
                return
            if 0 < place < self.arrays and source.column_step not in (0, ITEM):
                target = Matrix(scratch + place * STAGED * ITEM, tile.columns * ITEM, ITEM)
                kernels_for(ITEM).copy(&source, &target, tile.rows, tile.columns, False)
                source = target
            tile.data[place], tile.row_step[place], tile.column_step[place] = (
                source.data, source.row_step, source.column_step
            )
            one_row = one_row and source.row_step == source.column_step * tile.columns
        if one_row:
            tile.rows, tile.columns = 1, tile.rows * tile.columns
        self.function(&tile)


cdef class Reduction:
    """An array seen in its order of memory as (samples, pixels, channels), where the pixels are the reduced axes."""

    @staticmethod
    cdef Reduction of(x, tuple axes):
        """None unless those axes are neighbours there."""
        if not is_floats(x):
            return None
        cdef cnp.ndarray array = x
        cdef Reduction self = Reduction.__new__(Reduction)
        cdef int axis
        self.order = list(range(array.ndim)) if orders_of(array) & ROWS else outermost_first(x.strides)
        self.samples = self.pixels = self.channels = 1
        self.shape = list(x.shape)
        for axis in self.order:
            if array.shape[axis] == 1:
                continue
            if array.strides[axis] == 0 or (axis in axes and self.channels > 1):
                return None
            if axis in axes:
                self.pixels, self.shape[axis] = self.pixels * array.shape[axis], 1
            elif self.pixels > 1:
                self.channels *= array.shape[axis]
            else:
                self.samples *= array.shape[axis]
        return self

    cdef cnp.ndarray lines_of(self, cnp.ndarray array):
        """The array, or another of its shape, as a dense (samples, pixels, channels)."""
        return dense(array.transpose(self.order), ROWS).reshape(self.samples, self.pixels, self.channels)

    cdef cnp.ndarray result_from(self, cnp.ndarray values):
        """Dense (samples, channels), with the array's axes."""
        return in_order(values.reshape([self.shape[axis] for axis in self.order]), self.order)


cdef bint is_floats(array) noexcept:
    """Whether this is an array that the kernels can read: aligned float32, not empty, and with few enough axes."""
    if not isinstance(array, cnp.ndarray) or cnp.PyArray_TYPE(array) != cnp.NPY_FLOAT32:
        return False
    return cnp.PyArray_ISBEHAVED_RO(array) and cnp.PyArray_NDIM(array) <= MAX_AXES and cnp.PyArray_SIZE(array) > 0


cdef bint is_writable(array) noexcept:
    """Whether this array can be a walk's first operand."""
    if not is_floats(array) or not cnp.PyArray_ISWRITEABLE(array):
        return False
    cdef cnp.ndarray target = array
    cdef int axis, innermost = 0
    for axis in range(target.ndim):
        if target.shape[axis] > 1:
            if target.strides[axis] < ITEM:
                return False
            innermost += target.strides[axis] == ITEM
    return innermost == 1 or cnp.PyArray_SIZE(target) == 1


cdef inline int axis_at(int depth, int rank, int order) noexcept:
    """The axis that comes at `depth`, counted from the innermost."""
    if order == ROWS or rank < 3 or depth == rank - 1:
        return rank - 1 - depth
    return 1 if depth == 0 else rank - depth


cdef bint has_order(cnp.ndarray array, int order, bint gapless) noexcept:
    cdef Index reach = cnp.PyArray_ITEMSIZE(array)
    cdef int depth, axis
    for depth in range(array.ndim):
        axis = axis_at(depth, array.ndim, order)
        if array.shape[axis] > 1 and (gapless or array.strides[axis]):
            if array.strides[axis] != reach if gapless else abs(array.strides[axis]) < reach:
                return False
            reach = abs(array.strides[axis]) * (array.shape[axis] if gapless else 1)
    return True


cdef int orders_of(cnp.ndarray array) noexcept:
    """Which of ROWS and PIXELS the strides follow, gaps and repeats apart."""
    return ROWS * has_order(array, ROWS, False) | PIXELS * has_order(array, PIXELS, False)


cdef tuple shape_of(cnp.ndarray array):
    return (<object>array).shape


cdef cnp.ndarray empty_floats(shape, int order):
    return empty(shape, FLOAT32, order == PIXELS)


cdef list outermost_first(steps):
    """The axes in the order that these strides give them. Those of 0 come outermost."""
    return [axis for _, _, axis in sorted([(step != 0, -abs(step), axis) for axis, step in enumerate(steps)])]


cdef cnp.ndarray in_order(cnp.ndarray array, list order):
    """The inverse of `array.transpose(order)`."""
    return array.transpose([order.index(axis) for axis in range(len(order))])


cpdef cnp.ndarray empty_in_order(shape, steps):
    """With its axes in the order that these strides have."""
    order = outermost_first(steps)
    return in_order(empty([shape[axis] for axis in order], FLOAT32), order)


cdef cnp.ndarray copy_into(cnp.ndarray target, source):
    cdef Walk walk = Walk.__new__(Walk)
    walk.add(target)
    walk.add(source)
    walk.run(NULL, 1)
    return target


cdef cnp.ndarray dense(cnp.ndarray array, int order):
    """The array aligned, in that order and without gaps: itself if it already is."""
    if not cnp.PyArray_ISBEHAVED_RO(array) or cnp.PyArray_TYPE(array) != cnp.NPY_FLOAT32:
        array = array.astype(FLOAT32)
    return array if has_order(array, order, True) else copy_into(empty_floats(shape_of(array), order), array)


cdef dict by_name(tuple kernels):
    return {kernel.__name__: kernel for kernel in kernels}


def assign(target, source):
    """`target[...] = source`, on all threads where the walk takes them. The shapes must broadcast."""
    if is_writable(target) and is_floats(source):
        copy_into(target, source)
    else:
        target[...] = source


def as_operand(cnp.ndarray array not None, tuple shape, cnp.dtype dtype, bint channels_last=False):
    """The array or a copy of it, as a convolution expects it: aligned, without gaps and in the given memory order."""
    if shape_of(array) != shape or array.descr != dtype:
        raise ValueError(f"convolution expected {dtype} of shape {shape}, got {array.descr} of shape {shape_of(array)}")
    if cnp.PyArray_ISALIGNED(array) and has_order(array, PIXELS if channels_last else ROWS, True):
        return array
    copy = empty(shape, dtype, channels_last)
    assign(copy, array)
    return copy


def clone(x, str order):
    """A copy in the order "rows", "pixels" or "kept"."""
    if not is_floats(x) or (order == "kept" and not orders_of(x)):
        return NotImplemented
    cdef bint pixels = order == "pixels" or (order == "kept" and orders_of(x) == PIXELS)
    return copy_into(empty_floats(shape_of(x), PIXELS if pixels else ROWS), x)


def copy(target, source, *, out=None):
    """`target.copy_(source)`"""
    return copy_into(out, source) if is_writable(out) and is_floats(source) else NotImplemented


KERNELS = by_name((copy,))
