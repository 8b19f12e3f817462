// From the QKV projection to queries and cached keys: head norms, rope and the gate.
#pragma once
#include <paged.cuh>

struct Rope {
    const float* sums;  // [rows, SUM_PARTS, stride]: values, keys, queries, gates
    const float *norm_weights, *factors;
    const int *positions, *slots;
    int stride;
    float eps;

    static constexpr int GROUP = HEADS / KV_HEADS, EACH = (DIM + 31) / 32;

    DEVICE float sum(word row, word output) const {
        float total = 0;
        UNROLLED for (int i = 0; i < SUM_PARTS; i++)
            total += sums[(row * SUM_PARTS + i) * stride + output];
        return total;
    }

    // WARPS warps handle one KV head of a row. Its members are the value (0), the key (1), and the
    // queries of its group. `started` is called once the loads have been issued.
    template <class Started>
    DEVICE void apply(
        word row, word kv_head, const PagedKV& kv, half* queries, float* gates, Started started
    ) const {
        constexpr int TURNS = (GROUP + 2 + WARPS - 1) / WARPS;
        int position = positions[row], slot = slots[row], first = warp();
        float x[TURNS][EACH], y[TURNS][EACH], cos[EACH], sin[EACH], norm_weight[2][2][EACH];
        UNROLLED for (int i = 0; i < EACH; i++) {
            word d = DIM % 32 ? min(32 * i + (int)lane(), DIM - 1) : 32 * i + lane();
            word partner = INTERLEAVED       ? d ^ 1
                           : d < ROTATED / 2 ? d + ROTATED / 2
                                             : d - ROTATED / 2;
            cos[i] = factors[2 * row * DIM + d], sin[i] = factors[(2 * row + 1) * DIM + d];
            UNROLLED for (int kind = 0; kind < 2; kind++) {
                norm_weight[kind][0][i] = NORMED ? norm_weights[kind * DIM + d] : 1;
                norm_weight[kind][1][i] = NORMED ? norm_weights[kind * DIM + partner] : 1;
            }
            UNROLLED for (int turn = 0; turn < TURNS; turn++) {
                int member = min(first + turn * WARPS, GROUP + 1);
                word head = member < 2 ? member * KV_HEADS + kv_head
                                       : 2 * KV_HEADS + kv_head * GROUP + member - 2;
                x[turn][i] = sum(row, head * DIM + d), y[turn][i] = sum(row, head * DIM + partner);
            }
        }
        word gated = kv_head * GROUP + lane();
        bool has_gate = gates && first == WARPS - 1 && (int)lane() < GROUP;
        float z = has_gate ? sum(row, (2 * KV_HEADS + HEADS) * DIM + gated) : 0;
        keep_order();
        int page = kv.page(slot, max(position, 0) / PAGE_TOKENS);
        started();

        UNROLLED for (int turn = 0; turn < TURNS; turn++) {
            int member = first + turn * WARPS;
            if (member >= GROUP + 2 || (member < 2 && position < 0)) continue;
            float squares = 0;
            UNROLLED for (int i = 0; i < EACH; i++)
                if (DIM % 32 == 0 || 32 * i + lane() < DIM)
                    squares = fmaf(x[turn][i], x[turn][i], squares);
            float scale = NORMED ? rsqrtf(fmaf(sum_of<32>(squares), 1.0f / DIM, eps)) : 1;
            half* to = member < 2 ? kv.at((1 - member) * KV_HEADS + kv_head, page) +
                                        position % PAGE_TOKENS * DIM
                                  : queries + (row * HEADS + kv_head * GROUP + member - 2) * DIM;
            UNROLLED for (int i = 0; i < EACH; i++) {
                float own = x[turn][i] * (member < 2 ? norm_weight[0][0][i] : norm_weight[1][0][i]);
                float other = y[turn][i] * (member < 2 ? norm_weight[0][1][i] : norm_weight[1][1][i]);
                float kept = member ? fmaf(own, cos[i], other * sin[i]) * scale : x[turn][i];
                if (QUERY_SCALE != 1 && member >= 2) kept *= (float)QUERY_SCALE;
                // Attention multiplies the values of masked tokens by zero, so a NaN left in the
                // cache would break later sequences. A huge value breaks only its own: it overflows
                // the next gemm's input, and the sampler then reports the NaN logits.
                if (!member && !(fabsf(kept) < 1e38f)) kept = 1e38f;
                if (DIM % 32 == 0 || 32 * i + lane() < DIM)
                    to[32 * i + lane()] = as_bfloat16s(kept, 0);
            }
        }
        if (has_gate) {  // softplus
            float small = __expf(-fabsf(z));
            float rest = small < 0.03f ? small * fmaf(small, fmaf(small, 1.0f / 3, -0.5f), 1)
                                       : __logf(1 + small);
            gates[row * HEADS + gated] = __fadd_rn(fmaxf(z, 0), rest);
        }
    }
};
