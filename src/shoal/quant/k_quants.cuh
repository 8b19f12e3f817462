// Q4_K, Q5_K and Q6_K. k_quants.py gives their formulas and layouts.
#pragma once
#include <tiles.cuh>

template <int BITS, int CHUNKS>
struct WithMins : Tiled<BITS == 4 ? 576 : 704, 10, 4, CHUNKS> {
    word x, y, high[CHUNKS];  // the packed scales and mins, and the fifth bits
    uint2 d;

    DEVICE void load(const word* band, word chunk) {
        const word* tile = this->load_levels(band, chunk);
        x = stream1(tile + 512 + lane()), y = stream1(tile + 544 + lane() / 2);
        d = stream2(tile + 560 + 2 * lane_g());
        UNROLLED for (int c = 0; c < (BITS == 5 ? CHUNKS : 0); c++)
            high[c] = stream1(tile + lane() + 32 * this->first + 576 + 32 * c);
    }

    // (1024 + scale, 1024 + min) -> (d scale, -dmin min), each in the units of the row's weights.
    DEVICE uint2 factors(word fields, int row, int c, int headroom) const {
        word bare = fma2(fields, powers(0, -14) | NEGATIVE_HIGH, powers(10, -4) | NEGATIVE);
        word both = mul2(bare, this->raised(part(d, row), headroom, powers(10, 4 * row)));
        return spread(borrow(both, this->first + c));
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        word rest = __byte_perm(y, 0, lane() % 2 ? 0x4342 : 0x4140);
        word split_field = and_or(x >> 12, 0x000F000F, and_or(rest >> 2, 0x00300030, MAGIC));
        uint2 top = factors(s ? split_field : and_or(x, 0x003F003F, MAGIC), 0, c, headroom);
        uint2 bottom = factors(and_or(s ? rest : x >> 6, 0x003F003F, MAGIC), 1, c, headroom);
        Halves w;
        UNROLLED for (int pair = 0; pair < 4; pair++) {
            word q = this->nibbles(c, s, pair), a = q & 0x000F000F, b = q & 0x00F000F0;
            if (BITS == 5) {
                word fifth = high[c] >> (8 * s + 2 * pair);
                a = and_or(fifth << 4, 0x00100010, a), b = and_or(fifth << 7, 0x01000100, b);
            }
            w.at(pair, 0) = fma2(a, top.x, top.y), w.at(pair, 1) = fma2(b, bottom.x, bottom.y);
        }
        return w;
    }
};

template <int CHUNKS>
struct Q6_K : Tiled<840, 8, 4, CHUNKS> {
    uint2 high[CHUNKS], scales;
    word d;

    DEVICE void load(const word* band, word chunk) {
        const word* tile = this->load_levels(band, chunk);
        UNROLLED for (int c = 0; c < CHUNKS; c++)
            high[c] = stream2(tile + 2 * lane() + 64 * this->first + 512 + 64 * c);
        scales = stream2(tile + 768 + 16 * lane_t() + 2 * lane_g());
        d = stream1(tile + 832 + lane_g());
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        word bytes = borrow(part(scales, s), this->first + c);
        word own = __byte_perm(bytes, MAGIC, lane_t() < 2 ? 0x5250 : 0x5351);
        own = fma2(own, powers(0, 0), 0xE480E480);  // less MAGIC, and the 128 that packing added
        Centred<5, 4> centred(mul2(own, this->raised(d, headroom, powers(8, 8))));
        Halves w;
        UNROLLED for (int pair = 0; pair < 4; pair++) {
            word q = this->nibbles(c, s, pair), h = part(high[c], s);
            h = pair < 2 ? h << (4 - 2 * pair) : h >> 2 * pair;
            centred.put(
                w, pair, and_or(q, 0x000F000F, h & 0x00300030),
                and_or(q, 0x00F000F0, h & 0x03000300)
            );
        }
        return w;
    }
};

template <int CHUNKS>
using Q4_K = WithMins<4, CHUNKS>;
template <int CHUNKS>
using Q5_K = WithMins<5, CHUNKS>;
