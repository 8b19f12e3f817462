// Activations on their way into a product: see Operand in batch.py.
#pragma once
#include <warp.cuh>

constexpr float OUTLIER_FROM = 0x1p15f, OUTLIER_SCALE = 0x1p29f;

struct Operand {
    half* planes;
    int* outliers;
    float* squares;

    // Writes 1, 4 or 8 values at `at` in a row's plane 0, and `width` further on in its plane 1.
    template <int COUNT>
    DEVICE void store(word at, word width, const float (&values)[COUNT]) const {
        float peak = 0;
        UNROLLED for (float v : values) peak = fmaxf(peak, fabsf(v));
        uint4 large = {}, rest = packed(values, [](float v) { return v; });
        if (peak >= OUTLIER_FROM) {
            *outliers = 1;
            large = packed(values, [](float v) {
                return fabsf(v) >= OUTLIER_FROM ? v / OUTLIER_SCALE : 0;
            });
            rest = packed(values, [](float v) { return fabsf(v) >= OUTLIER_FROM ? 0 : v; });
        }
        half* to = planes + at;
        if (COUNT == 1) to[0] = large.x, to[width] = rest.x;
        if (COUNT == 4) *(uint2*)to = {large.x, large.y}, *(uint2*)(to + width) = {rest.x, rest.y};
        if (COUNT == 8) *(uint4*)to = large, *(uint4*)(to + width) = rest;
    }

    template <int COUNT, class Map>
    static DEVICE uint4 packed(const float (&values)[COUNT], Map map) {
        auto pair = [&](int i) {
            return as_float16s(map(values[i % COUNT]), map(values[(i + 1) % COUNT]));
        };
        return {pair(0), pair(2), pair(4), pair(6)};
    }
};
