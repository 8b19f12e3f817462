// From the QKV projection to queries and cached keys: head norms, rope and the gate.
//
// A row of the projection has a vector for each KV head's value, then for each one's key, then for
// each query, and last the gates. A team of lanes handles one vector.
#pragma once
#include <paged.cuh>

constexpr int TEAM_LANES = 8, FIRST_KEY = KV_HEADS, FIRST_QUERY = 2 * KV_HEADS;

// A lane's share of a finished vector: 4 channels of every 32, in bfloat16. Those past DIM are
// zero.
struct Quads {
    static constexpr int COUNT = WIDTH / 32;
    uint2 bits[COUNT];

    static DEVICE word channel(int i) { return 32 * i + threadIdx.x % TEAM_LANES * 4; }

    template <int CHANNELS>
    DEVICE void store(half* vector) const {
        UNROLLED for (int i = 0; i < COUNT; i++)
            if (CHANNELS == WIDTH || channel(i) < CHANNELS)
                *(uint2*)(vector + channel(i)) = bits[i];
    }
};

template <bool WHOLE>  // false if the four floats may not lie on a 16-byte boundary
DEVICE void load_quad(float (&to)[4], const float* from) {
    float4 four = WHOLE ? *(const float4*)from : float4{from[0], from[1], from[2], from[3]};
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

struct Rope {
    const float* sums;  // [rows, SUM_PARTS, stride]
    const float *norm_weights, *factors;
    int stride;
    float eps;

    static constexpr int EACH = (DIM + 31) / 32;
    static constexpr bool HAS_PARTNERS = INTERLEAVED || ROTATED % 64 == 0;  // in a lane's own share

    DEVICE float sum(word row, word output) const {
        float total = 0;
        UNROLLED for (int i = 0; i < SUM_PARTS; i++)
            total += sums[(row * SUM_PARTS + i) * stride + output];
        return total;
    }

    // The channel that rope mixes with this one.
    static DEVICE word partner(word d) {
        return INTERLEAVED ? d ^ 1 : d < ROTATED / 2 ? d + ROTATED / 2 : d - ROTATED / 2;
    }

    // What a lane needs for its share of a vector. Loading is apart from `finish`, so that a caller
    // can do other work while it waits.
    struct Loaded {
        float parts[SUM_PARTS][EACH][4], weight[EACH][4], cos[EACH][4], sin[EACH][4];
        float others[EACH][4];  // the partners times their weights, unless it HAS_PARTNERS
    };

    DEVICE void load(word row, word vector, Loaded& to) const {
        word first = Quads::channel(0);
        const float* own = sums + (row * SUM_PARTS * stride + vector * DIM + first);
        const float* weights = norm_weights + (vector >= FIRST_QUERY) * DIM;
        const float *own_weights = weights + first, *cos = factors + (2 * row * DIM + first);
        UNROLLED for (int i = 0; i < EACH; i++) {
            int d = DIM % 32 ? min(32 * i, DIM - 4 - (int)first) : 32 * i;
            UNROLLED for (int part = 0; part < SUM_PARTS; part++)
                load_quad<ALIGNED>(to.parts[part][i], own + part * stride + d);
            load_quad<true>(to.cos[i], cos + d), load_quad<true>(to.sin[i], cos + DIM + d);
            if (NORMED) load_quad<true>(to.weight[i], own_weights + d);
            UNROLLED for (int j = 0; j < 4 && !HAS_PARTNERS; j++) {
                word other = partner(first + d + j);
                to.others[i][j] = sum(row, vector * DIM + other) * (NORMED ? weights[other] : 1);
            }
        }
    }

    // Every lane of the warp must call this.
    DEVICE Quads finish(word vector, const Loaded& loaded) const {
        float x[EACH][4] = {};
        UNROLLED for (const auto& part : loaded.parts)
            UNROLLED for (int i = 0; i < 4 * EACH; i++) x[i / 4][i % 4] += part[i / 4][i % 4];
        float scale = 1;
        if (NORMED) {
            float squares[4] = {};
            UNROLLED for (int j = 0; j < 4; j++) {
                UNROLLED for (int i = 0; i < EACH; i++)
                    if (DIM % 32 == 0 || Quads::channel(i) < DIM)
                        squares[j] = fmaf(x[i][j], x[i][j], squares[j]);
                squares[j] = sum_of<TEAM_LANES>(squares[j]);
            }
            float total = (squares[0] + squares[2]) + (squares[1] + squares[3]);
            scale = rsqrtf(fmaf(total, 1.0f / DIM, eps));
        }
        auto weighted = [&](int i, int j) { return NORMED ? x[i][j] * loaded.weight[i][j] : x[i][j]; };
        Quads quads = {};
        UNROLLED for (int i = 0; i < EACH; i++) {
            float kept[4];
            UNROLLED for (int j = 0; j < 4; j++) {
                word at = partner(32 * i + j);
                float other = HAS_PARTNERS ? weighted(at / 32, at % 4) : loaded.others[i][j];
                kept[j] = fmaf(weighted(i, j), loaded.cos[i][j], other * loaded.sin[i][j]) * scale;
                if (QUERY_SCALE != 1 && vector >= FIRST_QUERY) kept[j] *= (float)QUERY_SCALE;
                // Attention multiplies the values of masked tokens by zero, so a NaN left in the
                // cache would break later sequences. A huge value breaks only its own: it overflows
                // the next gemm's input, and the sampler then reports the NaN logits.
                if (vector < FIRST_KEY) kept[j] = fabsf(x[i][j]) < 1e38f ? x[i][j] : 1e38f;
            }
            if (DIM % 32 == 0 || Quads::channel(i) < DIM)
                quads.bits[i] = {as_bfloat16s(kept[0], kept[1]), as_bfloat16s(kept[2], kept[3])};
        }
        return quads;
    }

    DEVICE float gate_logit(word row, word head) const {
        return sum(row, (FIRST_QUERY + HEADS) * DIM + head);
    }
};

DEVICE float softplus(float z) {
    float small = __expf(-fabsf(z));
    float rest =
        small < 0.03f ? small * fmaf(small, fmaf(small, 1.0f / 3, -0.5f), 1) : __logf(1 + small);
    return __fadd_rn(fmaxf(z, 0), rest);
}

// Where a token's key or value lies in its page of the cache.
DEVICE half* cached(const PagedKV& kv, word vector, int page, word token) {
    word plane = vector < FIRST_KEY ? KV_HEADS + vector : vector - FIRST_KEY;
    return kv.at(plane, page) + token * DIM;
}
