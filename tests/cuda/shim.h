// Just enough of CUDA to run the kernels' own source on the CPU: a block at a time, with a fiber for each thread.
//
// Each thread runs as far as the next barrier before another starts, in rising and falling order by turns, so a
// missing barrier gives a wrong result. Blocks take both orders too. It cannot show races between blocks, the hardware's
// rounding, or speed.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static

static struct {
    unsigned x;
} threadIdx, blockIdx, gridDim;

template <class T>
T min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
T atomicCAS(T* address, T expected, T value) {
    return std::exchange(*address, *address == expected ? value : *address);
}

static unsigned atomicInc(unsigned* address, unsigned last) {
    return std::exchange(*address, *address >= last ? 0 : *address + 1);
}

static void __threadfence() {}

// In place of cuda_fp16.h and cuda_bf16.h.
using __half = _Float16;

struct __nv_bfloat16 {
    unsigned short bits;

    __nv_bfloat16() = default;
    explicit __nv_bfloat16(float value) {
        unsigned wide;
        memcpy(&wide, &value, 4);
        bits = value != value ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    }
    explicit operator float() const {
        const unsigned wide = unsigned(bits) << 16;
        float value;
        memcpy(&value, &wide, 4);
        return value;
    }
};

namespace shim {

constexpr unsigned FIBERS = 256, STACK_BYTES = 32 << 10;
using Place = void* [5];  // for __builtin_setjmp which, unlike swapcontext, makes no system call

static Place scheduler, places[FIBERS];
static bool finished[FIBERS];
static char stacks[FIBERS][STACK_BYTES];
static void (*body)(void**);
static void** arguments;

#define SWITCHES __attribute__((noipa, no_sanitize("address", "undefined")))

SWITCHES static void jump(Place to) { __builtin_longjmp(to, 1); }

SWITCHES static void transfer(Place from, Place to) {
    if (!__builtin_setjmp(from)) jump(to);
}

static void yield() { transfer(places[threadIdx.x], scheduler); }

static void fiber() {
    for (;;) {
        yield();
        body(arguments);
        finished[threadIdx.x] = true;
    }
}

SWITCHES static void start_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[threadIdx.x], context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// False if some threads of a block returned while others waited at a barrier.
static bool run(void (*kernel)(void**), unsigned blocks, void** pointers) {
    static bool started;
    static unsigned turns, launches;
    for (threadIdx.x = 0; !started && threadIdx.x < FIBERS; ++threadIdx.x) start_fiber();
    started = true, body = kernel, arguments = pointers, gridDim.x = blocks, ++launches;
    for (unsigned block = 0; block < blocks; ++block) {
        blockIdx.x = launches % 2 ? block : blocks - 1 - block;
        memset(finished, 0, sizeof finished);
        for (unsigned done = 0; done < FIBERS; ++turns) {
            for (unsigned i = 0; i < FIBERS; ++i) {
                threadIdx.x = turns % 2 ? i : FIBERS - 1 - i;
                transfer(scheduler, places[threadIdx.x]);
                done += finished[threadIdx.x];
            }
            if (done % FIBERS) return started = false;
        }
    }
    return true;
}

// As the driver does, take each argument from its address, at the width that the kernel declares.
template <class... Parameters, size_t... PLACES>
void unpack(void (*kernel)(Parameters...), void** pointers, std::index_sequence<PLACES...>) {
    kernel(*static_cast<Parameters*>(pointers[PLACES])...);
}

// 0, or 1 for a broken barrier, or 2 for arguments whose widths, which end with a 0, are not the parameters'.
template <auto KERNEL, class... Parameters>
int launch(void (*)(Parameters...), unsigned blocks, void** pointers, const size_t* widths) {
    const size_t declared[] = {sizeof(Parameters)..., 0};
    for (size_t width : declared)
        if (*widths++ != width) return 2;
    return !run([](void** each) { unpack(KERNEL, each, std::index_sequence_for<Parameters...>()); }, blocks, pointers);
}

}  // namespace shim

static void __syncthreads() { shim::yield(); }

// Stricter than the real one: the whole block must call it, not just the warp.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
    static T values[shim::FIBERS];
    if (mask != 0xFFFFFFFF || bits >= 32) __builtin_trap();
    values[threadIdx.x] = value;
    shim::yield();
    value = values[threadIdx.x ^ bits];
    shim::yield();
    return value;
}

#define EXPORT(kernel)                                                                 \
    extern "C" int launch_##kernel(unsigned blocks, void** pointers, size_t* widths) { \
        return shim::launch<kernel>(kernel, blocks, pointers, widths);                 \
    }
