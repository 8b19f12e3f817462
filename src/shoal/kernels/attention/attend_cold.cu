// Prefill attention straight from quantised pages, with both products in int8.
//
// A block unpacks each page once into shared memory, in the order that `mma` wants. Each of its
// four warps has BLOCKS blocks of 16 queries, and lane 4g + t has rows g and g + 8 of each block.
// Of a page, that lane has the scores of tokens 16t to 16t + 15.
//
// A value's scale is folded into its softmax weight. A query's weights in one page are then rounded
// to bytes, with the largest at 255, so that no page is too faint to count. The pages' sums are
// added in float32. Values are made unsigned by adding 128, because a sum that is not negative
// needs no conversion: its bits, read as a float, are that number times 2**-149.
constexpr int WARPS = 4, THREADS = 32 * WARPS, BLOCKS = QUERIES / (16 * WARPS), ROWS = 2 * BLOCKS;
#include <cold.cuh>

constexpr int STEPS = WIDTH / 32;  // of 32 channels, which is what one `mma` takes
constexpr int ROW_WORDS = WIDTH * BITS / 32, LEVEL_BYTES = 4 * ROW_WORDS * PAGE_TOKENS;
constexpr int VALUE_BYTES = LEVEL_BYTES + 2 * PAGE_TOKENS, KEY_BYTES = VALUE_BYTES + 2 * WIDTH;
constexpr int RECORD = VALUE_BYTES + (BITS == 8 ? KEY_BYTES : 0);
constexpr int RUN = 16;  // pages whose places and mean keys are looked up together

// An integer n under 2**22, added to these bits, reads as the float BIAS + n.
constexpr int BIAS_BITS = 0x4B400000;
constexpr float BIAS = 12582912;
constexpr float HEADROOM = 20;  // octaves by which a page may outweigh the sums' reference
constexpr float MILD = 50;      // a page whose top score is within this of 0 needs no subtraction
constexpr float BOOST = 0x1p100f, UNBOOST = 0x1p49f;  // between them, they undo the 2**-149

struct Shared {
    uint4 queries[WARPS][BLOCKS][STEPS][32];
    uint4 keys[8][STEPS / 2][32];     // 8 tokens by 64 channels
    uint4 values[WIDTH / 16][2][32];  // 16 channels by 32 tokens
    // For each token. Lane t's are [0][t] to [3][t].
    float4 key_scales[4][4], key_offsets[4][4], log_scales[4][4], inverse_scales[4][4];
    float means[QUERIES][RUN + 1];  // each query's score against each page's mean key
};

struct Place {
    const char *keys, *values;
};

template <int COUNT>
DEVICE void load_words(word* to, const word* from) {
    if constexpr (COUNT == 2) {
        uint2 two = load2(from);
        to[0] = two.x, to[1] = two.y;
    } else UNROLLED for (int i = 0; i < COUNT; i += 4) {
            uint4 four = stream4(from + i);
            UNROLLED for (int j = 0; j < 4; j++) to[i + j] = part(four, j);
        }
}

// The levels of the low or the high nibbles of four codes.
DEVICE word levels_of(word codes, bool high) {
    return and_or(high ? codes : codes << 4, 0xF0F0F0F0, 0x08080808);
}

