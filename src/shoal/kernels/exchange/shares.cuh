// Adding the ranks' shares, and what follows. Every route shares this code, and so its bits.
//
//   RANKS, WIDTH   the shares of a sum, and the columns of each
#pragma once
#include <activations.cuh>

constexpr int WARPS = 4, ROW_PIECES = (WIDTH + 255) / 256;

// A warp's work is a piece: 256 columns of one row. This is a lane's 8 of them.
struct Piece {
    word row, column;
    bool live;

    DEVICE Piece(word number, int rows)
        : row(number / ROW_PIECES), column(number % ROW_PIECES * 256 + 8 * lane()) {
        live = row < rows && column < WIDTH;
        if (!live) column = 0, row = min((int)row, rows - 1);  // so that loads stay in bounds
    }

    DEVICE word at() const { return row * WIDTH + column; }
};

DEVICE void load8(float (&v)[8], const float* at) {
    float4 a = *(const float4*)at, b = *(const float4*)(at + 4);
    v[0] = a.x, v[1] = a.y, v[2] = a.z, v[3] = a.w, v[4] = b.x, v[5] = b.y, v[6] = b.z, v[7] = b.w;
}

DEVICE uint4 rounded(const float (&v)[8]) {
    auto pair = [&](int i) { return as_bfloat16s(v[i], v[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

// Bfloat16s, added in float32 from rank 0 up. The total is rounded, since some routes send it on.
DEVICE uint4 add_in_order(const uint4 (&shares)[RANKS]) {
    float sums[8];
    UNROLLED for (int i = 0; i < 8; i++) {
        sums[i] = bfloat16_of(part(shares[0], i / 2), i % 2);
        UNROLLED for (int rank = 1; rank < RANKS; rank++)
            sums[i] += bfloat16_of(part(shares[rank], i / 2), i % 2);
    }
    return rounded(sums);
}

// Adds a total to the residual stream and begins the RMS norm, which the next gemm finishes.
// ResidualEpilogue in decode_gemm.cuh does that for a single GPU, and explains the rough scale.
struct Residual {
    const float *stream, *norm_weight;
    float* summed;
    Activations normed;
    float eps;

    // The whole warp must call this.
    DEVICE void add(Piece piece, uint4 total) const {
        float x[8], y[8], weights[8], squares = 0;
        float sample = stream[piece.row * WIDTH + min((int)lane() % 16, WIDTH - 1)];
        load8(x, stream + piece.at()), load8(weights, norm_weight + piece.column);
        float scale = power_of_two(sum_of<16>(log_two(fmaf(sample, sample, eps + 1e-12f))) / -32);
        UNROLLED for (int i = 0; i < 8; i++) {
            x[i] += bfloat16_of(part(total, i / 2), i % 2);
            float scaled = x[i] * scale;
            squares += fmaf(scaled, scaled, eps * scale * scale);
            y[i] = scaled * weights[i];
        }
        squares = sum_of<2>(piece.live ? squares : 0);
        if (!piece.live) return;
        float4* to = (float4*)(summed + piece.at());
        to[0] = {x[0], x[1], x[2], x[3]}, to[1] = {x[4], x[5], x[6], x[7]};
        normed.store(piece.row, piece.column, WIDTH, y);
        if (lane() % 2 == 0)
            normed.squares[piece.row * ((WIDTH + 15) / 16) + piece.column / 16] = squares;
    }
};
