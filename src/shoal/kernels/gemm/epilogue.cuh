// The arithmetic that follows a gemm's sums, for all the kernels that must agree on its bits.
#pragma once
#include <warp.cuh>

// In the decode epilogues, 16 lanes hold one token's outputs in one band. This is a lane's output.
DEVICE word lane_n() { return threadIdx.x % 16; }

DEVICE float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

// A scale that keeps a row in float16's range. Every block must find the same, so the 16 lanes give
// the row's first 16 channels. It uses their geometric mean, which one huge channel barely moves.
DEVICE float rough_scale(float sample, float eps) {
    return power_of_two(sum_of<16>(log_two(fmaf(sample, sample, eps + 1e-12f))) / -32);
}
