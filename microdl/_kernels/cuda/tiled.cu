// Convolution as a tiled matrix product whose operands are gathered on the fly (implicit GEMM).
// A block computes a ROWS x COLUMNS tile of the result; the launcher defines both.
#define RESIDENT_BLOCKS (ROWS * COLUMNS > 4096 ? 1 : 2)  // on sm_90, the wide tile spills from 128 registers
#include "common.cuh"
#include "walk.cuh"

// Four adjacent channels, moved by one instruction. Each group of channels is padded with zeros to whole quads.
template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Four {
    T at[4];
};
using Quad = Four<Stored>;

constexpr int DEPTH = 16;                                    // of the slices that pass through shared memory
constexpr int SPAN = ROWS * COLUMNS > 16 * THREADS ? 2 : 1;  // a thread sums SPAN x SPAN squares of 4 x 4
constexpr int DOWN = ROWS / 4 / SPAN, ACROSS = COLUMNS / 4 / SPAN;
constexpr int LEFT_LOADS = ROWS / 64, RIGHT_LOADS = (COLUMNS + 63) / 64;  // quads that a thread fetches for a slice
static_assert(DOWN * ACROSS == THREADS && DEPTH * 64 == 4 * THREADS, "the threads must cover the tile and the slices");

// A slice of one operand, with LINES rows or columns. The spare quad spreads writes over the memory banks.
template <int LINES>
using Slice = Four<Real>[DEPTH][LINES / 4 + 1];

// Where a thread's i-th fetch lies in a slice. A quad runs along the depth if DEEP, and otherwise along the lines.
template <bool DEEP>
struct Fetch {
    __device__ static unsigned depth() { return DEEP ? threadIdx.x % 4 * 4 : threadIdx.x / 16; }
    __device__ static unsigned line(int i) { return (DEEP ? threadIdx.x / 4 : threadIdx.x % 16 * 4) + 64 * i; }

    template <int LINES>
    __device__ static void stash(Slice<LINES>& slice, const Quad* quads) {
#pragma unroll
        for (int i = 0; i < (LINES + 63) / 64; ++i) {
            if (line(i) >= LINES) continue;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                Real& cell = DEEP ? slice[depth() + j][line(i) / 4].at[line(i) % 4] : slice[depth()][line(i) / 4].at[j];
                cell = Real(quads[i].at[j]);
            }
        }
    }
};

// The block's tile of a product. `fetch(left, right)` reads this thread's quads of the next slice, and
// `store(row, column, sums)` is given four adjacent results.
template <bool DEEP, class Fetcher, class Storer>
__device__ __forceinline__ void multiply(unsigned slices, Fetcher fetch, Storer store) {
    __shared__ Slice<ROWS> lefts[2];
    __shared__ Slice<COLUMNS> rights[2];
    const unsigned down = threadIdx.x / ACROSS, across = threadIdx.x % ACROSS;
    Four<Real> sums[4 * SPAN][SPAN] = {};

    // Each round multiplies one slice while the next is on its way from global memory to the other buffer.
    for (unsigned next = 0; next <= slices; ++next) {
        Quad left[LEFT_LOADS] = {}, right[RIGHT_LOADS] = {};
        if (next < slices) fetch(left, right);
        if (next > 0) {
#pragma unroll
            for (int k = 0; k < DEPTH; ++k) {
                Four<Real> a[SPAN], b[SPAN];
#pragma unroll
                for (int s = 0; s < SPAN; ++s) {
                    a[s] = lefts[(next - 1) % 2][k][down + s * DOWN];
                    b[s] = rights[(next - 1) % 2][k][across + s * ACROSS];
                }
#pragma unroll
                for (int i = 0; i < 4 * SPAN; ++i)
#pragma unroll
                    for (int j = 0; j < 4 * SPAN; ++j)
                        sums[i][j / 4].at[j % 4] += a[i / 4].at[i % 4] * b[j / 4].at[j % 4];
            }
        }
        Fetch<DEEP>::template stash<ROWS>(lefts[next % 2], left);
        Fetch<DEEP>::template stash<COLUMNS>(rights[next % 2], right);
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 4 * SPAN; ++i)
#pragma unroll
        for (int s = 0; s < SPAN; ++s) store(4 * (down + i / 4 * DOWN) + i % 4, 4 * (across + s * ACROSS), sums[i][s]);
}

