"""softmax(scale * query key' + mask) value, a tile of scores at a time, so that the whole of them is never held.

A tile is (keys, queries): the products then read keys and values where they lie, and the softmax runs down the lanes.
Forward keeps each query's largest score and its sum of exponentials, from which backward makes each tile again.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.string cimport memset

from microdl._kernels.cpu.forms cimport Form, Rounded, cheapest
from microdl._kernels.cpu.matrices cimport (
    MatmulKernels, Panel, corner, item_of, list_rows, matmul_kernels_in_use, transposed, with_table
)
from microdl._kernels.cpu.pool cimport empty
from microdl._kernels.cpu.product cimport Ahead, Index, Kernels, Matrix, Offsets, Prefetch, Product, kernels_for
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, round_up, threads_for
from microdl._kernels.cpu.walk cimport empty_in_order

import numpy as np

cnp.import_array()


cdef extern from "simd/attention.h" nogil:
    enum: QUERY_PITCH

    struct Running:
        float peak[QUERY_PITCH]
        float total[QUERY_PITCH]
        float factor[QUERY_PITCH]

    struct AttentionKernels:
        void (*scale)(float* tile, Index rows, Index queries, const Running*) noexcept nogil
        void (*hide)(float* scores, Index keys, Index queries, Index diagonal) noexcept nogil
        void (*exponentiate)(float* scores, Index keys, Index queries, Running*) noexcept nogil
        void (*dot)(const float* left, const float* right, Index rows, Index queries, Running*) noexcept nogil
        void (*differentiate)(float*, float*, Index keys, Index queries, const Running*, float scale) noexcept nogil

    const AttentionKernels* attention_kernels(int isa)


cdef enum:
    ITEM = 4  # bytes in a float32
    KEYS = 72  # in a tile, which then stays in the first-level cache
    QUERIES = 64  # in a tile; the last may have up to QUERY_PITCH
    ENOUGH_TASKS = 16  # with fewer heads, backward shares out each one's queries


cdef inline Matrix cut_rows(char** scratch, Index rows, Index pitch) noexcept nogil:
    """Takes a matrix from the front of the scratch."""
    scratch[0] += rows * pitch * ITEM
    return Matrix(scratch[0] - rows * pitch * ITEM, pitch * ITEM, ITEM)


cdef class Attention(Job):
    """What both passes share. Every array is (*heads, rows, columns)."""

    cdef const Kernels* kernels
    cdef const MatmulKernels* products
    cdef const AttentionKernels* steps
    cdef cnp.ndarray query, key, value, mask, result, statistics
    cdef Index heads, queries, keys, features, outputs, bands  # a band is the queries of a tile
    cdef float scale
    cdef bint causal
    cdef Form form  # of the multiplications, or None for float32
    cdef Index rounded_a_bytes, rounded_b_bytes, room_bytes  # of the room that they take

    def __init__(self, query, key, value, mask, bint causal, float scale, result, statistics):
        self.kernels, self.products, self.steps = kernels_for(ITEM), matmul_kernels_in_use(), attention_kernels(isa())
        self.query, self.key, self.value = query, with_adjacent_columns(key), with_adjacent_columns(value)
        self.result, self.statistics, self.causal, self.scale = result, statistics, causal, scale
        self.queries, self.features = query.shape[query.ndim - 2], query.shape[query.ndim - 1]
        self.keys, self.outputs = value.shape[value.ndim - 2], value.shape[value.ndim - 1]
        self.heads = query.size // (self.queries * self.features)
        self.bands = max(ceil_div(self.queries - (QUERY_PITCH - QUERIES), QUERIES), 1)
        self.mask = None if mask is None else np.broadcast_to(mask, (*query.shape[:query.ndim - 1], self.keys))
        depth = min(self.features, self.outputs)
        self.form = cheapest(min(self.keys, KEYS), depth, min(self.queries, QUERIES), 2)  # exp magnifies errors
        if self.form is not None:
            side = max(self.features, self.outputs, <Index>QUERY_PITCH)
            self.rounded_a_bytes = self.form.room(side, 1, side)
            self.rounded_b_bytes = self.form.room(self.kernels.widest, 1, side)
            self.room_bytes = self.rounded_a_bytes + self.rounded_b_bytes + round_up(side * sizeof(Offsets), 64)
            self.engage = self.form.kernels.engage

    cdef int threads(self) noexcept:
        return threads_for(<double>self.heads * self.queries * self.keys * (self.features + self.outputs + 16) / 8)

    cdef inline Index band_size(self, Index band) noexcept nogil:
        return QUERIES if band < self.bands - 1 else self.queries - band * QUERIES

    cdef inline Index keys_seen(self, Index band) noexcept nogil:
        return min(self.keys, band * QUERIES + self.band_size(band)) if self.causal else self.keys

    cdef void pack(self, Matrix source, Index band, Index columns, Matrix target) noexcept nogil:
        """Copies a band's rows."""
        source = corner(source, band * QUERIES, 0)
        self.kernels.copy(&source, &target, self.band_size(band), columns, False)

    cdef void unpack(self, Matrix source, Index band, Index columns, Matrix target) noexcept nogil:
        target = corner(target, band * QUERIES, 0)
        self.kernels.copy(&source, &target, self.band_size(band), columns, False)

    cdef void pack_queries(self, Index head, Index band, Matrix tile, Running* running) noexcept nogil:
        """Makes the tile (features, queries) of a band's scaled queries."""
        cdef Index lane
        self.pack(item_of(self.query, head), band, self.features, transposed(tile))
        for lane in range(QUERY_PITCH):
            running.factor[lane] = self.scale
        self.steps.scale(<float*>tile.data, self.features, self.band_size(band), running)

    cdef void multiply(
        self, Matrix a, Matrix b, Matrix c, Index rows, Index depth, Index columns, bint add, char* room
    ) noexcept nogil:
        cdef Panel p = Panel(a, b, c, <char*>NULL, rows, depth, 0, add, False, Prefetch(<Ahead*>NULL, <Ahead*>NULL, 0))
        while columns:
            p.columns = columns if columns <= self.kernels.widest else self.kernels.panel
            if self.form is None:
                self.products.multiply(&p)
            else:
                self.multiply_rounded(&p, p.b.data == b.data, room)
            p.b, p.c, columns = corner(p.b, 0, p.columns), corner(p.c, 0, p.columns), columns - p.columns

    cdef void multiply_rounded(self, Panel* panel, bint is_first, char* room) noexcept nogil:
        cdef char* b = room + self.rounded_a_bytes
        cdef Offsets* rows = <Offsets*>(b + self.rounded_b_bytes)
        cdef Rounded rounded = Rounded(room, b, b, self.kernels, &panel.prefetch)  # b's room is spare at first
        cdef Product p = with_table(panel, rows)
        if is_first:
            list_rows(panel, rows)
            self.form.kernels.round_a(&p, &rounded)
        self.form.kernels.round_b(&p, &rounded)
        self.form.kernels.multiply(&p, &rounded)

    cdef void score(
        self, Index head, Index band, Index first, Index keys, Matrix queries, Matrix tile, char* room
    ) noexcept nogil:
        """Makes the tile of scores for `keys` keys from the `first`."""
        cdef Index count = self.band_size(band)
        if self.mask is not None:
            self.pack(corner(item_of(self.mask, head), 0, first), band, keys, transposed(tile))
        cdef Matrix key = corner(item_of(self.key, head), first, 0)
        self.multiply(key, queries, tile, keys, self.features, count, self.mask is not None, room)
        if self.causal:
            self.steps.hide(<float*>tile.data, keys, count, band * QUERIES - first)


