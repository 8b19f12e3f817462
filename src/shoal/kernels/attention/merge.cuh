// Merging the splits of one head's attention: see PartialAttention in kv_quant/layout.py.
// A lane has 8 channels.
#pragma once
#include <activations.cuh>

constexpr int HEAD_LANES = WIDTH / 8;

DEVICE word own_channel() { return threadIdx.x % HEAD_LANES * 8; }

// The orthonormal Hadamard transform, by which vectors are rotated to be quantised, and back.
DEVICE void rotate(float (&x)[8]) {
    UNROLLED for (int step = 1; step < 8; step *= 2)
        UNROLLED for (int j = 0; j < 8; j++)
            if (!(j & step)) {
                float sum = x[j] + x[j + step];
                x[j + step] = x[j] - x[j + step], x[j] = sum;
            }
    UNROLLED for (int step = 1; step < HEAD_LANES; step *= 2)
        UNROLLED for (float& v : x)
            v = __shfl_xor_sync(ALL_LANES, v, step) + (lane() & step ? -v : v);
    UNROLLED for (float& v : x) v *= rsqrtf(WIDTH);
}

struct Partial {
    half* values;
    float* lse;
};

struct Merged {
    float peak, total, sums[8];  // `total` and `sums` are scaled by 2**-peak

    // Merges COUNT splits from the `first`, in order. An empty split has an lse of minus infinity,
    // and its values were never written.
    template <int COUNT, int CHANNELS>
    static DEVICE Merged of(const Partial& parts, word first) {
        float lse[COUNT];
        uint4 values[COUNT];
        const half* own = parts.values + first * CHANNELS + min((int)own_channel(), CHANNELS - 8);
        UNROLLED for (int i = 0; i < COUNT; i++)
            lse[i] = __ldcg(parts.lse + first + i), values[i] = __ldcg((const uint4*)(own + i * CHANNELS));
        keep_order();
        Merged merged = {-1e30f};
        UNROLLED for (float each : lse) merged.peak = fmaxf(merged.peak, each);
        UNROLLED for (int i = 0; i < COUNT; i++) {
            float weight = power_of_two(lse[i] - merged.peak);
            merged.total = __fadd_rn(merged.total, weight);
            UNROLLED for (int j = 0; j < 8; j++)
                if (weight != 0)
                    merged.sums[j] =
                        fmaf(bfloat16_of(part(values[i], j / 2), j % 2), weight, merged.sums[j]);
        }
        return merged;
    }

    DEVICE void add(const Merged& other) {
        float higher = fmaxf(peak, other.peak), own = power_of_two(peak - higher),
              theirs = power_of_two(other.peak - higher);
        peak = higher, total = fmaf(total, own, other.total * theirs);
        UNROLLED for (int j = 0; j < 8; j++) sums[j] = fmaf(sums[j], own, other.sums[j] * theirs);
    }

    // `index` counts the heads of all rows. A dead row gets zeros.
    DEVICE void store(const Activations& out, word index, float gate, bool alive) const {
        float weight = gate / fmaxf(total, 1e-30f), values[8];
        UNROLLED for (int j = 0; j < 8; j++) values[j] = alive ? sums[j] * weight : 0;
        if (own_channel() < DIM)
            out.store(index / HEADS, index % HEADS * DIM + own_channel(), HEADS * DIM, values);
    }
};
