// One launch for a whole list of arrays. For `update_each`, the launcher defines STATEMENTS: see lists.py.
#include "common.cuh"

#ifndef STATEMENTS
#define STATEMENTS
#endif

constexpr int CHUNK = 4 * THREADS;  // elements for each block

// A row of the table: dense arrays of `size` elements, which the blocks from `first_block` on share.
struct Entry {
    Index first_block, size;
    void* arrays[6];
    double numbers[16];
};

// Call body(entry, at) for each of this thread's elements.
template <class Body>
__device__ inline void each_element(const Entry* table, int entries, Body body) {
    int low = 0;
    for (int high = entries; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (table[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    __shared__ Entry entry;  // where stores to the arrays cannot alias it
    if (threadIdx.x == 0) entry = table[low];
    __syncthreads();
    const Index start = (blockIdx.x - entry.first_block) * CHUNK, stop = min(start + CHUNK, entry.size);
    for (Index at = start + threadIdx.x; at < stop; at += THREADS) body(entry, at);
}

#define ELEMENT(Type, place) static_cast<Type*>(entry.arrays[place])[at]
#define NUMBER(place) Real(entry.numbers[place])

__device__ inline Real maximum(Real x, Real y) { return x > y || x != x ? x : y; }

// An optimizer's step, unless there is a `loss` and it is not finite.
KERNEL update_each(const Entry* table, int entries, OPTIONAL const double* loss) {
    if (loss && !isfinite(*loss)) return;
    each_element(table, entries, []([[maybe_unused]] const Entry& entry, [[maybe_unused]] Index at) { STATEMENTS });
}

// Copy the second array, or zeros if that is null, to the first; but not if there is a `loss` and it is finite.
// The first number is the bytes in an element, 1 or 4.
KERNEL copy_each(const Entry* table, int entries, OPTIONAL const double* loss) {
    if (loss && isfinite(*loss)) return;
    each_element(table, entries, [](const Entry& entry, Index at) {
        if (entry.numbers[0] == 4) ELEMENT(unsigned, 0) = entry.arrays[1] ? ELEMENT(unsigned, 1) : 0;
        else ELEMENT(Byte, 0) = entry.arrays[1] ? ELEMENT(Byte, 1) : 0;
    });
}
