// The online softmax of flash attention, over pages that pass through shared memory.
//
// A query's values never mix with another's, and a page that it cannot see leaves its bits
// as they were.
#pragma once
#include <paged.cuh>

constexpr int GROUP =
    HEADS / KV_HEADS;  // query heads for each KV head, and so queries for each row

// One head's channels, padded to avoid bank conflicts.
struct alignas(16) Vector {
    half channels[WIDTH + 8];
};
struct Page {
    Vector keys[PAGE_TOKENS], values[PAGE_TOKENS];
};
// The range of a page's tokens that a query may see.
struct View {
    int oldest, newest;
};

// Starts copying COUNT vectors. `source(a, b, d)` points at channel d of vector a + b.
template <int COUNT, int THREADS, class Source>
DEVICE void copy_vectors(Vector* to, Source source) {
    constexpr int LANES = WIDTH / 8, SWEEP = THREADS / LANES;
    word d = threadIdx.x % LANES * 8, own = threadIdx.x / LANES;
    bool present = DIM == WIDTH || d < DIM;
    UNROLLED for (int first = 0; first < COUNT; first += SWEEP)
        if (COUNT % SWEEP == 0 || first + own < COUNT)
            copy_async((to + own + first)->channels + d, source(first, own, present * d), present);
}

template <int THREADS>
DEVICE void copy_tokens(Vector* to, const half* page) {
    copy_vectors<PAGE_TOKENS, THREADS>(to, [&](int first, word own, word d) {
        return page + (own * DIM + d) + first * DIM;
    });
}

// SHARERS warps have the same queries. They divide a page's keys, and then the values' channels.
constexpr int CHANNELS = WIDTH / SHARERS;
DEVICE word sharer() { return warp() % SHARERS; }

// A warp's running sums for EIGHTS groups of 8 queries. Lane 4g + t has query g of each group.
struct Softmax {
    static constexpr int BLOCKS = (EIGHTS + 1) / 2;
    float peak[EIGHTS], total[EIGHTS] = {};  // the top score, and this lane's part of the sum
    float acc[BLOCKS][CHANNELS / 8][4] = {};

    DEVICE Softmax() {
        UNROLLED for (float& each : peak) each = -1e30f;
    }

    DEVICE float& sum(int eight, int n, int i) { return acc[eight / 2][n][eight % 2 * 2 + i]; }

    // Writes a query's result as entry `index` of a PartialAttention with STRIDE channels.
    template <int STRIDE>
    DEVICE void store(int eight, bool wanted, half* values, float* lse, word index) {
        float whole = sum_of<4>(total[eight]), weight = __fdividef(1, whole);
        if (!wanted) return;
        if (!lane_t()) lse[index] = __fadd_rn(peak[eight], log_two(whole));
        UNROLLED for (int n = 0; n < STRIDE / 8; n++)
            *((word*)(values + index * STRIDE) + 4 * n + lane_t()) =
                as_bfloat16s(sum(eight, n, 0) * weight, sum(eight, n, 1) * weight);
    }

    // Attends to one more page. If it is `masked`, `view(group)` says which tokens are visible.
    // `between` is called after the last use of the keys and before the first use of the values.
    template <class Views, class Between>
    DEVICE void add(
        const Vector* queries, Page& page, bool masked, Views view, Between between
    ) {
        constexpr int OWN = 8 / SHARERS;  // groups of 8 keys, for this warp
        float scores[BLOCKS][8][4] = {};
        const Vector* own_keys = page.keys + sharer() * 8 * OWN;
        UNROLLED for (int d = 0; d < WIDTH; d += 16) {
            word q[BLOCKS][4], keys[4];
            UNROLLED for (int b = 0; b < BLOCKS; b++)
                load_matrices(
                    q[b],
                    queries[16 * b + lane() % (EIGHTS > 1 ? 16 : 8)].channels + d + lane() / 16 * 8
                );
            UNROLLED for (int n = 0; n < OWN; n += 2) {
                load_matrices(
                    keys,
                    own_keys[8 * n + lane() / 16 * 8 + lane() % 8].channels + d + lane() / 8 % 2 * 8
                );
                UNROLLED for (int i = 0; i < 2 * BLOCKS; i++)
                    mma_bfloat16(
                        scores[i / 2][n + i % 2], q[i / 2], keys[i % 2 * 2], keys[i % 2 * 2 + 1]
                    );
            }
        }
        if constexpr (SHARERS > 1) {
            // The sharers pool their scores where the keys were.
            auto* pooled = (float4(*)[8][32])page.keys;
            __syncthreads();
            UNROLLED for (int n = 0; n < OWN; n++) {
                float* own = scores[0][n];
                pooled[warp() / SHARERS][sharer() * OWN + n][lane()] = {
                    own[0], own[1], own[2], own[3]
                };
            }
            __syncthreads();
            UNROLLED for (int n = 0; n < 8; n++) {
                float4 four = pooled[warp() / SHARERS][n][lane()];
                float* to = scores[0][n];
                to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
            }
        }
        auto score = [&](int eight, int i) -> float& {
            return scores[eight / 2][i / 2][eight % 2 * 2 + i % 2];
        };
        if (masked)
            UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
                View seen = view(eight);
                int from = seen.oldest - 2 * lane_t(), to = seen.newest - 2 * lane_t();
                UNROLLED for (int i = 0; i < 16; i++)
                    if (i / 2 * 8 + i % 2 < from || i / 2 * 8 + i % 2 > to) score(eight, i) = MINUS_INFINITY;
            }
        between();

        word weights[BLOCKS][4][4] = {};
        UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
            float best = score(eight, 0), exp_sum = 0;
            UNROLLED for (int i = 1; i < 16; i++) best = fmaxf(best, score(eight, i));
            best = fmaxf(peak[eight], __fmul_rn(max_of<4>(best), float(SCALE)));
            UNROLLED for (int i = 0; i < 16; i++)
                exp_sum += score(eight, i) = power_of_two(fmaf(score(eight, i), float(SCALE), -best));
            UNROLLED for (int n = 0; n < 8; n++)
                weights[eight / 2][n / 2][n % 2 * 2 + eight % 2] =
                    as_bfloat16s(score(eight, 2 * n), score(eight, 2 * n + 1));
            float decay = power_of_two(peak[eight] - best);
            peak[eight] = best, total[eight] = fmaf(total[eight], decay, exp_sum);
            UNROLLED for (int i = 0; i < CHANNELS / 4; i++) sum(eight, i / 2, i % 2) *= decay;
        }

        UNROLLED for (int k = 0; k < 4; k++)
            UNROLLED for (int n = 0; n < CHANNELS / 8; n += 2) {
                word values[4];
                load_transposed(
                    values, page.values[16 * k + lane() % 16].channels + sharer() * CHANNELS +
                                8 * n + lane() / 16 * 8
                );
                UNROLLED for (int i = 0; i < 2 * BLOCKS; i++)
                    mma_bfloat16(
                        acc[i / 2][n + i % 2], weights[i / 2][k], values[i % 2 * 2],
                        values[i % 2 * 2 + 1]
                    );
            }
    }
};
