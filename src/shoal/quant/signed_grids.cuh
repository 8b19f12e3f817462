// IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS and IQ3_S. signed_grids.py gives their formula and layouts.
#pragma once
#include <codebooks.cuh>
#include <sub_scales.cuh>

// An index of BITS bits stands for RUN weights. Scales are for GROUP weights, and are divided by
// 2**HALVINGS. Bits of indices beyond a chunk's whole words are `spare`.
template <class Codebook, int WORDS, int BITS, int RUN, int GROUP, int HALVINGS, int CHUNKS>
struct SignedGrid : Tiled<WORDS, 11 + HALVINGS, 0, CHUNKS> {
    using Entries = Grid<Codebook, BITS, CHUNKS>;
    static constexpr int WHOLE = BITS / RUN, SPARE_BITS = 32 / RUN * BITS % 32;
    ChunkWords<CHUNKS> indices[WHOLE], signs;
    SubScales<4, GROUP, CHUNKS> scales;
    word spare;

    static DEVICE void fetch_codebook() { Entries::fetch(); }
    static DEVICE void await_codebook() { Entries::await(); }

    DEVICE void load(const word* band, word chunk) {
        const word* tile = this->find_tile(band, chunk);
        UNROLLED for (int i = 0; i < WHOLE; i++) indices[i].load(tile + 128 * i, this->first);
        signs.load(tile + 128 * WHOLE, this->first);
        if (SPARE_BITS == 8) spare = stream1(tile + 128 * WHOLE + 128 + lane());
        if (SPARE_BITS) scales.load(tile + WORDS - scales.WORDS, this->first);
        else scales.d = stream1(tile + WORDS - 8 + lane_g());
    }

    DEVICE word entry(int c, int number) const {
        int at = number * BITS, own = at / 32;
        word rest = SPARE_BITS == 8 ? spare >> 8 * (this->first + c) : signs[c] >> 28;
        return Entries::look_up(indices[own][c], own + 1 < WHOLE ? indices[WHOLE - 1][c] : rest, at % 32);
    }

    // The top row's scale and the bottom's.
    DEVICE word scale_pair(int c, int s, int headroom) const {
        word d = this->raised(scales.d, headroom, powers(11, 11));
        if (SPARE_BITS) return mul2(as_odd(scales.integers(this->first + c, s)), d);
        word own = mul2(as_odd(and_or(__byte_perm(signs[c], 0, 0x3333) >> 4, 0x000F000F, MAGIC)), d);
        return __byte_perm(borrow(own, 2 * s), borrow(own, 2 * s + 1), 0x7610);
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        word negative = SPARE_BITS == 8 ? signs[c] : (signs[c] & 0x0FFFFFFF) ^ signs[c] << 4;
        Centred<6, 0> centred(scale_pair(c, s, headroom));
        Halves w;
        UNROLLED for (int row = 0; row < 2; row++) {
            int n = 2 * s + row;
            if (RUN == 8) Entries::put(w, row, entry(c, n), shifted(negative, 2 - n), centred);
            // A byte's top bit takes a sign. With the byte below it, that makes a subnormal float16.
            UNROLLED for (int j = 0; j < (RUN == 4 ? 2 : 0); j++) {
                word four = and_or(negative << (7 - 4 * j - n), 0x80808080, entry(c, 2 * n + j));
                word scale = part(centred.scale, row);
                w.at(2 * j, row) = mul2(__byte_perm(four, 0, 0x2301) & 0x807F807F, scale);
                w.at(2 * j + 1, row) = mul2(four & 0x807F807F, scale);
            }
        }
        return w;
    }
};

template <int CHUNKS>
using IQ2_XXS = SignedGrid<IQ2_XXS_CODEBOOK, 264, 8, 8, 32, 3, CHUNKS>;
template <int CHUNKS>
using IQ2_XS = SignedGrid<IQ2_XS_CODEBOOK, 296, 9, 8, 16, 3, CHUNKS>;
template <int CHUNKS>
using IQ2_S = SignedGrid<IQ2_S_CODEBOOK, 328, 10, 8, 16, 3, CHUNKS>;
template <int CHUNKS>
using IQ3_XXS = SignedGrid<IQ3_XXS_CODEBOOK, 392, 8, 4, 32, 2, CHUNKS>;
template <int CHUNKS>
using IQ3_S = SignedGrid<IQ3_S_CODEBOOK, 440, 9, 4, 32, 0, CHUNKS>;
