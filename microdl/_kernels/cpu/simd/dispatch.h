// How Cython reaches code that is compiled once for each instruction set.
//
// A header declares a struct of function pointers and `DECLARE_KERNELS(Table, name)`. Its .cpp file defines
// `const Table name = {...}` inside `namespace ISA`, and Cython calls `name(isa())` to get the table in use.
// Keep that initialiser constant: anything else would run at load time, on a CPU that may lack the instructions.
#pragma once
#include <cstddef>

using Index = std::ptrdiff_t;

#if defined(__x86_64__)
#define DECLARE_KERNELS(Table, name)                                              \
    namespace baseline { extern const Table name; }                               \
    namespace avx2 { extern const Table name; }                                   \
    namespace avx512 { extern const Table name; }                                 \
    static inline const Table* name(int isa) {                                    \
        return isa == 2 ? &avx512::name : isa == 1 ? &avx2::name : &baseline::name; \
    }
#else
#define DECLARE_KERNELS(Table, name)                \
    namespace baseline { extern const Table name; } \
    static inline const Table* name(int) { return &baseline::name; }
#endif
