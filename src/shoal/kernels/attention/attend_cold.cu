// Prefill attention straight from quantised pages, with both products in int8.
//
// A block unpacks each page once into shared memory, in the order that `mma` wants. Each of its
// warps has BLOCKS blocks of 16 queries, and lane 4g + t has rows g and g + 8 of each block.
// Of a page, that lane has the scores of tokens 16t to 16t + 15.
//
// A value's scale is folded into its softmax weight. A query's weights in one page are then rounded
// to bytes, with the largest at 255, so that no page is too faint to count. The pages' sums are
// added in float32. Values are shifted to be unsigned, because a sum that is not negative
// needs no conversion: its bits, read as a float, are that number times 2**-149.
constexpr int WARPS = 4, THREADS = 32 * WARPS, QUERIES = 16 * BLOCKS * WARPS, ROWS = 2 * BLOCKS;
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

struct Page {
    uint4 keys[8][STEPS / 2][32];     // 8 tokens by 64 channels
    uint4 values[WIDTH / 16][2][32];  // 16 channels by 32 tokens
    // For each token. Lane t's are [0][t] to [3][t].
    float4 key_scales[4][4], key_offsets[4][4], log_scales[4][4], inverse_scales[4][4];
};

struct alignas(4 * ROWS) ByRow {
    float rows[ROWS];
};

struct Shared {
    Page page;
    uint4 queries[WARPS][BLOCKS][STEPS][32];
    // For the rows of lanes 4g to 4g + 3: their scores against each page's mean key, and their
    // scales.
    ByRow means[RUN][THREADS / 4], scales[THREADS / 4];
};

template <int COUNT>
DEVICE void load_words(word* to, const word* from) {
    if constexpr (COUNT == 2) {
        uint2 two = load2(from);
        to[0] = two.x, to[1] = two.y;
    } else {
    UNROLLED for (int i = 0; i < COUNT; i += 4) {
            uint4 four = stream4(from + i);
            UNROLLED for (int j = 0; j < 4; j++) to[i + j] = part(four, j);
        }
    }
}

