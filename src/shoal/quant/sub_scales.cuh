// A block's d, and its small integer for every GROUP weights. sub_scales.py gives their layout.
// The lanes of a row load the same words, which costs fewer instructions than passing them round.
#pragma once
#include <tiles.cuh>

// Float16 pairs that hold the same number twice.
constexpr word ONE = powers(0, 0), TWO = powers(1, 1);
constexpr word MINUS_1056 = 0xE420E420, MINUS_2047 = 0xE7FFE7FF;

// (1024 + n) -> 2n + 1, and -> n - 32.
DEVICE word as_odd(word integers) { return fma2(integers, TWO, MINUS_2047); }
DEVICE word as_signed(word integers) { return fma2(integers, ONE, MINUS_1056); }

template <int BITS, int GROUP, int CHUNKS>
struct SubScales {
    static constexpr int OWNERS = 256 / GROUP, WORDS = OWNERS * BITS / 2 + 8;
    uint2 low;
    word high, d;

    DEVICE void load(const word* at, word first) {
        word own = lane() / (32 / OWNERS);
        if (CHUNKS == 4) low = stream2(at + 2 * own);
        else low.x = stream1(at + 2 * own + first / 2);
        if (BITS == 6) high = stream1(at + 2 * OWNERS + own);
        d = stream1(at + WORDS - 8 + lane_g());
    }

    // 1024 plus the lane's integers in the top row and the bottom, as a pair of float16s.
    DEVICE word integers(word chunk, int s) const {
        word above = BITS == 6 ? (high >> (4 * chunk + 2 * s) << 4 & 0x00300030) | MAGIC : MAGIC;
        word both = part(low, CHUNKS == 4 ? chunk / 2 : 0) >> (chunk % 2 * 8 + 4 * s);
        return and_or(both, 0x000F000F, above);
    }
};