DEVICE float lane_of(const float4& v, int i) {
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// One thread's share of a page, on its way to shared memory.
struct Share {
    static constexpr int VALUE_UNITS = ROW_WORDS / 4, TURNS = (VALUE_UNITS + WARPS - 1) / WARPS;
    word keys[2][ROW_WORDS / 4], values[TURNS][8];
    half scale;

    static DEVICE bool has(int turn) { return VALUE_UNITS >= WARPS || warp() < VALUE_UNITS; }

    DEVICE void load_from(Place page) {
        UNROLLED for (int turn = 0; turn < 2; turn++) {
            word token = lane_g() / 2 * 16 + 2 * (warp() + WARPS * turn) + lane_g() % 2;
            const word* own = (const word*)page.keys + token * ROW_WORDS + lane_t() * STEPS;
            load_words<STEPS>(keys[turn], own);
            if (BITS == 8) load_words<STEPS>(keys[turn] + STEPS, own + 4 * STEPS);
        }
        word token = 16 * lane_t() + 8 * (warp() % 2), column = warp() / 2 * 8 + lane_g();
        const word* own = (const word*)page.values + token * ROW_WORDS + column;
        UNROLLED for (int turn = 0; turn < TURNS; turn++)
            UNROLLED for (int i = 0; i < 8; i++)
                if (has(turn)) values[turn][i] = load(own + i * ROW_WORDS + 16 * turn);
        const char* block = threadIdx.x < PAGE_TOKENS ? page.keys : page.values;
        scale = ((const half*)(block + LEVEL_BYTES))[threadIdx.x % PAGE_TOKENS];
    }

    DEVICE void unpack_to(Shared& shared) const {
        UNROLLED for (int turn = 0; turn < 2; turn++) {
            auto levels = [&](int step, bool high) {
                if (BITS == 8) return keys[turn][step + high * STEPS];
                return levels_of(keys[turn][step], high);
            };
            UNROLLED for (int i = 0; i < STEPS; i += 2)
                shared.keys[warp() + WARPS * turn][i / 2][lane()] = {
                    levels(i, false), levels(i, true), levels(i + 1, false), levels(i + 1, true)
                };
        }
        // `mma` wants four tokens of one channel in a word, so each 4 by 4 bytes are transposed.
        UNROLLED for (int turn = 0; turn < TURNS; turn++) {
            if (!has(turn)) continue;
            word across[4][2];
            UNROLLED for (int i = 0; i < 4; i++) {
                const word* four = values[turn] + i / 2 * 4;
                word which = i % 2 ? 0x7362 : 0x5140;
                word early = __byte_perm(four[0], four[1], which),
                     late = __byte_perm(four[2], four[3], which);
                across[i % 2 * 2][i / 2] = __byte_perm(early, late, 0x5410);
                across[i % 2 * 2 + 1][i / 2] = __byte_perm(early, late, 0x7632);
            }
            UNROLLED for (int i = 0; i < 16 / BITS; i++) {
                auto levels = [&](int channel, int tokens) {
                    word codes = across[i % 2 * 2 + channel][tokens];  // its sign bits add the 128
                    return BITS == 8 ? codes ^ 0x80808080 : levels_of(codes ^ 0x88888888, i / 2);
                };
                word pair = (warp() / 2 + 2 * turn) * 2 + i % 2 + i / 2 * STEPS;
                shared.values[pair][warp() % 2][lane()] = {
                    levels(0, 0), levels(0, 1), levels(1, 0), levels(1, 1)
                };
            }
        }
        word token = threadIdx.x % PAGE_TOKENS, at = token % 16 / 4 * 16 + token / 16 * 4 + token % 4;
        float own = bfloat16_of(scale, 0);
        if (threadIdx.x < PAGE_TOKENS) {
            ((float*)shared.key_scales)[at] = own, ((float*)shared.key_offsets)[at] = -BIAS * own;
        } else {
            float octaves = log_two(own + 1e-20f);  // a value of all zeros has a scale of zero
            ((float*)shared.log_scales)[at] = octaves;
            ((float*)shared.inverse_scales)[at] = power_of_two(-octaves);
        }
    }
};

// Quantising subtracted each page's mean key, so the queries' products with it are added back.
// `block` is the block of keys of the run's page that has this lane's number.
DEVICE void score_means(const Tile& tile, const char* const (&blocks)[RUN / 8], Shared& shared) {
    float products[BLOCKS][RUN / 8][4] = {};
    UNROLLED for (int i = 0; i < STEPS; i++) {
        uint4 q[ROWS], means[RUN / 8];
        UNROLLED for (int n = 0; n < RUN / 8; n++)
            means[n] = *((const uint4*)(blocks[n] + VALUE_BYTES) + 4 * i + lane_t());
        UNROLLED for (int row = 0; row < ROWS; row++) {
            const half* query = tile.a.queries + tile.index(8 * (ROWS * warp() + row) + lane_g()) * DIM;
            q[row] = 32 * i + 8 * lane_t() < DIM ? *((const uint4*)query + 4 * i + lane_t()) : uint4{};
        }
        UNROLLED for (int b = 0; b < BLOCKS; b++)
            UNROLLED for (int j = 0; j < 4; j += 2) {
                uint4 top = q[2 * b], bottom = q[2 * b + 1];
                word rows[4] = {part(top, j), part(bottom, j), part(top, j + 1), part(bottom, j + 1)};
                UNROLLED for (int n = 0; n < RUN / 8; n++)
                    mma_bfloat16(products[b][n], rows, part(means[n], j), part(means[n], j + 1));
            }
    }
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int i = 0; i < RUN / 4; i++)
            shared.means[8 * (ROWS * warp() + row) + lane_g()][i / 2 * 8 + 2 * lane_t() + i % 2] =
                products[row / 2][i / 2][row % 2 * 2 + i % 2] * float(SCALE);
}

// A lane's running sums, for its ROWS queries. All are relative to 2**reference.
struct Sums {
    float query_scales[ROWS], reference[ROWS], total[ROWS] = {};
    float offset[ROWS] = {};  // this lane's part of the weights' sum, which takes the 128 off again
    float acc[ROWS][WIDTH / 8][2] = {};

