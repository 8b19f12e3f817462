// The arguments of the gemm kernels. launcher.py packs their fields, and defines these macros:
//
//   FIRST, SECOND            how to unpack the two matrices, both COLUMNS wide: see arithmetic.py
//   CODEBOOKS                those of the two encodings, if they have any: see codebooks.cuh
//   OUTPUTS, SECOND_OUTPUTS  their rows; of one expert, if ROUTED. The second may have none
//   WEIGHT_SCALE             a constant factor on both matrices
//   ROUTED                   the first matrix holds experts, and the second is the shared expert
//   ROUTED_EXPERTS           how many experts the first matrix holds
//   FLOAT16_SUMS             see prefill_gemm.cu
//   CACHED                   the experts are in an expert cache: see CachedExperts in batch.py
//   LISTED                   the rows come from a WorkList (batch.py). Otherwise ROUTED has one row
//   FANOUT                   how many pairs of a token and an expert read the same row of `x`
//   NORMS                    `x` has an RMS norm that this kernel must finish
//   PAIRED                   `x` has a paired copy to read: see Activations in batch.py
//   EPILOGUE, OUT_STRIDE     what is done with the sums, and how far apart their rows are stored
//   ITEMS_FIRST              the grid's first axis is over rows, so that the blocks that read the
//                            same weights run together and L2 serves all but the first
#pragma once
#include <activations.cuh>
#include <epilogue.cuh>
#include <weights.cuh>

constexpr int BANDS_EACH = (OUTPUTS + 15) / 16;  // of the first matrix, or of one of its experts

DEVICE word band_block() { return ITEMS_FIRST ? blockIdx.y : blockIdx.x; }
DEVICE word item_block() { return ITEMS_FIRST ? blockIdx.x : blockIdx.y; }

enum Plane { OUTLIERS, ORDINARY };
enum Epilogue { FLOATS, BFLOAT16S, SWIGLU, RESIDUAL };

#ifdef TOP_K
#include <routing.cuh>
#endif

// Between two kernels the memory bus would stand idle. So a gemm ends by asking L2 to load some of
// the next gemm's weights.
struct Prefetch {
    const char* weights;
    int bands, band_bytes, offset, lines;  // `lines` of 128 bytes from `offset` in each band

    DEVICE void request(word expert) const {
        word blocks = ITEMS_FIRST ? gridDim.y : gridDim.x;
        ROLLED for (word band = band_block(); band < bands; band += blocks) {
            const char* own = weights + (unsigned long long)(expert * bands + band) * band_bytes;
            ROLLED for (word line = threadIdx.x; line < lines; line += blockDim.x)
                prefetch(own + (offset + 128 * line));
        }
    }
};

struct Arguments {
    Matrix first, second;  // two stacked matrices, or the routed experts and the shared one
    Activations x;
    const int *items, *members, *counts;  // a WorkList; for a single row, `items` is its experts
    const float *topk_weights, *expert_outputs, *stream, *norm_weight;
    float* out;
    Activations next_input;
    Prefetch next_weights;
    const int* places;  // if CACHED; `first` then holds only the experts in the first `slots`
    const word* staging;
    int rows, experts, slots;
    float eps;
#ifdef TOP_K
    Router router;
#endif

    DEVICE int place_of(int expert) const {
        return CACHED ? load((const word*)places + expert) : expert;
    }

    // The first band of the expert in that place. If it is staged, `matrix` is pointed there.
    DEVICE int first_band(int place, Matrix& matrix) const {
        if (CACHED && place >= slots) matrix.bands = staging, place -= slots;
        return place * BANDS_EACH;
    }
};

// One block's work: an expert, if ROUTED, and `count` rows from the `first`.
struct Item {
    int expert = 0, first, count = 1, place;

    // False if the block has no work. It leaves `count` for later, so that the weights' loads can
    // start as early as possible.
    DEVICE bool find(const Arguments& a, int tokens) {
        first = item_block();
        if (!ROUTED) first *= tokens;
        else if (!LISTED) expert = a.items[item_block()];
        if (!LISTED) return true;
        uint2 entry = load2((const word*)a.items + 2 * item_block());
        expert = entry.x - 1, first = entry.y;
        return entry.x;
    }

    DEVICE void count_rows(const Arguments& a) {
        if (LISTED) count = load((const word*)a.counts + expert) - first;
        if (!ROUTED) count = a.rows - first;
    }

    // The row of the item's n-th token. Past the last, it is the first token's row, so that loads
    // stay in bounds; those results are not stored.
    DEVICE word row(const Arguments& a, int token) const {
        if (!LISTED) return first + (token < count ? token : 0);
        const int* members = a.members + expert * a.rows;
        // Both are loaded before `count` is known, so that the three loads overlap.
        word own = members[min(first + token, a.rows - 1)], head = members[first];
        return token < count ? own : head;
    }
};
