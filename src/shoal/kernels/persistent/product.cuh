// One block's share of a matrix times a single row, with the bits of decode_gemm.cuh.
//
// Loading and multiplying are separate calls, so that weights can travel while the row is awaited.
// The row's two planes are two columns of the MMA's B operand, so outliers need no second pass.
#pragma once
#include <epilogue.cuh>
#include <messages.cuh>
#include <weights.cuh>

constexpr int PREFETCHERS = 128;  // threads; the others are spared the addresses' arithmetic

struct Operand {
    const word* bands;
    int headroom;
    float scale;
};

// Consecutive pieces of one band, and the column of the input at which the band starts.
struct Run {
    const word* band;
    int headroom;
    word first_piece = 0, first_column = 0;
};

using PieceSums = float2[16];  // for each of a band's outputs: the ordinary plane's, the outliers'

// The encodings' own loaders know one width, COLUMNS. Only for floats does it matter.
template <int WIDTH, class Weights>
DEVICE auto load_piece(Weights& weights, const word* band, word chunk)
    -> decltype(void(weights.first)) {
    const word* tile = band + chunk / 4 * (Weights::BAND_WORDS / TILES);
    // The address is hidden from the optimiser, so that the loads' offsets stay constants.
    weights.load((const word*)unhoisted((const char*)tile), 0);
}

template <int WIDTH, int BYTES, int CHUNKS>
DEVICE void load_piece(Rows<BYTES, CHUNKS>& weights, const word* band, word chunk) {
    const word* own = band + (lane_g() * WIDTH + 64 * chunk + 8 * lane_t()) * BYTES / 4;
    UNROLLED for (int i = 0; i < 2 * CHUNKS; i++)
        UNROLLED for (int row = 0; row < 2; row++)
            UNROLLED for (int j = 0; j < BYTES / 2; j++)
                weights.v[i][row][j] = stream4(own + (2 * row * WIDTH + 8 * i) * BYTES + 4 * j);
}

// RUNS runs, each one of a band's PARTS parts. `locate(i)` gives the i-th. The warps take turns at
// their pieces, and each holds one at a time in its registers.
template <template <int> class Encoding, int WIDTH, int RUNS, int PARTS = 1>
struct Product {
    static constexpr int CHUNKS = SAME<Encoding<1>, F32<1>> ? 1 : 4;
    using Weights = Encoding<CHUNKS>;
    static constexpr int PIECES = WIDTH / (64 * CHUNKS) / PARTS, TURNS = RUNS * PIECES;
    static constexpr int BAND_WORDS = Weights::BAND_WORDS / TILES * (WIDTH / 256);
    static constexpr int LINES = (BAND_WORDS + 31) / 32;  // of a band

    bool active;  // otherwise the block has no share
    Weights weights;

    static DEVICE Run run_at(const Operand& matrix, word band) {
        return {matrix.bands + (unsigned long long)band * BAND_WORDS, matrix.headroom};
    }

    template <class Locate>
    DEVICE void load(word turn, Locate locate) {
        Run run = locate(turn / PIECES);
        load_piece<WIDTH>(weights, run.band, (run.first_piece + turn % PIECES) * CHUNKS);
    }

    template <class Locate>
    DEVICE void request(Locate locate) {
        if (active && warp() < TURNS) load(warp(), locate);
        else weights = {};  // or its registers would count as in use from the start
        keep_order();
    }

    // Asks L2 for the runs' lines from `first` on, but for no more than `most`.
    template <class Locate>
    static DEVICE void prefetch_lines(Locate locate, int first, int most) {
        if (threadIdx.x >= PREFETCHERS) return;
        int end = min(RUNS * LINES, first + most);
        ROLLED for (int line = first + threadIdx.x; line < end; line += PREFETCHERS)
            prefetch(locate((word)line / LINES).band + (word)line % LINES * 32);
    }

    // The same for the pieces that `request` had no room for.
    template <class Locate>
    DEVICE void prefetch_rest(Locate locate, int most) const {
        if (TURNS > WARPS && active) prefetch_lines(locate, WARPS * LINES / PIECES, most);
    }

    template <class Locate, int ROOM>
    DEVICE void multiply(Locate locate, const Planes<ROOM>& x, PieceSums* sums) {
        const half* plane = (lane_g() % 2 ? x.outliers : x.ordinary) + 8 * lane_t();
        ROLLED for (word turn = warp(); active && turn < TURNS; turn += WARPS) {
            Run run = locate(turn / PIECES);
            word column = run.first_column + (run.first_piece + turn % PIECES) * 64 * CHUNKS;
            float acc[2][4] = {};
            UNROLLED for (int i = 0; i < 2 * CHUNKS; i++)
                weights.unpack(i / 2, i % 2, run.headroom)
                    .multiply(acc[i % 2], *(const uint4*)(plane + column + 32 * i));
            if (TURNS > WARPS && turn + WARPS < TURNS) load(turn + WARPS, locate);
            UNROLLED for (int row = 0; row < 2; row++)
                if (!lane_t())
                    sums[turn][lane_g() + 8 * row] = {
                        acc[0][2 * row] + acc[1][2 * row], acc[0][2 * row + 1] + acc[1][2 * row + 1]
                    };
            if (TURNS <= WARPS) break;
        }
    }

    // The lane's output of a run, once a barrier has followed `multiply`.
    static DEVICE float total(const PieceSums* sums, word run, const Operand& matrix) {
        word n = lane_n();
        float ordinary = 0, outliers = 0;
        UNROLLED for (int i = 0; i < PIECES; i++) {
            float2 piece = sums[run * PIECES + i][n];
            ordinary += piece.x, outliers += piece.y;
        }
        float unit = Weights::unit(matrix.headroom, n / 8) * matrix.scale;
        return fmaf(outliers, unit * OUTLIER_SCALE, fmaf(ordinary, unit, 0));
    }
};