// The forward pass, or with `backward` the input gradient. Rows are pixels, columns are outputs, and the depth is
// (tap, input). Blocks are numbered by (phase, group, tile of rows, tile of columns).
//   x (pixels, groups, quads)   weight (groups, outputs, taps, quads)   y (pixels, groups, outputs)
KERNEL correlate(const Quad* x, const Quad* weight, OPTIONAL const Stored* bias, Stored* y, Conv conv, bool backward,
                 int row_tiles) {
    using Where = Fetch<true>;
    __shared__ Walk walks[3];
    const unsigned outputs = conv.outputs, quads = ceil_div<unsigned>(conv.inputs, 4);
    unsigned block = blockIdx.x;
    const unsigned left_column = take_digit(block, ceil_div<unsigned>(outputs, COLUMNS)) * COLUMNS;
    const unsigned top_row = take_digit(block, row_tiles) * ROWS, group = take_digit(block, conv.groups);
    plan_walks(walks, conv, backward, block);

    const unsigned rows = conv.batch * walks[0].count * walks[1].count * walks[2].count;
    const unsigned columns = min(outputs - left_column, unsigned(COLUMNS));
    const unsigned left_channel = group * outputs + left_column;
    const unsigned taps = walks[0].taps * walks[1].taps * walks[2].taps;
    const unsigned all_taps = walks[0].kernel * walks[1].kernel * walks[2].kernel;

    // Registers are scarce, so what is known of each row and column waits in shared memory.
    __shared__ Point pixels[ROWS];
    __shared__ Stored* destinations[ROWS];  // null past the last row
    __shared__ Real shifts[COLUMNS];
    if (const unsigned line = threadIdx.x; line < ROWS) {
        pixels[line] = unravel(top_row + line, walks[0].count, walks[1].count, walks[2].count);
        const Index at = destination_of(walks, pixels[line]) * conv.groups * outputs + left_channel;
        destinations[line] = top_row + line < rows ? y + at : nullptr;
        if (line < COLUMNS) shifts[line] = bias && line < columns ? Real(bias[left_channel + line]) : 0;
    }
    __syncthreads();

    // Addresses are worked out only on coming to a new tap. Null stands for zeros.
    const Quad *sources[LEFT_LOADS], *filters[RIGHT_LOADS];
    unsigned tap_number = 0, quad = Where::depth() / 4;
    auto seek = [&] {
        tap_number += quad / quads;
        quad %= quads;
        const bool more = tap_number < taps;
        const Point tap = more ? unravel(tap_number, walks[0].taps, walks[1].taps, walks[2].taps) : Point{};
#pragma unroll
        for (int i = 0; i < LEFT_LOADS; ++i) {
            const unsigned row = Where::line(i);
            const Index pixel = more && destinations[row] ? source_of(walks, pixels[row], tap) : -1;
            sources[i] = pixel < 0 ? nullptr : x + (pixel * conv.groups + group) * quads;
        }
#pragma unroll
        for (int i = 0; i < RIGHT_LOADS; ++i) {
            const Index filter = Index(left_channel + Where::line(i)) * all_taps + weight_of(walks, tap);
            filters[i] = more && Where::line(i) < columns ? weight + filter * quads : nullptr;
        }
    };
    auto fetch = [&](Quad* left, Quad* right) {
        if (quad >= quads) seek();
#pragma unroll
        for (int i = 0; i < LEFT_LOADS; ++i)
            if (sources[i]) left[i] = sources[i][quad];
#pragma unroll
        for (int i = 0; i < RIGHT_LOADS; ++i)
            if (filters[i]) right[i] = filters[i][quad];
        quad += DEPTH / 4;
    };
    auto store = [&](unsigned row, unsigned column, Four<Real> sums) {
        if (!destinations[row] || column >= columns) return;
        Quad result;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            result.at[j] = Stored(sums.at[j] + shifts[column + j]);
            if (outputs % 4 && column + j < columns) destinations[row][column + j] = result.at[j];
        }
        if (outputs % 4 == 0) *reinterpret_cast<Quad*>(destinations[row] + column) = result;
    };
    seek();
    multiply<true>(ceil_div<unsigned>(taps * quads, DEPTH / 4), fetch, store);
}

