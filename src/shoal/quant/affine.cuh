// Q4_1, Q5_0 and Q5_1. affine.py gives their formulas and layouts.
#pragma once
#include <tiles.cuh>

template <int BITS, bool HAS_M, int CHUNKS>
struct Affine : Tiled<128 * BITS + 64 * HAS_M + 64, 15, 4, CHUNKS> {
    ChunkWords<CHUNKS> fifths;
    uint2 d, m;

    DEVICE void load(const word* band, word chunk) {
        const word* tile = this->load_levels(band, chunk);
        const word* own = tile + 128 * BITS + 16 * lane_t() + 2 * lane_g();
        if (BITS == 5) fifths.load(tile + 512, this->first);
        if (HAS_M) m = stream2(own);
        d = stream2(own + 64 * HAS_M);
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        word chunk = this->first + c;
        Centred<4, 4> line(borrow(this->raised(part(d, s), headroom, powers(15, 15)), chunk));
        if (HAS_M)
            line.offset = spread(borrow(this->raised(part(m, s), headroom, powers(-9, -5)), chunk));
        Halves w;
        UNROLLED for (int pair = 0; pair < 4; pair++) {
            word q = this->nibbles(c, s, pair), top = q & 0x000F000F, bottom = q & 0x00F000F0;
            if (BITS == 5) {
                top = and_or(shifted(fifths[c], 4 - 8 * s - 2 * pair), 0x00100010, top);
                bottom = and_or(shifted(fifths[c], 7 - 8 * s - 2 * pair), 0x01000100, bottom);
            }
            line.put(w, pair, top, bottom);
        }
        return w;
    }
};

template <int CHUNKS>
using Q4_1 = Affine<4, true, CHUNKS>;
template <int CHUNKS>
using Q5_0 = Affine<5, false, CHUNKS>;
template <int CHUNKS>
using Q5_1 = Affine<5, true, CHUNKS>;
