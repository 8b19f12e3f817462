// Adds shares that a library has gathered to the residual stream, and begins the norm.
#include <shares.cuh>

struct Arguments {
    const uint4* shares;  // bfloat16 [RANKS, rows, WIDTH]
    int rows;
    Residual residual;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) add_shares(const Arguments a) {
    let_next_start(), await_previous();
    Piece piece(blockIdx.x * WARPS + warp(), a.rows);
    uint4 shares[RANKS];
    UNROLLED for (int rank = 0; rank < RANKS; rank++)
        shares[rank] = a.shares[(rank * a.rows * WIDTH + piece.at()) / 8];
    a.residual.add(piece, add_in_order(shares));
}