// Partial sums of the weight gradient, each over `span` pixels. Rows are (tap, input), columns are outputs, and the
// depth is pixels. Blocks are numbered by (split, group, tile of rows, tile of columns).
//   x, grad (pixels, groups, quads)   partials (splits, taps, 4 * quads, groups, outputs)
KERNEL weight_partials(const Quad* x, const Quad* grad, Real* partials, Conv conv, int span) {
    using Where = Fetch<false>;
    const Walk walks[3] = {forward_walk(conv.axes[0]), forward_walk(conv.axes[1]), forward_walk(conv.axes[2])};
    const unsigned outputs = conv.outputs, grad_quads = ceil_div(outputs, 4u);
    const unsigned quads = ceil_div<unsigned>(conv.inputs, 4);
    const unsigned rows = walks[0].taps * walks[1].taps * walks[2].taps * 4 * quads;
    unsigned split = blockIdx.x;
    const unsigned left_column = take_digit(split, ceil_div<unsigned>(outputs, COLUMNS)) * COLUMNS;
    const unsigned top_row = take_digit(split, ceil_div<unsigned>(rows, ROWS)) * ROWS;
    const unsigned group = take_digit(split, conv.groups), start = split * span;
    const unsigned stop = min(start + span, conv.batch * walks[0].count * walks[1].count * walks[2].count);

    Point taps[LEFT_LOADS];  // `outer` is not 0 past the last row
    unsigned own_quads[LEFT_LOADS], number = start + Where::depth();
#pragma unroll
    for (int i = 0; i < LEFT_LOADS; ++i) {
        unsigned tap = (top_row + Where::line(i)) / 4;
        own_quads[i] = take_digit(tap, quads);
        taps[i] = unravel(tap, walks[0].taps, walks[1].taps, walks[2].taps);
    }
    auto fetch = [&](Quad* left, Quad* right) {
        if (number >= stop) return;
        const Point output = unravel(number, walks[0].count, walks[1].count, walks[2].count);
#pragma unroll
        for (int i = 0; i < LEFT_LOADS; ++i) {
            const Index pixel = taps[i].outer ? -1 : source_of(walks, output, taps[i]);
            if (pixel >= 0) left[i] = x[(pixel * conv.groups + group) * quads + own_quads[i]];
        }
#pragma unroll
        for (int i = 0; i < RIGHT_LOADS; ++i) {
            const unsigned column = left_column + Where::line(i);
            if (Where::line(i) < COLUMNS && column < outputs)
                right[i] = grad[(Index(number) * conv.groups + group) * grad_quads + column / 4];
        }
        number += DEPTH;
    };
    auto store = [&](unsigned row, unsigned column, Four<Real> sums) {
        row += top_row, column += left_column;
        const Index at = ((Index(split) * rows + row) * conv.groups + group) * outputs + column;
#pragma unroll
        for (int j = 0; j < 4; ++j)
            if (row < rows && column + j < outputs) partials[at + j] = sums.at[j];
    };
    multiply<false>(ceil_div<unsigned>(stop - start, DEPTH), fetch, store);
}
