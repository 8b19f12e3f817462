// A warp's weights on their way to `accumulate_staged` in prefill_gemm.cu.
//
// Loads to registers share a few counters, so waiting for an old one can mean waiting for the
// newest too. Copies to shared memory are awaited in order, and hold no registers meanwhile.
//
// Each struct has the same three methods. Chunks are counted from the start of a tile, and may lie
// past its end. `copy` starts a chunk on its way to the block's `room` in shared memory, `take`
// reads it from there, and `unpack` gives half `s` of the chunk last taken, for band `b`.
#pragma once
#include <weights.cuh>

// Quantised weights. Their integers pass through shared memory. The rest, such as scales, are
// loaded to registers a tile ahead.
template <class Tile>
struct StagedLevels {
    static constexpr bool SIX_BITS = SAME<Tile, Q6_K<4>>;
    static constexpr int TILE_WORDS = Tile::BAND_WORDS / TILES, CHUNK = SIX_BITS ? 48 : 32;
    const word *bands, *own;
    uint4* low;
    const uint2* high;
    Tile now[BANDS], next[BANDS];

    DEVICE StagedLevels(const word* from, uint4* room) {
        room += warp() * STAGES * BANDS * CHUNK;
        bands = pinned(from), own = pinned(from + 4 * lane()), low = pinned_shared(room + lane());
        if (SIX_BITS) high = pinned_shared((uint2*)(room + 32) + lane());
        UNROLLED for (int b = 0; b < BANDS; b++) now[b].load(bands + b * Tile::BAND_WORDS, 0);
    }

    static DEVICE int place(int c, int b) { return (c % STAGES * BANDS + b) * CHUNK; }

    DEVICE void copy(word tile, int c) const {
        bool present = tile + c / 4 < TILES;
        UNROLLED for (int b = 0; b < BANDS; b++) {
            const word* from = own + tile * TILE_WORDS + (b * Tile::BAND_WORDS + c / 4 * TILE_WORDS);
            copy_async(low + place(c, b), from + c % 4 * 128, present);
            if (SIX_BITS && lane() < 16)
                copy_async(low + place(c, b) + 32, from + 512 + c % 4 * 64, present);
        }
    }

    DEVICE void take(word tile, int c) {
        const word* following = bands + min((int)tile + 1, TILES - 1) * TILE_WORDS;
        UNROLLED for (int b = 0; b < BANDS; b++) {
            // The assembler drops the loads of the integers, which are overwritten unread.
            if (c == 1) next[b].load(following + b * Tile::BAND_WORDS, 0);
            if (c == 4) now[b] = next[b];
            now[b].q[c % 4] = low[place(c, b)];
            if constexpr (SIX_BITS) now[b].high[c % 4] = high[2 * place(c, b)];
        }
    }

    DEVICE Halves unpack(int b, word, int c, int s, int headroom) const {
        return now[b].unpack(c % 4, s, headroom);
    }
};

// 16-bit weights. As with the tokens, odd rows have their halves swapped in shared memory.
template <class Chunk>
struct StagedRows {
    static constexpr int STAGE = 128 * BANDS;
    const word* own;
    uint4 *to, *halves[2];
    Chunk now[BANDS];

    DEVICE StagedRows(const word* from, uint4* room) {
        room += warp() * STAGES * STAGE;
        own = pinned(from + lane() / 8 * COLUMNS / 2 + lane() % 8 * 4);
        to = pinned_shared(room + (lane() ^ lane() / 8 % 2 * 4));
        UNROLLED for (int s = 0; s < 2; s++)
            halves[s] = pinned_shared(room + 8 * lane_g() + 4 * (s ^ lane_g() % 2) + lane_t());
        UNROLLED for (int b = 0; b < BANDS; b++) now[b].load(from + b * Chunk::BAND_WORDS, 0);
    }

    DEVICE void copy(word tile, int c) const {
        UNROLLED for (int i = 0; i < 4 * BANDS; i++)
            copy_async(
                to + (c % STAGES * STAGE + 32 * i), own + 128 * tile + (2 * COLUMNS * i + 32 * c),
                tile + c / 4 < TILES
            );
    }

    DEVICE void take(word, int c) {
        UNROLLED for (int i = 0; i < 4 * BANDS; i++) {
            int b = i / 4, s = i / 2 % 2, row = i % 2;
            now[b].v[s][row][0] = halves[s][c % STAGES * STAGE + 128 * b + 64 * row];
        }
    }

    DEVICE Halves unpack(int b, word, int, int s, int headroom) const {
        return now[b].unpack(0, s, headroom);
    }
};

// 16-bit weights that need no shared memory. Each half of a chunk is loaded to registers as soon as
// the same half of the chunk before has been unpacked.
template <class Chunk>
struct DirectRows {
    const word* own;
    Chunk now[BANDS];

    DEVICE DirectRows(const word* from) {
        own = pinned(from + lane_g() * COLUMNS / 2 + 4 * lane_t());
        UNROLLED for (int b = 0; b < BANDS; b++) now[b].load(from + b * Chunk::BAND_WORDS, 0);
    }

    DEVICE void copy(word, int) const {}
    DEVICE void take(word, int) {}

    DEVICE Halves unpack(int b, word tile, int c, int s, int headroom) {
        Halves w = now[b].unpack(0, s, headroom);
        const word* from = own + 128 * min((int)tile + (c + 1) / 4, TILES - 1);
        UNROLLED for (int row = 0; row < 2; row++)
            now[b].v[s][row][0] =
                stream4(from + ((2 * b + row) * 4 * COLUMNS + (c + 1) % 4 * 32 + 16 * s));
        return w;
    }
};
