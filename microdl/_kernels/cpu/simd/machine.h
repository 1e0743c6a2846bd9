// What the runtime needs to know about the processor itself.
#pragma once
#include <unistd.h>

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>

// How many of (baseline, avx2, avx512, amx) this CPU and its operating system support.
static inline int count_instruction_sets() {
    unsigned unused, features = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(features & bit_F16C)) return 1;
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    const bool amx = avx512 && (features >> 22 & 1) && (features >> 24 & 1);  // its bfloat16 products, and its tiles
    return amx ? 4 : avx512 || EMULATE_AVX512 ? 3 : 2;
}
#else
static inline int count_instruction_sets() { return 1; }
#endif

// Without the system's leave, which it may refuse, an instruction of the matrix unit ends the process.
#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
static inline bool ask_for_tiles() {
    constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#else
static inline bool ask_for_tiles() { return false; }
#endif

// The size of a core's first-level data cache. No processor that matters has less than 32 KiB.
static inline long count_near_bytes() {
#if defined(_SC_LEVEL1_DCACHE_SIZE)
    if (const long bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE); bytes > 32 << 10) return bytes;
#endif
    return 32 << 10;
}

// The calling thread's floating-point mode, and the bits in it that treat denormals as zero.
#if defined(__x86_64__)
#include <xmmintrin.h>
constexpr uint64_t FLUSH_DENORMALS = 0x8040;
static inline uint64_t get_float_mode() { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t FLUSH_DENORMALS = 1 << 24;
static inline uint64_t get_float_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t FLUSH_DENORMALS = 0;
static inline uint64_t get_float_mode() { return 0; }
static inline void set_float_mode(uint64_t) {}
#endif

// Adds one to a count that threads share, and returns what it was. A count at its limit is only read, which is cheaper.
static inline int64_t count_up(int64_t* count, int64_t limit) {
    return __atomic_load_n(count, __ATOMIC_RELAXED) >= limit ? limit : __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
}

// Raises a maximum that threads share.
static inline void raise_to(float* largest, float value) {
    float seen;
    __atomic_load(largest, &seen, __ATOMIC_RELAXED);
    while (seen < value && !__atomic_compare_exchange(largest, &seen, &value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

#if defined(_OPENMP)
#include <omp.h>
constexpr bool HAS_OPENMP = true;
// The CPUs that OpenMP binds its threads to, or 0 if it leaves them free. Places may overlap.
static inline int count_bound_processors() {
    int count = 0;
    for (int place = 0; place < omp_get_num_places(); place++) count += omp_get_place_num_procs(place);
    return count < omp_get_num_procs() ? count : omp_get_num_procs();
}
#else
constexpr bool HAS_OPENMP = false;
static inline int count_bound_processors() { return 0; }
#endif
