// IQ4_NL, IQ4_XS, MXFP4 and NVFP4. nonlinear.py gives their formulas and layouts.
#pragma once
#include <codebooks.cuh>
#include <sub_scales.cuh>

template <class Codebook, int WORDS, int RAISED, int CHUNKS>
struct Nonlinear : Tiled<WORDS, RAISED, 0, CHUNKS> {
    // One pick_bytes looks 4 codes up in 8 values. All are under 128, so a code of 8 or more finds
    // 0 among the positive ones, and any other finds 0 among the negative.
    DEVICE Halves scaled(int c, int s, word scales) const {
        uint2 positive = Codebook::positive(), negative = Codebook::negative();
        Centred<7, 0> centred(scales);
        Halves w;
        UNROLLED for (int row = 0; row < 2; row++)
            UNROLLED for (int j = 0; j < 2; j++) {
                word codes = part(this->q[c], 2 * s + row) >> 16 * j;
                word above = pick_bytes(positive.x, positive.y, codes);
                word below = pick_bytes(negative.x, negative.y, codes ^ 0x8888);
                centred.put_bytes(w, j, row, 0x80808080 + above - below);
            }
        return w;
    }
};

template <int CHUNKS>
struct IQ4_NL : Nonlinear<IQ4_NL_CODEBOOK, 576, 15, CHUNKS> {
    uint2 d;

    DEVICE void load(const word* band, word chunk) {
        d = stream2(this->load_levels(band, chunk) + 512 + 16 * lane_t() + 2 * lane_g());
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        word own = this->raised(part(d, s), headroom, powers(15, 15));
        return this->scaled(c, s, borrow(own, this->first + c));
    }
};

template <int CHUNKS>
struct IQ4_XS : Nonlinear<IQ4_NL_CODEBOOK, 544, 10, CHUNKS> {
    SubScales<6, 32, CHUNKS> scales;

    DEVICE void load(const word* band, word chunk) {
        const word* tile = this->load_levels(band, chunk);
        scales.load(tile + 512, this->first);
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        word d = this->raised(scales.d, headroom, powers(10, 10));
        return this->scaled(c, s, mul2(as_signed(scales.integers(this->first + c, s)), d));
    }
};

template <int CHUNKS>
struct MXFP4 : Nonlinear<MXFP4_CODEBOOK, 544, 15, CHUNKS> {
    word exponents;

    DEVICE void load(const word* band, word chunk) {
        exponents = stream1(this->load_levels(band, chunk) + 512 + lane());
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        auto field = [&](int row) {  // of a float16: the exponent less 128, raised, and biased by 15
            return max((int)(exponents >> (16 * row + 8 * s) & 255) - 128 + headroom + 15 + 15, 0);
        };
        return this->scaled(c, s, borrow(field(0) << 10 | field(1) << 26, this->first + c));
    }
};

template <int CHUNKS>
struct NVFP4 : Nonlinear<MXFP4_CODEBOOK, 592, 15, CHUNKS> {
    uint4 scales;
    uint2 global_scales;

    DEVICE void load(const word* band, word chunk) {
        const word *tile = this->load_levels(band, chunk), *own = tile + 512 + lane() / 2 * 4;
        if (CHUNKS == 4) scales = stream4(own);
        else scales.x = stream1(own + this->first);
        global_scales = stream2(tile + 576 + 2 * lane_g());
    }

    // An E4M3's bits, moved to a float16's place, read as 2**-8 of its value. The codebook is
    // doubled, so 2**7 puts both right.
    DEVICE Halves unpack(int c, int s, int headroom) const {
        auto factor = [&](int row) {
            float divisor = __uint_as_float(part(global_scales, row));
            return divisor ? __fdividef(__uint_as_float((127 + 7 + 15 + headroom) << 23), divisor) : 0;
        };
        float2 pair = widen(shifted(part(scales, c), 7 - 8 * s) & 0x3F803F80);
        return this->scaled(c, s, as_float16s(pair.x * factor(0), pair.y * factor(1)));
    }
};
