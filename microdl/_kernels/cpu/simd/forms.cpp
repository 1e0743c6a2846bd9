#if !defined(__clang__)
#pragma GCC optimize("no-ivopts", "no-tree-slsr", "no-tree-pre")  // or the sums are copied from register to register
#endif
#include "integers.h"
#include "pieces.h"

// Older toolchains know neither AMX nor VNNI on 32 bytes.
#define IS_RECENT (__GNUC__ >= 11 || __clang_major__ >= 13)

namespace ISA {

constexpr Forms forms = {
    INTEGERS<false>,
#if IS_RECENT && defined(__AVX2__)
    INTEGERS<true>,
#else
    {},
#endif
#if IS_RECENT && defined(__AVX512F__)
    {PIECES<Tiles, 1>, PIECES<Tiles, 2>, PIECES<Tiles, 3>},
#else
    {},
#endif
    {PIECES<ModelTiles, 1>, PIECES<ModelTiles, 2>, PIECES<ModelTiles, 3>},
};

}  // namespace ISA
