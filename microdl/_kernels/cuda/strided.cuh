// Where an element lies in each of several arrays of any strides. The launcher orders and merges the axes.

constexpr int MOST_AXES = 6, OPERANDS = 3;

struct Offsets {
    Index at[OPERANDS];
};

struct Strided {
    Index rank;
    struct {
        Index size, steps[OPERANDS];
    } axes[MOST_AXES];  // from the innermost

    // Arrays that are dense in one order have one axis, and need no division.
    __device__ Offsets locate(Index number) const {
        Offsets offsets = {};
#pragma unroll
        for (int a = 0; a < MOST_AXES; ++a) {
            if (a >= rank) break;
            const Index outer = a + 1 < rank ? number / axes[a].size : 0, digit = number - outer * axes[a].size;
#pragma unroll
            for (int i = 0; i < OPERANDS; ++i) offsets.at[i] += digit * axes[a].steps[i];
            number = outer;
        }
        return offsets;
    }
};