    // The page's scores in base 2, plus the logarithm of each value's scale.
    DEVICE void score(const Shared& shared, float (&scores)[ROWS][16]) const {
        int sums[BLOCKS][8][4];
        UNROLLED for (int i = 0; i < 32 * BLOCKS; i++) sums[i / 32][i / 4 % 8][i % 4] = BIAS_BITS;
        UNROLLED for (int step = 0; step < STEPS; step += 2) {
            word q[BLOCKS][2][4];
            UNROLLED for (int i = 0; i < 2 * BLOCKS; i++) {
                uint4 four = shared.queries[warp()][i / 2][step + i % 2][lane()];
                UNROLLED for (int j = 0; j < 4; j++) q[i / 2][i % 2][j] = part(four, j);
            }
            UNROLLED for (int n = 0; n < 8; n++) {
                uint4 keys = shared.keys[n][step / 2][lane()];
                UNROLLED for (int i = 0; i < 2; i++)
                    UNROLLED for (int b = 0; b < BLOCKS; b++)
                        mma_int8(sums[b][n], q[b][i], part(keys, 2 * i), part(keys, 2 * i + 1));
            }
        }
        UNROLLED for (int first = 0; first < 16; first += 4) {
            float4 scales = shared.key_scales[first / 4][lane_t()],
                   offsets = shared.key_offsets[first / 4][lane_t()],
                   logs = shared.log_scales[first / 4][lane_t()];
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int i = 0; i < 4; i++) {
                    float sum = __uint_as_float(sums[row / 2][(first + i) / 2][row % 2 * 2 + i % 2]);
                    float product = fmaf(sum, lane_of(scales, i), lane_of(offsets, i));
                    scores[row][first + i] = fmaf(product, query_scales[row], lane_of(logs, i));
                }
        }
    }

    // Rounds the page's weights to bytes, and gives the factor on each query's sums for this page.
    DEVICE void weigh(
        const Shared& shared, int page, float (&scores)[ROWS][16],
        word (&weights)[BLOCKS][2][4], float (&factors)[ROWS]
    ) {
        float peaks[ROWS], levels[ROWS], totals[ROWS] = {};
        word rounded_sums[ROWS] = {};
        bool overflows = false;
        UNROLLED for (int row = 0; row < ROWS; row++) {
            peaks[row] = scores[row][0];
            UNROLLED for (int i = 1; i < 16; i++) peaks[row] = fmaxf(peaks[row], scores[row][i]);
            peaks[row] = max_of<4>(peaks[row]);
            levels[row] = peaks[row] + shared.means[8 * (ROWS * warp() + row) + lane_g()][page];
            overflows |= levels[row] > reference[row] + HEADROOM || fabsf(peaks[row]) > MILD;
        }
        if (__any_sync(ALL_LANES, overflows))  // seldom, after the first page
            UNROLLED for (int row = 0; row < ROWS; row++) {
                float raised = levels[row] > reference[row] + HEADROOM ? levels[row] : reference[row];
                float decay = power_of_two(reference[row] - raised);
                reference[row] = raised, total[row] *= decay, offset[row] *= decay;
                UNROLLED for (auto& two : acc[row]) two[0] *= decay, two[1] *= decay;
                float excess = fabsf(peaks[row]) > MILD ? peaks[row] : 0;
                UNROLLED for (float& score : scores[row]) score -= excess;
                peaks[row] -= excess;
            }
        float to_bytes[ROWS];
        UNROLLED for (int row = 0; row < ROWS; row++) to_bytes[row] = 255 * power_of_two(-peaks[row]);
        UNROLLED for (int first = 0; first < 16; first += 4) {
            float4 inverses = shared.inverse_scales[first / 4][lane_t()];
            UNROLLED for (int row = 0; row < ROWS; row++) {
                word rounded[4];
                UNROLLED for (int i = 0; i < 4; i++) {
                    float weight = power_of_two(scores[row][first + i]);
                    totals[row] = fmaf(weight, lane_of(inverses, i), totals[row]);
                    rounded[i] = __float_as_uint(fmaf(weight, to_bytes[row], BIAS));
                }
                word four = __byte_perm(
                    __byte_perm(rounded[0], rounded[1], 0x40), __byte_perm(rounded[2], rounded[3], 0x40),
                    0x5410
                );
                weights[row / 2][first / 8][first / 4 % 2 * 2 + row % 2] = four;
                rounded_sums[row] = __dp4a(four, 0x01010101u, rounded_sums[row]);
            }
        }
        UNROLLED for (int row = 0; row < ROWS; row++) {
            float factor = power_of_two(levels[row] - reference[row]);
            total[row] = fmaf(totals[row] * to_bytes[row], factor, total[row]), factors[row] = factor * BOOST;
            offset[row] = fmaf(__uint_as_float(rounded_sums[row]), factors[row], offset[row]);
        }
    }

    DEVICE void add_values(
        const Shared& shared, const word (&weights)[BLOCKS][2][4], const float (&factors)[ROWS]
    ) {
        UNROLLED for (int pair = 0; pair < WIDTH / 16; pair++) {
            int sums[BLOCKS][2][4] = {};
            UNROLLED for (int step = 0; step < 2; step++) {
                uint4 values = shared.values[pair][step][lane()];
                UNROLLED for (int n = 0; n < 2; n++)
                    UNROLLED for (int b = 0; b < BLOCKS; b++)
                        mma_uint8(sums[b][n], weights[b][step], part(values, 2 * n), part(values, 2 * n + 1));
            }
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int i = 0; i < 4; i++) {
                    float sum = __uint_as_float(sums[row / 2][i / 2][row % 2 * 2 + i % 2]);
                    float& own = acc[row][2 * pair + i / 2][i % 2];
                    own = __uint_as_float(unhoisted(__float_as_uint(fmaf(sum, factors[row], own))));
                }
        }
    }

    // acc[row][4i + j][k] is channel 32i + 8t + 4k + j, still rotated.
    DEVICE void store(const Tile& tile) const {
        UNROLLED for (int row = 0; row < ROWS; row++) {
            int query = 8 * (ROWS * warp() + row) + lane_g();
            float whole = sum_of<4>(total[row]), centre = 128 * sum_of<4>(offset[row]);
            if (query >= tile.queries) continue;
            if (!lane_t()) tile.a.lse[tile.result(query)] = reference[row] + log_two(whole / 255);
            float scale = UNBOOST / whole;
            UNROLLED for (int i = 0; i < STEPS; i++) {
                auto two = [&](int j, int k) {
                    return as_bfloat16s(
                        (acc[row][4 * i + j][k] - centre) * scale,
                        (acc[row][4 * i + j + 1][k] - centre) * scale
                    );
                };
                *((uint4*)(tile.a.out + tile.result(query) * WIDTH) + 4 * i + lane_t()) = {
                    two(0, 0), two(2, 0), two(0, 1), two(2, 1)
                };
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend_cold(const Arguments a) {
    let_next_start(), await_previous();
    Shared& shared = *(Shared*)shared_memory();
    Tile tile(a);
    if (tile.skip_if_empty()) return;

    Sums sums;
    UNROLLED for (int row = 0; row < ROWS; row++) {
        word index = tile.index(8 * (ROWS * warp() + row) + lane_g());
        sums.query_scales[row] = a.scales[index] * float(SCALE), sums.reference[row] = -1e30f;
        const word* levels = a.levels + index * (WIDTH / 4) + lane_t() * STEPS;
        UNROLLED for (int i = 0; i < 2 * STEPS; i++)  // a channel of the low half, and of the high
            ((word*)&shared.queries[warp()][row / 2][i / 2][lane()])[i % 2 * 2 + row % 2] =
                levels[i / 2 + i % 2 * WIDTH / 8];
    }

    // Lane n knows where the run's page n is, and so the first pages of the next run too.
    int physical, record;
    auto look_up = [&](int first) {
        int number = tile.number(first + lane());
        physical = tile.physical(number), record = tile.record(number, physical);
        physical += tile.kv_head * a.physical_pages;
    };
    auto place_of = [&](int page) {
        const char* own = a.records + (long long)__shfl_sync(ALL_LANES, record, page) * RECORD;
        if (BITS == 8) return Place{own, own + KEY_BYTES};
        return Place{a.index + (long long)__shfl_sync(ALL_LANES, physical, page) * KEY_BYTES, own};
    };
    Share share;
    look_up(tile.first);
    share.load_from(place_of(0));
    share.unpack_to(shared);
    ROLLED for (int first = tile.first; first < tile.end; first += RUN) {
        look_up(first);
        const char* blocks[RUN / 8];
        UNROLLED for (int n = 0; n < RUN / 8; n++) blocks[n] = place_of(8 * n + lane_g()).keys;
        score_means(tile, blocks, shared);
        ROLLED for (int page = 0, pages = min(tile.end - first, RUN); page < pages; page++) {
            float scores[ROWS][16], factors[ROWS];
            word weights[BLOCKS][2][4];
            __syncthreads();
            sums.score(shared, scores);
            sums.weigh(shared, page, scores, weights, factors);
            // The next page waits in the registers that the scores have left.
            share.load_from(place_of(page + 1));
            if (PREFETCHES) {
                Place later = place_of(page + 2);
                word line = threadIdx.x % 64 * 128;
                if (line < VALUE_BYTES) prefetch((threadIdx.x < 64 ? later.keys : later.values) + line);
            }
            if (ORDERED) keep_order();
            sums.add_values(shared, weights, factors);
            if (ORDERED > 1) keep_order();
            __syncthreads();
            share.unpack_to(shared);
        }
    }
    sums.store(tile);
}
