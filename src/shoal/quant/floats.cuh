// F16, BF16 and F32. They are not tiled: a band is 16 plain rows, without padding.
#pragma once
#include <tiles.cuh>

template <int BYTES, int CHUNKS>
struct Rows : NoCodebook {
    static constexpr int BAND_WORDS = 4 * COLUMNS * BYTES;
    uint4 v[2 * CHUNKS][2][BYTES / 2];

    DEVICE void load(const word* band, word chunk) {
        const word* own = band + (lane_g() * COLUMNS + 64 * chunk + 8 * lane_t()) * BYTES / 4;
        UNROLLED for (int i = 0; i < 2 * CHUNKS; i++) {
            bool present =
                COLUMNS % (64 * CHUNKS) == 0 || 64 * chunk + 32 * i + 8 * lane_t() < COLUMNS;
            UNROLLED for (int row = 0; row < 2; row++)
                UNROLLED for (int j = 0; j < BYTES / 2; j++) {
                    const word* at = own + (2 * row * COLUMNS + 8 * i) * BYTES + 4 * j;
                    v[i][row][j] = present ? stream4(at) : uint4{};
                }
        }
    }

    static DEVICE void prefetch_tile(const word* band, word chunk) {
        UNROLLED for (word line = 0; line < 2 * BYTES; line += 2) {
            word column = 64 * chunk + (line + lane() % 2) * 128 / BYTES;
            if (COLUMNS % 256 == 0 || column < COLUMNS)
                prefetch(band + (lane() / 2 * COLUMNS + column) * BYTES / 4);
        }
    }

    static DEVICE float unit(int, int) { return WEIGHT_SCALE; }
    static DEVICE constexpr int lift(int) { return 0; }

    DEVICE word at(int c, int s, int row, int i) const {
        return part(v[2 * c + s][row][i / 4], i % 4);
    }
};

template <int CHUNKS>
struct F16 : Rows<2, CHUNKS> {
    DEVICE Halves unpack(int c, int s, int) const {
        Halves w;
        UNROLLED for (int i = 0; i < 8; i++) w.at(i / 2, i % 2) = this->at(c, s, i % 2, i / 2);
        return w;
    }
};

// BF16 weights that fit float16 once multiplied by 2**headroom, which doubles the rate of the MMAs.
template <int CHUNKS>
struct NARROW_BF16 : Rows<2, CHUNKS> {
    static DEVICE float unit(int headroom, int) {
        return __uint_as_float((127 - headroom) << 23) * (float)WEIGHT_SCALE;
    }

    // The factor also trades bfloat16's exponent bias for float16's, which clears the exponent's
    // top 3 bits. Adding 7 times all but the signs then moves those bits up by 3.
    DEVICE Halves unpack(int c, int s, int headroom) const {
        word factor = (15 + headroom) * 0x00800080;
        Halves w;
        UNROLLED for (int i = 0; i < 8; i++) {
            word pair = mul2_bfloat16(this->at(c, s, i % 2, i / 2), factor);
            w.at(i / 2, i % 2) = pair + 7 * (pair & 0x7FFF7FFF);
        }
        return w;
    }
};

// Types whose values may overflow float16, and so are multiplied as TF32.
template <int BYTES, int CHUNKS>
struct WideRange : Rows<BYTES, CHUNKS> {
    DEVICE Floats unpack(int c, int s, int) const {
        Floats w;
        UNROLLED for (int column = 0; column < 8; column++)
            UNROLLED for (int row = 0; row < 2; row++) {
                word v = this->at(c, s, row, column * BYTES / 4);
                if (BYTES == 2) v = column % 2 ? v & 0xFFFF0000 : v << 16;
                w.a[column / 2][column % 2 * 2 + row] = v;
            }
        return w;
    }
};

template <int CHUNKS>
using F32 = WideRange<4, CHUNKS>;
template <int CHUNKS>
using BF16 = WideRange<2, CHUNKS>;
