// What the product kernels are given: the fields that matmul.py packs, in its order.
#pragma once
#include <operand.cuh>
#include <weights.cuh>

constexpr int BANDS_EACH = (OUTPUTS + 15) / 16;  // of the first matrix, or of one of its experts

enum Ending { FLOATS, BFLOAT16S, SWIGLU, STREAM };

#ifdef CHOSEN
#include <routing.cuh>
#endif

// Memory would stand idle until the next product asks for its weights, so some are asked for early.
struct Ahead {
    const char* weights;
    int bands, band_bytes, offset, lines;  // `lines` of 128 bytes from `offset` in each band

    DEVICE void read(word expert) const {
        ROLLED for (word band = blockIdx.x; band < bands; band += gridDim.x)
            ROLLED for (word line = threadIdx.x; line < lines; line += blockDim.x)
                prefetch(
                    weights + (unsigned long long)(expert * bands + band) * band_bytes +
                    (offset + 128 * line)
                );
    }
};

struct Arguments {
    Matrix first, second;  // two stacked matrices, or the routed experts and the shared one
    Operand x;
    const int *items, *members, *counts;  // a WorkList; for a lone row, only its experts
    const float *mix, *products, *stream, *gain;
    float* out;
    Operand made;
    Ahead ahead;
    int rows, experts;
    float eps;
#ifdef CHOSEN
    Router router;
#endif
};

// A block's share of the work: which weights, and which rows of `x` and the output.
struct Item {
    int expert = 0, first, count = 1;

    // False if there is no such item. Does no more than it takes to ask for the weights.
    DEVICE bool find(const Arguments& a, int tokens) {
        first = blockIdx.y;
        if (!ROUTED) first *= tokens;
        else if (!LISTED) expert = a.items[blockIdx.y];
        if (!LISTED) return true;
        uint2 entry = load2((const word*)a.items + 2 * blockIdx.y);
        expert = entry.x - 1, first = entry.y;
        return entry.x;
    }

    DEVICE void count_rows(const Arguments& a) {
        if (LISTED) count = load((const word*)a.counts + expert) - first;
        if (!ROUTED) count = a.rows - first;
    }

    // Past the last token it gives the first again, whose product is then thrown away.
    DEVICE word row(const Arguments& a, int token) const {
        if (!LISTED) return first + (token < count ? token : 0);
        const int* members = a.members + expert * a.rows;
        word own = members[min(first + token, a.rows - 1)],
             head = members[first];  // neither waits for `count`
        return token < count ? own : head;
    }
};

DEVICE float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }
