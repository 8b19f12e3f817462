// What decode_gemm.cu and combine.cu share.
//
// Weights are the MMA's A operand, and go from global memory straight to registers. Tokens are the
// 8 columns of its B operand, so one token's values never mix with another's. A piece is 256
// columns of a band of 16 weight rows. Each is summed from zero and the pieces are added in order,
// so no launch shape changes a token's bits.
#pragma once
#include <gemm.cuh>

// One piece of BANDS bands, and its activations in GROUPS groups of 8 rows.
template <template <int> class Encoding>
struct Piece {
    static constexpr int CHUNKS = SAME<Encoding<1>, F32<1>> ? 1 : 4;
    static constexpr int COUNT = (COLUMNS + 64 * CHUNKS - 1) / (64 * CHUNKS);
    using Weights = Encoding<CHUNKS>;
    Weights weights[BANDS];
    uint4 x[2 * CHUNKS][GROUPS];

    DEVICE void load_weights(const word* band, word piece) {
        UNROLLED for (int b = 0; b < BANDS; b++)
            weights[b].load(band + b * Weights::BAND_WORDS, piece * CHUNKS);
    }

    // `rows` point at the lane's first columns. In a paired copy, runs of 32 lie twice as far apart.
    DEVICE void load_rows(const half* const (&rows)[GROUPS], word piece, bool paired) {
        word column = 64 * CHUNKS * piece, spread = 1 + paired;
        UNROLLED for (int i = 0; i < 2 * CHUNKS; i++) {
            bool present = COLUMNS % (64 * CHUNKS) == 0 || column + 32 * i + 8 * lane_t() < COLUMNS;
            UNROLLED for (int group = 0; group < GROUPS; group++) {
                const uint4* first = (const uint4*)(rows[group] + spread * column);
                x[i][group] = present ? settled(first + 4 * spread * i) : uint4{};
            }
        }
    }

    // Calls keep(band, token, output within the band, sum) for each of a lane's sums.
    template <class Keep>
    DEVICE void multiply(int headroom, Keep keep) const {
        float acc[2][BANDS][GROUPS][4] = {};  // two sets, so that MMAs need not wait in turn
        UNROLLED for (int i = 0; i < 2 * CHUNKS; i++)
            UNROLLED for (int b = 0; b < BANDS; b++) {
                auto unpacked = weights[b].unpack(i / 2, i % 2, headroom);
                UNROLLED for (int group = 0; group < GROUPS; group++)
                    unpacked.multiply(acc[i % 2][b][group], x[i][group]);
            }
        UNROLLED for (int b = 0; b < BANDS; b++)
            UNROLLED for (int i = 0; i < 4 * GROUPS; i++) {
                float sum = acc[0][b][i / 4][i % 4] + acc[1][b][i / 4][i % 4];
                keep(b, i / 4 * 8 + 2 * lane_t() + i % 2, lane_g() + i / 2 % 2 * 8, sum);
            }
    }
};

// A load that the compiler will not move down to where its value is used.
DEVICE float early(const float* at) { return __uint_as_float(load((const word*)at)); }

// Adds a band's outputs to the residual stream, and writes the next gemm's input. An RMS norm needs
// the whole row, which no block has. So the input gets only a rough scale, to keep it in float16's
// range, and the band's sum of squares, from which the next gemm corrects that scale.
struct ResidualEpilogue {
    float old, sample, norm_weight;

    DEVICE void load(const Arguments& a, int row, int n) {
        const float* stream = a.stream + row * OUTPUTS;
        n = min(n, OUTPUTS - 1);
        old = early(stream + n), sample = early(stream + min((int)lane_n(), OUTPUTS - 1));
        norm_weight = early(a.norm_weight + n);
    }

    DEVICE void finish(const Arguments& a, int row, int n, bool live, float value) const {
        float scale = rough_scale(sample, a.eps);
        float x = old + value, y = x * scale;
        live &= n < OUTPUTS;
        float squares = sum_of<16>(live ? fmaf(y, y, a.eps * scale * scale) : 0);
        if (!live) return;
        a.out[row * OUTPUTS + n] = x;
        a.next_input.store(row, n, OUTPUTS, {y * norm_weight});
        if (lane_n() == 0) a.next_input.squares[row * BANDS_EACH + n / 16] = squares;
    }
};