@cython.final
cdef class Forward(Attention):
    """A task makes one band of one head."""

    cdef int run(self) except -1:
        cdef Index rows = self.features + self.outputs + KEYS
        return self.launch(self.heads * self.bands, self.threads(), rows * QUERY_PITCH * ITEM + self.room_bytes)

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index head = index // self.bands, band = self.bands - 1 - index % self.bands  # the longest first
        cdef Index lane, keys, first = 0, count = self.band_size(band)
        cdef Matrix queries = cut_rows(&scratch, self.features, QUERY_PITCH)
        cdef Matrix mixed = cut_rows(&scratch, self.outputs, QUERY_PITCH)
        cdef Matrix values, scores = cut_rows(&scratch, KEYS, QUERY_PITCH)
        cdef Running running
        self.pack_queries(head, band, queries, &running)
        for lane in range(QUERY_PITCH):
            running.peak[lane], running.total[lane] = -INFINITY, 0
        while first < self.keys_seen(band):
            keys, values = min(self.keys_seen(band) - first, KEYS), corner(item_of(self.value, head), first, 0)
            self.score(head, band, first, keys, queries, scores, scratch)
            self.steps.exponentiate(<float*>scores.data, keys, count, &running)
            if first:
                self.steps.scale(<float*>mixed.data, self.outputs, count, &running)
            self.multiply(transposed(values), scores, mixed, self.outputs, keys, count, first > 0, scratch)
            first += keys
        for lane in range(count):
            running.factor[lane] = 0 if running.total[lane] == 0 else 1 / running.total[lane]
        self.steps.scale(<float*>mixed.data, self.outputs, count, &running)
        self.unpack(transposed(mixed), band, self.outputs, item_of(self.result, head))
        self.unpack(as_columns(&running), band, 2, item_of(self.statistics, head))


