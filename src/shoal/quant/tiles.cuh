// What the encodings share on their way from a band of 16 weight rows to tensor-core operands.
//
// An encoding is a struct that loads CHUNKS chunks of 64 columns, and unpacks 32 columns at a time.
// Lane 4g + t gets columns 8t to 8t + 7 of those, in rows g ("top") and g + 8 ("bottom"). Each lane
// loads the scales of the tile's chunk t, and passes them to the three other lanes of its row.
// tiles.py gives the layout in memory.
//
// No integer is ever converted to a float. Masked out of its word, an integer q already reads as
// the subnormal float16 q / 2**24, so one FMA on a pair of them makes two weights. To keep those
// from being subnormal too, the scales are multiplied by as large a power of two as float16 allows.
// The caller undoes all this by multiplying its sums by `unit`. With r = headroom + RAISED:
//
//             q is times     scale is times   min and weight are times
//   top       2**-24         2**r             2**(r - 24)
//   bottom    2**(SHIFT-24)  2**r             2**(r + SHIFT - 24)
#pragma once
#include <warp.cuh>

constexpr int TILES = (COLUMNS + 255) / 256;

struct Matrix {
    const word* bands;
    int headroom;  // every block scale of the matrix, times 2**headroom, is under 1
};

// The pair of float16s (2**low, 2**high).
DEVICE constexpr word powers(int low, int high) { return (low + 15) << 10 | (high + 15) << 26; }
// MAGIC is the pair (1024, 1024). Or-ing an integer under 1024 into it adds that integer.
constexpr word NEGATIVE = 0x8000, NEGATIVE_HIGH = NEGATIVE << 16, MAGIC = powers(10, 10);

DEVICE word mul2(word a, word b) { return fma2(a, b, NEGATIVE | NEGATIVE_HIGH); }
// The value that was loaded for a chunk, from the lane of this row that loaded it.
DEVICE word borrow(word v, int chunk) { return __shfl_sync(ALL_LANES, v, chunk, 4); }

// A lane's 16 weights as float16, by pair of columns and by row.
struct Halves {
    word a[2][4];
    DEVICE word& at(int pair, int row) { return a[pair / 2][pair % 2 * 2 + row]; }
    DEVICE float2 values(int pair, int row) { return widen(at(pair, row)); }
    template <class Sums>
    DEVICE void multiply(Sums& acc, uint4 x) const {
        mma_float16(acc, a[0], x.x, x.y);
        mma_float16(acc, a[1], x.z, x.w);
    }
};

// The same as TF32, which holds both bfloat16 and float16 exactly.
struct Floats {
    word a[4][4];
    DEVICE float2 values(int pair, int row) {
        return {__uint_as_float(a[pair][row]), __uint_as_float(a[pair][2 + row])};
    }
    DEVICE void multiply(float (&acc)[4], uint4 x) const {
        UNROLLED for (int pair = 0; pair < 4; pair++) mma_tf32(acc, a[pair], widen(part(x, pair)));
    }
};

// The base of an encoding whose codebook, if it has one, needs no memory. See codebooks.cuh.
struct NoCodebook {
    static DEVICE void fetch_codebook() {}
    static DEVICE void await_codebook() {}
};

// The base of the quantised encodings, whose tiles have WORDS words. It can load the low 4 bits.
// Scales are multiplied by 2**(headroom + RAISED). The bottom row's integers lie SHIFT bits up.
template <int WORDS, int RAISED, int SHIFT, int CHUNKS>
struct Tiled : NoCodebook {
    static constexpr int BAND_WORDS = TILES * WORDS;
    uint4 q[CHUNKS];
    word first;  // the first chunk's number within its tile

    DEVICE const word* find_tile(const word* band, word chunk) {
        const word* tile = band + chunk / 4 * WORDS;
        first = CHUNKS == 4 ? 0 : chunk % 4;
        return tile;
    }

    DEVICE const word* load_levels(const word* band, word chunk) {
        const word* tile = find_tile(band, chunk);
        UNROLLED for (int c = 0; c < CHUNKS; c++)
            q[c] = stream4(tile + 4 * lane() + 128 * first + 128 * c);
        return tile;
    }

    static DEVICE void prefetch_tile(const word* band, word chunk) {
        UNROLLED for (int line = 0; line < WORDS; line += 1024)
            if (line + 32 * lane() < WORDS) prefetch(band + chunk / 4 * WORDS + 32 * lane() + line);
    }

    static DEVICE float unit(int headroom, int row) {
        return __uint_as_float((127 + 24 - RAISED - headroom - row * SHIFT) << 23) *
               (float)WEIGHT_SCALE;
    }

    // Float16 sums need a row's weights raised by 2 to this power, or small inputs would underflow.
    // The largest that the matrix can hold are then between 1 and 16.
    static DEVICE constexpr int lift(int row) { return 6 - row * SHIFT; }

    static DEVICE word raised(word d, int headroom, word more) {
        return mul2(mul2(d, powers(headroom, headroom)), more);
    }

    DEVICE word nibbles(int c, int s, int pair) const {
        return part(q[c], 2 * s + pair / 2) >> pair % 2 * 8;
    }
};

// A lane's word for each chunk, from an array of them that is laid out [g t c].
template <int CHUNKS>
struct ChunkWords {
    uint4 words;

    DEVICE void load(const word* at, word first) {
        if (CHUNKS == 4) words = stream4(at + 4 * lane());
        else words.x = stream1(at + 4 * lane() + first);
    }

    DEVICE word operator[](int c) const { return part(words, c); }
};

// Moves bits up, or down if `by` is negative.
DEVICE word shifted(word v, int by) { return by < 0 ? v >> -by : v << by; }

// Weights that are a scale times (q - 2**MIDDLE). `scales` are the top row's and the bottom's.
template <int MIDDLE, int SHIFT>
struct Centred {
    uint2 scale, offset;

    DEVICE Centred(word scales) : scale(spread(scales)) {
        constexpr word MIDDLES = 1 << MIDDLE | 1 << (MIDDLE + SHIFT + 16);  // subnormal, as q is
        offset = spread(mul2(scales, MIDDLES | NEGATIVE | NEGATIVE_HIGH));
    }

    DEVICE void put(Halves& w, int pair, word top, word bottom) const {
        w.at(pair, 0) = fma2(top, scale.x, offset.x);
        w.at(pair, 1) = fma2(bottom, scale.y, offset.y);
    }

    // Four columns of a row, from a word whose byte 2e + p is q.
    DEVICE void put_bytes(Halves& w, int j, int row, word q) const {
        w.at(2 * j, row) = fma2(q & 0x00FF00FF, part(scale, row), part(offset, row));
        w.at(2 * j + 1, row) = fma2(__byte_perm(q, 0, 0x4341), part(scale, row), part(offset, row));
    }
};
