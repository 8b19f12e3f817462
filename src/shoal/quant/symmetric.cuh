// Q4_0, Q8_0, INT4 and INT8. symmetric.py gives their layouts.
#pragma once
#include <tiles.cuh>

template <int BITS, int GROUP, int CHUNKS>
struct Symmetric : Tiled<128 * BITS + 2048 / GROUP, 15, BITS % 8, CHUNKS> {
    uint4 odd[CHUNKS];  // at 8 bits, every second pair of columns
    uint2 d;

    DEVICE void load(const word* band, word chunk) {
        const word *tile = this->load_levels(band, chunk), *scales = tile + 128 * BITS;
        UNROLLED for (int c = 0; c < (BITS == 8 ? CHUNKS : 0); c++)
            odd[c] = stream4(tile + 4 * lane() + 128 * this->first + 512 + 128 * c);
        if (GROUP == 32) d = stream2(scales + 16 * lane_t() + 2 * lane_g());
        else d.x = d.y = stream1(scales + lane_t() / 2 * 8 + lane_g());
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        word scales = borrow(this->raised(part(d, s), headroom, powers(15, 15)), this->first + c);
        Centred<BITS - 1, BITS % 8> centred(scales);
        Halves w;
        UNROLLED for (int pair = 0; pair < 4; pair++) {
            word q = BITS == 4 ? this->nibbles(c, s, pair)
                               : part(pair % 2 ? odd[c] : this->q[c], 2 * s + pair / 2);
            if (BITS == 4) centred.put(w, pair, q & 0x000F000F, q & 0x00F000F0);
            else centred.put(w, pair, q & 0x00FF00FF, __byte_perm(q, 0, 0x4341));
        }
        return w;
    }
};

template <int CHUNKS>
using Q4_0 = Symmetric<4, 32, CHUNKS>;
template <int CHUNKS>
using Q8_0 = Symmetric<8, 32, CHUNKS>;
template <int CHUNKS>
using INT4_G32 = Symmetric<4, 32, CHUNKS>;
template <int CHUNKS>
using INT8_G32 = Symmetric<8, 32, CHUNKS>;
template <int CHUNKS>
using INT4_G128 = Symmetric<4, 128, CHUNKS>;
template <int CHUNKS>
using INT8_G128 = Symmetric<8, 128, CHUNKS>;