@cython.final
cdef class Backward(Attention):
    """A task takes a share of one head's bands. Each share has gradients of its own for the keys and values."""

    cdef cnp.ndarray upstream, query_grad, key_grad, value_grad
    cdef Index shares

    cdef tuple run(self, upstream):
        self.shares = min(ceil_div(ENOUGH_TASKS, self.heads), ceil_div(self.bands, 4))  # by the shape alone
        self.upstream, self.query_grad = upstream, empty_in_order_of(self.query, self.features)
        self.key_grad, self.value_grad = self.sums_for(self.key), self.sums_for(self.value)
        cdef Index rows = 3 * (round_up(self.features, 16) + round_up(self.outputs, 16)) + 2 * KEYS
        self.launch(self.shares * self.heads, self.threads(), rows * QUERY_PITCH * ITEM + self.room_bytes)
        if self.shares > 1:
            return self.query_grad, self.key_grad.sum(0), self.value_grad.sum(0)
        return self.query_grad, self.key_grad, self.value_grad

    cdef cnp.ndarray sums_for(self, array):
        if self.shares > 1:
            return empty((self.shares, *array.shape), np.float32)
        return empty_in_order_of(array, array.shape[array.ndim - 1])

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Matrix key_grad = item_of(self.key_grad, index), value_grad = item_of(self.value_grad, index)
        cdef Index key, band = index // self.heads
        for key in range(self.keys):
            memset(corner(key_grad, key, 0).data, 0, self.features * ITEM)
            memset(corner(value_grad, key, 0).data, 0, self.outputs * ITEM)
        while band < self.bands:
            self.add_band(index % self.heads, band, key_grad, value_grad, scratch)
            band += self.shares

    cdef void add_band(self, Index head, Index band, Matrix key_grad, Matrix value_grad, char* scratch) noexcept nogil:
        cdef Index keys, first = 0, count = self.band_size(band), features = self.features, outputs = self.outputs
        cdef Matrix queries = cut_rows(&scratch, features, QUERY_PITCH)
        cdef Matrix query_grad = cut_rows(&scratch, features, QUERY_PITCH)
        cdef Matrix upstream = cut_rows(&scratch, outputs, QUERY_PITCH)
        cdef Matrix result = cut_rows(&scratch, outputs, QUERY_PITCH)
        cdef Matrix query_rows = cut_rows(&scratch, QUERY_PITCH, round_up(features, 16))
        cdef Matrix upstream_rows = cut_rows(&scratch, QUERY_PITCH, round_up(outputs, 16))
        cdef Matrix scores = cut_rows(&scratch, KEYS, QUERY_PITCH), slopes = cut_rows(&scratch, KEYS, QUERY_PITCH)
        cdef Matrix key = item_of(self.key, head), value = item_of(self.value, head)
        cdef Running running
        self.pack(item_of(self.query, head), band, features, query_rows)
        self.pack_queries(head, band, queries, &running)
        self.pack(item_of(self.upstream, head), band, outputs, upstream_rows)
        self.pack(item_of(self.upstream, head), band, outputs, transposed(upstream))
        self.pack(item_of(self.result, head), band, outputs, transposed(result))
        memset(&running, 0, sizeof(running))
        self.pack(item_of(self.statistics, head), band, 2, as_columns(&running))
        self.steps.dot(<float*>upstream.data, <float*>result.data, outputs, count, &running)
        while first < self.keys_seen(band):
            keys = min(self.keys_seen(band) - first, KEYS)
            self.score(head, band, first, keys, queries, scores, scratch)
            self.multiply(corner(value, first, 0), upstream, slopes, keys, outputs, count, False, scratch)
            self.steps.differentiate(<float*>scores.data, <float*>slopes.data, keys, count, &running, self.scale)
            self.multiply(scores, upstream_rows, corner(value_grad, first, 0), keys, count, outputs, True, scratch)
            self.multiply(slopes, query_rows, corner(key_grad, first, 0), keys, count, features, True, scratch)
            self.multiply(
                transposed(corner(key, first, 0)), slopes, query_grad, features, keys, count, first > 0, scratch
            )
            first += keys
        self.unpack(transposed(query_grad), band, features, item_of(self.query_grad, head))


cdef inline Matrix as_columns(Running* running) noexcept nogil:
    """The peak and the total, as (queries, 2)."""
    return Matrix(<char*>running.peak, ITEM, QUERY_PITCH * ITEM)


cdef with_adjacent_columns(cnp.ndarray array):
    return array if array.strides[array.ndim - 1] == ITEM else array.copy()


cdef cnp.ndarray empty_in_order_of(model, Index columns):
    """With the leading axes in the model's order of memory, so that heads split from rows can be joined again."""
    cdef int last = model.ndim - 1
    return empty_in_order((*model.shape[:last], columns), (*model.strides[:last], 1))


cdef bint suits(arrays) except -1:
    return all([each is None or each.dtype == np.float32 and each.flags.aligned and each.size for each in arrays])


def attention(query, key, value, mask, causal, scale):
    """(*heads, queries, features), (*heads, keys, features), (*heads, keys, outputs) and a mask to add, or None.

    Gives the result (*heads, queries, outputs), and each query's peak and total (*heads, queries, 2).
    """
    if not suits((query, key, value, mask)):
        return NotImplemented
    result, statistics = empty_in_order_of(query, value.shape[value.ndim - 1]), empty_in_order_of(query, 2)
    Forward(query, key, value, mask, causal, scale, result, statistics).run()
    return result, statistics


def attention_backward(g, query, key, value, mask, causal, scale, result, statistics, *, needs, overwrite):
    if 3 in needs or not suits((g, query, key, value, mask, result, statistics)):  # the mask's would be huge
        return NotImplemented
    return Backward(query, key, value, mask, causal, scale, result, statistics).run(g)


KERNELS = {"attention": attention, "attention_backward": attention_backward}
