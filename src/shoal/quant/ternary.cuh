// IQ1_S and IQ1_M. ternary.py gives their formula and layouts. The codebook's levels are times 8.
#pragma once
#include <codebooks.cuh>
#include <sub_scales.cuh>

// GROUP weights share a scale.
template <int GROUP, int CHUNKS>
struct Ternary : Tiled<GROUP == 32 ? 200 : 232, 12 + 3, 0, CHUNKS> {
    using Entries = Grid<IQ1_S_CODEBOOK, 11, CHUNKS>;
    ChunkWords<CHUNKS> low;
    uint2 high;
    SubScales<4, 16, CHUNKS> scales;

    static DEVICE void fetch_codebook() { Entries::fetch(); }
    static DEVICE void await_codebook() { Entries::await(); }

    DEVICE void load(const word* band, word chunk) {
        const word* tile = this->find_tile(band, chunk);
        low.load(tile, this->first);
        if (CHUNKS == 4) high = stream2(tile + 128 + 2 * lane());
        else high.x = stream1(tile + 128 + 2 * lane() + this->first / 2);
        if (GROUP == 16) scales.load(tile + 192, this->first);
        else scales.d = stream1(tile + 192 + lane_g());
    }

    DEVICE Halves unpack(int c, int s, int headroom) const {
        word rest = part(high, c / 2) >> (this->first + c) % 2 * 16;
        word flags, integers;  // the top row's flag is bit 15, and the bottom's is bit 31
        if (GROUP == 32) {
            flags = __byte_perm(borrow(rest, 2 * s), borrow(rest, 2 * s + 1), 0x5410);
            integers = and_or(flags >> 12, 0x00070007, MAGIC);
        } else {
            flags = __byte_perm(rest << (3 - 2 * s), rest << (2 - 2 * s), 0x5410);
            integers = scales.integers(this->first + c, s);
        }
        Centred<6, 0> centred(
            mul2(as_odd(integers), this->raised(scales.d, headroom, powers(12, 12)))
        );
        Halves w;
        UNROLLED for (int row = 0; row < 2; row++) {
            int at = 11 * (2 * s + row);
            word entry = Entries::look_up(at < 32 ? low[c] : rest, rest, at % 32);
            Entries::put(w, row, entry, pick_bytes(flags, 0, row ? 0xBBBB : 0x9999), centred);
        }
        return w;
    }
};

template <int CHUNKS>
using IQ1_S = Ternary<32, CHUNKS>;
template <int CHUNKS>
using IQ1_M = Ternary<16, CHUNKS>;