DEVICE float lane_of(const float4& v, int i) {
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// One thread's share of a page, on its way to shared memory.
struct Share {
    static constexpr int KEY_WORDS = ROW_WORDS / 4, TURNS = (ROW_WORDS + 15) / 16;
    static constexpr int VALUES_AT = 2 * KEY_WORDS;
    word codes[VALUES_AT + 8 * TURNS];
    half scale;

    static DEVICE bool has_values() { return ROW_WORDS >= 16 || warp() < ROW_WORDS / 4; }
    // The first 64 threads have the values' scales, and the last 64 the keys'.
    static DEVICE bool has_value_scale() { return threadIdx.x < PAGE_TOKENS; }

    DEVICE void load_from(const char* keys, const char* values) {
        UNROLLED for (int turn = 0; turn < 2; turn++) {
            word token = lane_g() / 2 * 16 + 2 * (warp() + 4 * turn) + lane_g() % 2;
            const word* own = (const word*)keys + token * ROW_WORDS + lane_t() * KEY_WORDS;
            load_words<KEY_WORDS>(codes + turn * KEY_WORDS, own);
        }
        if (has_values()) {
            word token = 16 * lane_t() + 8 * (warp() % 2), column = warp() / 2 * 8 + lane_g();
            const word* own = (const word*)values + token * ROW_WORDS + column;
            UNROLLED for (int i = 0; i < 8 * TURNS; i++)
                codes[VALUES_AT + i] = load(own + i % 8 * ROW_WORDS + i / 8 * 16);
        }
        scale =
            ((const half*)((has_value_scale() ? values : keys) + LEVEL_BYTES))[threadIdx.x % PAGE_TOKENS];
    }

    DEVICE void unpack_to(Page& page) const {
        UNROLLED for (int turn = 0; turn < 2; turn++) {
            auto levels = [&](int i) {
                if (BITS == 8) return codes[turn * KEY_WORDS + i];
                word two = codes[turn * KEY_WORDS + i / 2];
                return and_or(i % 2 ? two : two << 4, 0xF0F0F0F0, 0x08080808);
            };
            UNROLLED for (int i = 0; i < 2 * STEPS; i += 4)
                page.keys[warp() + 4 * turn][i / 4][lane()] =
                    {levels(i), levels(i + 1), levels(i + 2), levels(i + 3)};
        }
        if (has_values())
            UNROLLED for (int turn = 0; turn < TURNS; turn++) unpack_values(page, turn);
        word token = threadIdx.x % PAGE_TOKENS,
            at = token % 16 / 4 * 16 + token / 16 * 4 + token % 4;
        float own = bfloat16_of(scale, 0);
        if (has_value_scale()) {
            float octaves = log_two(own + 1e-20f);  // a value of all zeros has a scale of zero
            ((float*)page.log_scales)[at] = octaves;
            ((float*)page.inverse_scales)[at] = power_of_two(-octaves);
        } else {
            ((float*)page.key_scales)[at] = own, ((float*)page.key_offsets)[at] = -BIAS * own;
        }
    }

    // `mma` wants four tokens of one channel in a word, so each 4 by 4 bytes are transposed.
    DEVICE void unpack_values(Page& page, int turn) const {
        word across[4][2];
        UNROLLED for (int i = 0; i < 4; i++) {
            const word* four = codes + VALUES_AT + 8 * turn + i / 2 * 4;
            word which = i % 2 ? 0x7362 : 0x5140;
            word early = __byte_perm(four[0], four[1], which),
                late = __byte_perm(four[2], four[3], which);
            across[i % 2 * 2][i / 2] = __byte_perm(early, late, 0x5410);
            across[i % 2 * 2 + 1][i / 2] = __byte_perm(early, late, 0x7632);
        }
        UNROLLED for (int i = 0; i < 16 / BITS; i++) {
            // Flipping a code's sign bit makes it unsigned. A nibble stays where it is in its byte.
            auto unsigned_codes = [&](int channel, int tokens) {
                word own = across[i % 2 * 2 + channel][tokens];
                return BITS == 8 ? own ^ 0x80808080 : (own ^ 0x88888888) & 0x0F0F0F0Fu << i / 2 * 4;
            };
            word pair = (warp() / 2 + 2 * turn) * 2 + i % 2 + i / 2 * STEPS;
            page.values[pair][warp() % 2][lane()] = {
                unsigned_codes(0, 0), unsigned_codes(0, 1),
                unsigned_codes(1, 0), unsigned_codes(1, 1)
            };
        }
    }
};

// Quantising subtracted each page's mean key, so the queries' products with it are added back.
// `blocks` are the keys of the run's pages g, g + 8 and so on.
DEVICE void score_means(const Tile& tile, const char* const (&blocks)[RUN / 8], Shared& shared) {
    float products[BLOCKS][RUN / 8][4] = {};
    UNROLLED for (int i = 0; i < STEPS; i++) {
        uint4 q[ROWS], means[RUN / 8];
        UNROLLED for (int n = 0; n < RUN / 8; n++)
            means[n] = *((const uint4*)(blocks[n] + VALUE_BYTES) + 4 * i + lane_t());
        UNROLLED for (int row = 0; row < ROWS; row++) {
            const half* query =
                tile.a.queries + tile.index(8 * (ROWS * warp() + row) + lane_g()) * DIM;
            q[row] =
                32 * i + 8 * lane_t() < DIM ? *((const uint4*)query + 4 * i + lane_t()) : uint4{};
        }
        UNROLLED for (int b = 0; b < BLOCKS; b++)
            UNROLLED for (int j = 0; j < 4; j += 2) {
                uint4 top = q[2 * b], bottom = q[2 * b + 1];
                word rows[4] =
                    {part(top, j), part(bottom, j), part(top, j + 1), part(bottom, j + 1)};
                UNROLLED for (int n = 0; n < RUN / 8; n++)
                    mma_bfloat16(products[b][n], rows, part(means[n], j), part(means[n], j + 1));
            }
    }
    UNROLLED for (int i = 0; i < RUN / 4; i++) {
        ByRow scores;
        UNROLLED for (int row = 0; row < ROWS; row++)
            scores.rows[row] = products[row / 2][i / 2][row % 2 * 2 + i % 2] * float(SCALE);
        shared.means[i / 2 * 8 + 2 * lane_t() + i % 2][threadIdx.x / 4] = scores;
    }
}

// A lane's running sums, for its ROWS queries. All are relative to 2**reference.
struct Sums {
    float reference[ROWS], total[ROWS] = {};
    float offset[ROWS] = {};  // this lane's part of the weights' sum, by which values are centred
    float acc[ROWS][WIDTH / 8][2] = {};

    // The page's scores in base 2, plus the logarithm of each value's scale.
    DEVICE void score(const Shared& shared, const Page& page, float (&scores)[ROWS][16]) const {
        int sums[BLOCKS][8][4];
        UNROLLED for (int i = 0; i < 32 * BLOCKS; i++) sums[i / 32][i / 4 % 8][i % 4] = BIAS_BITS;
        UNROLLED for (int step = 0; step < STEPS; step += 2) {
            word q[BLOCKS][2][4];
            UNROLLED for (int i = 0; i < 2 * BLOCKS; i++) {
                uint4 four = shared.queries[warp()][i / 2][step + i % 2][lane()];
                UNROLLED for (int j = 0; j < 4; j++) q[i / 2][i % 2][j] = part(four, j);
            }
            UNROLLED for (int n = 0; n < 8; n++) {
                uint4 keys = page.keys[n][step / 2][lane()];
                UNROLLED for (int i = 0; i < 2; i++)
                    UNROLLED for (int b = 0; b < BLOCKS; b++)
                        mma_int8(sums[b][n], q[b][i], part(keys, 2 * i), part(keys, 2 * i + 1));
            }
        }
        ByRow query_scales = shared.scales[threadIdx.x / 4];
        UNROLLED for (int first = 0; first < 16; first += 4) {
            float4 scales = page.key_scales[first / 4][lane_t()],
                   offsets = page.key_offsets[first / 4][lane_t()],
                   logs = page.log_scales[first / 4][lane_t()];
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int i = 0; i < 4; i++) {
                    float sum =
                        __uint_as_float(sums[row / 2][(first + i) / 2][row % 2 * 2 + i % 2]);
                    float product = fmaf(sum, lane_of(scales, i), lane_of(offsets, i));
                    scores[row][first + i] =
                        fmaf(product, query_scales.rows[row], lane_of(logs, i));
                }
        }
    }

    // Rounds the page's weights to bytes, and gives the factor on each query's sums for this page.
    DEVICE void weigh(
        const Page& page, ByRow means, float (&scores)[ROWS][16],
        word (&weights)[BLOCKS][2][4], float (&factors)[ROWS]
    ) {
        float peaks[ROWS], levels[ROWS], totals[ROWS] = {};
        word rounded_sums[ROWS] = {};
        bool overflows = false;
        UNROLLED for (int row = 0; row < ROWS; row++) {
            peaks[row] = scores[row][0];
            UNROLLED for (int i = 1; i < 16; i++) peaks[row] = fmaxf(peaks[row], scores[row][i]);
            peaks[row] = max_of<4>(peaks[row]);
            levels[row] = peaks[row] + means.rows[row];
            overflows |= levels[row] > reference[row] + HEADROOM || fabsf(peaks[row]) > MILD;
        }
        if (__any_sync(ALL_LANES, overflows))  // seldom, after the first page
            UNROLLED for (int row = 0; row < ROWS; row++) {
                float raised =
                    levels[row] > reference[row] + HEADROOM ? levels[row] : reference[row];
                float decay = power_of_two(reference[row] - raised);
                reference[row] = raised, total[row] *= decay, offset[row] *= decay;
                UNROLLED for (auto& two : acc[row]) two[0] *= decay, two[1] *= decay;
                float excess = fabsf(peaks[row]) > MILD ? peaks[row] : 0;
                UNROLLED for (float& score : scores[row]) score -= excess;
                peaks[row] -= excess;
            }
        float to_bytes[ROWS];
        UNROLLED for (int row = 0; row < ROWS; row++)
            to_bytes[row] = 255 * power_of_two(-peaks[row]);
        UNROLLED for (int first = 0; first < 16; first += 4) {
            float4 inverses = page.inverse_scales[first / 4][lane_t()];
            UNROLLED for (int row = 0; row < ROWS; row++) {
                word rounded[4];
                UNROLLED for (int i = 0; i < 4; i++) {
                    float weight = power_of_two(scores[row][first + i]);
                    totals[row] = fmaf(weight, lane_of(inverses, i), totals[row]);
                    rounded[i] = __float_as_uint(fmaf(weight, to_bytes[row], BIAS));
                }
                word four = __byte_perm(
                    __byte_perm(rounded[0], rounded[1], 0x40),
                    __byte_perm(rounded[2], rounded[3], 0x40), 0x5410
                );
                weights[row / 2][first / 8][first / 4 % 2 * 2 + row % 2] = four;
                rounded_sums[row] = __dp4a(four, 0x01010101u, rounded_sums[row]);
            }
        }
        UNROLLED for (int row = 0; row < ROWS; row++) {
            float factor = power_of_two(levels[row] - reference[row]);
            total[row] = fmaf(totals[row] * to_bytes[row], factor, total[row]);
            factors[row] = factor * BOOST;
            offset[row] = fmaf(__uint_as_float(rounded_sums[row]), factors[row], offset[row]);
        }
    }

    DEVICE void add_values(
        const Page& page, const word (&weights)[BLOCKS][2][4], const float (&factors)[ROWS]
    ) {
        UNROLLED for (int pair = 0; pair < WIDTH / 16; pair++) {
            int sums[BLOCKS][2][4] = {};
            UNROLLED for (int step = 0; step < 2; step++) {
                uint4 values = page.values[pair][step][lane()];
                UNROLLED for (int n = 0; n < 2; n++)
                    UNROLLED for (int b = 0; b < BLOCKS; b++)
                        mma_uint8(sums[b][n], weights[b][step],
                            part(values, 2 * n), part(values, 2 * n + 1));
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
            float whole = sum_of<4>(total[row]),
                centre = (BITS == 8 ? 128 : 120) * sum_of<4>(offset[row]);
            if (query >= tile.queries) continue;
            if (!lane_t()) tile.a.lse[tile.result(query)] = reference[row] + log_two(whole / 255);
            float scale = UNBOOST / whole;
            UNROLLED for (int i = 0; i < STEPS; i++) {
                float unit = BITS == 4 && i < STEPS / 2 ? 16 : 1;  // of a low nibble, in levels
                auto one = [&](int j, int k) {
                    return fmaf(acc[row][4 * i + j][k], unit, -centre) * scale;
                };
                auto two = [&](int j, int k) { return as_bfloat16s(one(j, k), one(j + 1, k)); };
                *((uint4*)(tile.a.out + tile.result(query) * WIDTH) + 4 * i + lane_t()) = {
                    two(0, 0), two(2, 0), two(0, 1), two(2, 1)
                };
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) attend_cold(const Arguments a) {
    let_next_start(), await_previous();
    Shared& shared = *(Shared*)shared_memory();
    Tile tile(a);
    if (tile.skip_if_empty()) return;

    Sums sums;
    UNROLLED for (int row = 0; row < ROWS; row++) {
        word index = tile.index(8 * (ROWS * warp() + row) + lane_g());
        sums.reference[row] = -1e30f;
        if (!lane_t()) shared.scales[threadIdx.x / 4].rows[row] = a.scales[index] * float(SCALE);
        // The lane takes the channels that it has of a key. At 4 bits those lie in both halves.
        const word* levels = a.levels + index * (WIDTH / 4) + lane_t() * Share::KEY_WORDS;
        UNROLLED for (int i = 0; i < 2 * STEPS; i++)
            ((word*)&shared.queries[warp()][row / 2][i / 2][lane()])[i % 2 * 2 + row % 2] =
                levels[BITS == 8 ? i : i / 2 + i % 2 * WIDTH / 8];
    }

    // Lane n knows where the run's page n is, and so the first pages of the next run too.
    word entry, record;
    auto look_up = [&](int first) {
        int number = tile.number(first + lane()), physical = tile.physical(number);
        record = tile.record(number, physical), entry = tile.kv_head * a.physical_pages + physical;
    };
    auto record_of = [&](int n) {
        return a.records + (unsigned long long)__shfl_sync(ALL_LANES, record, n) * RECORD;
    };
    auto keys_of = [&](int n) {
        if (BITS == 8) return record_of(n);
        return a.index + (unsigned long long)__shfl_sync(ALL_LANES, entry, n) * KEY_BYTES;
    };
    Share share;
    Page& page = shared.page;
    auto load = [&](int n) { share.load_from(keys_of(n), record_of(n) + RECORD - VALUE_BYTES); };
    look_up(tile.first);
    load(0);
    share.unpack_to(page);
    ROLLED for (int first = tile.first; first < tile.end; first += RUN) {
        look_up(first);
        const char* blocks[RUN / 8];
        UNROLLED for (int i = 0; i < RUN / 8; i++) blocks[i] = keys_of(8 * i + lane_g());
        __syncwarp();
        score_means(tile, blocks, shared);
        ROLLED for (int n = 0, pages = min(tile.end - first, RUN); n < pages; n++) {
            float scores[ROWS][16], factors[ROWS];
            word weights[BLOCKS][2][4];
            __syncthreads();
            load(n + 1);  // it waits in registers while this page is in use
            sums.score(shared, page, scores);
            sums.weigh(page, shared.means[n][threadIdx.x / 4], scores, weights, factors);
            // Ask L2 for a later page, in case this block is the first to read it.
            const char *keys = keys_of(n + 4), *values = record_of(n + 4) + RECORD - VALUE_BYTES;
            word line = threadIdx.x % 64 * 128;
            if (line < VALUE_BYTES) prefetch((threadIdx.x < 64 ? keys : values) + line);
            sums.add_values(page, weights, factors);
            __syncthreads();
            share.unpack_to(page);
        }
    }
    sums.store(tile);
}
