// Prefetches stretches of memory one after another, a little with each turn of a micro-kernel's loop. In bursts, the
// prefetches would fill the queue of misses and hold the arithmetic up.
#pragma once
#include "product.h"
#include "vector.h"

namespace ISA {

struct Trickle {
    Prefetch& list;
    const char *next, *end;
    Index pace;

    // `work` is the multiply-adds of vectors from one `fetch` to the next.
    INLINE Trickle(Prefetch& list, int work) : list(list), pace(min<Index>(list.pace * work / 64 + 1, 64)) {
        find_stretch();
    }
    INLINE ~Trickle() {
        if (pace) list.ahead->next = next;
    }
    INLINE void find_stretch() {
        if (list.ahead < list.stop) next = list.ahead->next, end = list.ahead->end;
        else next = (const char*)&list, end = next + 1, pace = 0;  // it rests on something that is in the cache
    }
    INLINE void fetch() { __builtin_prefetch(next, 0, 2), next += pace; }
    INLINE void end_turn() {
        if (__builtin_expect_with_probability(next >= end, 0, 0.99))
            __builtin_prefetch(end - 1, 0, 2), list.ahead++, find_stretch();
    }
};

}  // namespace ISA
