// Decode attention over quantised cold pages. PageFormat in kv_quant/layout.py gives their layout.
//
// With PICKED, a block has one row, and reads the `count` pages that it picked. Without, it has a
// tile of one sequence's queries and sweeps. A row within `dense` pages then reads every cold page.
// A later one reads the latest `count`; if that is 0, it is left to the launch with PICKED.
// The grid is over tiles, splits and KV heads.
//
// Pages pass through shared memory as they are stored, and each warp unpacks them in registers for
// its EIGHTS groups of 8 queries. Lane 4g + t has query g's scores. The values are the left factor
// of the second product, so that 8 queries fill it: there the lane has queries 2t and 2t + 1.
constexpr int THREADS = 32 * WARPS, QUERIES = 8 * EIGHTS * WARPS;
#include <query_tile.cuh>

constexpr int STEPS = WIDTH / 32;           // of 32 channels, which is what an int8 `mma` takes
constexpr int CHUNKS = WIDTH * BITS / 128;  // of 16 bytes, in one token's levels
constexpr int LEVEL_BYTES = 16 * CHUNKS * PAGE_TOKENS;
constexpr int VALUE_BYTES = LEVEL_BYTES + 2 * PAGE_TOKENS, KEY_BYTES = VALUE_BYTES + 2 * WIDTH;
constexpr int RECORD = VALUE_BYTES + (BITS == 8 ? KEY_BYTES : 0);
constexpr int RUN = 8;  // pages whose places and mean keys are looked up together

// An integer n under 2**22, added to these bits, reads as the float BIAS + n.
constexpr int BIAS_BITS = 0x4B400000;
constexpr float BIAS = 12582912;
// A value's nibbles become bfloat16s by being set into a constant's mantissa, which leaves each
// level too high by this much.
constexpr float EXCESS = BITS == 4 ? 2168 : 2304;

struct Arguments {
    const half* queries;
    const word* levels;  // the queries in int8
    const float* scales;
    const uint4* spans;
    const int *positions, *picks, *table;
    const char *index, *home, *pool;
    const int* places;
    float* interest;
    half* out;  // a PartialAttention: see kv_quant/layout.py
    float* lse;
    int sequences, width, physical_pages, pool_places, tail, dense, count;
};

// A page's keys or its values.
struct Levels {
    uint4 chunks[PAGE_TOKENS * CHUNKS];
    word scales[PAGE_TOKENS / 2];

    // Chunks are shuffled within a token, so that one chunk of 8 tokens lies in all the banks.
    static DEVICE word place(word token, word chunk) {
        return token * CHUNKS + (chunk ^ (CHUNKS < 8 ? token % 8 * CHUNKS / 8 : token % 8));
    }
    DEVICE const half* at(word token, word chunk) const {
        return (const half*)(chunks + place(token, chunk));
    }

    DEVICE void start_copying(const char* from) {
        constexpr int COUNT = PAGE_TOKENS * CHUNKS;
        const uint4* own = (const uint4*)from + threadIdx.x;
        uint4* to = chunks + place(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
        UNROLLED for (int first = 0; first < COUNT; first += THREADS) {
            word i = first + threadIdx.x;
            copy_async_if(
                first + THREADS <= COUNT || i < COUNT,
                first % (8 * CHUNKS) ? chunks + place(i / CHUNKS, i % CHUNKS) : to + first, own + first, true
            );
        }
        copy_async_if(threadIdx.x < 8, (uint4*)scales + threadIdx.x, own + COUNT, true);
    }
};

struct Page {
    Levels keys, values;
};

// A warp's queries, and their running sums.
struct Softmax {
    word q[STEPS][4] = {};
    float scale[EIGHTS], peak[EIGHTS], total[EIGHTS] = {};
    // Of channels 16n + 2g and the next, in [0] and [2] for query 2t, and in [1] and [3] for 2t + 1.
    float sums[EIGHTS][WIDTH / 16][4] = {};

    static DEVICE int query(int eight, word i) { return 8 * (EIGHTS * warp() + eight) + i; }

    DEVICE Softmax(const Arguments& a, const QueryTile& tile) {
        UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
            word index = tile.index(query(eight, lane_g()));
            const word* own = a.levels + index * (WIDTH / 4) + lane_t();
            UNROLLED for (int i = 0; i < 2 * STEPS; i++)
                q[i / 2][i % 2 * 2 + eight] = own[BITS == 4 ? i / 2 * 4 + i % 2 * WIDTH / 8 : 4 * i];
            scale[eight] = a.scales[index], peak[eight] = -1e30f;
        }
    }

    // The products of the queries' levels with the keys, for tokens 8n + 2t and the next.
    DEVICE void score(const Levels& keys, float (&scores)[EIGHTS][16]) const {
        word codes[4];
        UNROLLED for (int n = 0; n < 8; n++) {
            int products[4] = {BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS};
            UNROLLED for (int step = 0; step < STEPS; step++) {
                int chunk = step * BITS / 4, i = (n * CHUNKS + chunk) % 4;
                word ahead = lane() / 8;
                if (!i)
                    load_matrices(
                        codes, keys.at(8 * (n + ahead / CHUNKS) + lane() % 8, chunk + ahead % CHUNKS)
                    );
                if constexpr (BITS == 8) mma_int8(products, q[step], codes[i], codes[i + 1]);
                else
                    mma_int8(
                        products, q[step], and_or(codes[i] << 4, 0xF0F0F0F0, 0x08080808),
                        and_or(codes[i], 0xF0F0F0F0, 0x08080808)
                    );
            }
            word two = keys.scales[4 * n + lane_t()];
            UNROLLED for (int i = 0; i < 2 * EIGHTS; i++) {
                float own = bfloat16_of(two, i % 2);
                scores[i / 2][2 * n + i % 2] = fmaf(__uint_as_float(products[i]), own, -BIAS * own);
            }
        }
    }

    // `offsets` are the queries' scores against the page's mean key. With minus infinity there, the
    // page leaves a query's bits as they were.
    DEVICE void add(const Page& page, const float (&offsets)[EIGHTS]) {
        float scores[EIGHTS][16];
        score(page.keys, scores);
        word weights[EIGHTS][8];
        UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
            float best = scores[eight][0], factor = __fmul_rn(scale[eight], float(SCALE));
            UNROLLED for (float each : scores[eight]) best = fmaxf(best, each);
            best = fmaxf(peak[eight], fmaf(max_of<4>(best), factor, offsets[eight]));
            float shift = __fadd_rn(offsets[eight], -best), exp_sum = 0;
            UNROLLED for (int n = 0; n < 8; n++) {
                float one = power_of_two(fmaf(scores[eight][2 * n], factor, shift));
                float other = power_of_two(fmaf(scores[eight][2 * n + 1], factor, shift));
                word two = page.values.scales[4 * n + lane_t()];
                exp_sum += one + other;
                weights[eight][n] = as_bfloat16s(one * bfloat16_of(two, 0), other * bfloat16_of(two, 1));
            }
            float decay = power_of_two(peak[eight] - best), weight_sums[4] = {};
            peak[eight] = best, total[eight] = fmaf(total[eight], decay, exp_sum);
            constexpr word ONES = 0x3F803F80;
            UNROLLED for (int k = 0; k < 4; k++)
                mma_bfloat16(
                    weight_sums, {ONES, ONES, ONES, ONES}, weights[eight][2 * k], weights[eight][2 * k + 1]
                );
            UNROLLED for (int i = 0; i < 2; i++) {
                float own = __shfl_sync(ALL_LANES, decay, 8 * lane_t() + 4 * i);
                float excess = __fmul_rn(weight_sums[i], EXCESS);
                UNROLLED for (auto& four : sums[eight])
                    four[i] = fmaf(four[i], own, -excess), four[i + 2] = fmaf(four[i + 2], own, -excess);
            }
        }
        UNROLLED for (int k = 0; k < 4; k++)
            UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
                word codes[4];
                load_transposed(codes, page.values.at(16 * k + lane() % 16, chunk + lane() / 16));
                UNROLLED for (int i = 0; i < 4; i++) {
                    // A signed nibble n becomes 2176 + 16n, and the low one of a byte 128 + n.
                    int high = i % 2, n = chunk + i / 2 + (BITS == 4 ? high * CHUNKS : 0);
                    word values[4], constant = BITS == 8 && !high ? 0x43004300 : 0x45084508;
                    UNROLLED for (int j = 0; j < 4; j++)
                        values[j] = and_xor(
                            codes[i / 2 * 2 + j / 2] >> (j % 2 * 8 + high * 4), 0x000F000F, constant
                        );
                    UNROLLED for (int eight = 0; eight < EIGHTS; eight++)
                        mma_bfloat16(sums[eight][n], values, weights[eight][2 * k], weights[eight][2 * k + 1]);
                }
            }
    }

    template <class Wanted>
    DEVICE void store(const Arguments& a, const QueryTile& tile, Wanted wanted) const {
        UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
            float whole = sum_of<4>(total[eight]), weight = __fdividef(1, fmaxf(whole, 1e-30f));
            UNROLLED for (int i = 0; i < 2; i++) {
                int own = query(eight, 2 * lane_t() + i);
                float factor = __shfl_sync(ALL_LANES, weight, 8 * lane_t() + 4 * i);
                word* to = (word*)(a.out + (tile.index(own) * SPLITS + blockIdx.y) * WIDTH) + lane_g();
                if (wanted(own))
                    UNROLLED for (int n = 0; n < WIDTH / 16; n++)
                        to[8 * n] = as_bfloat16s(sums[eight][n][i] * factor, sums[eight][n][i + 2] * factor);
            }
            if (wanted(query(eight, lane_g())) && !lane_t())
                a.lse[tile.index(query(eight, lane_g())) * SPLITS + blockIdx.y] =
                    whole != 0 ? __fadd_rn(peak[eight], log_two(whole)) : MINUS_INFINITY;
        }
    }
};

// Quantising subtracted each page's mean key, so the queries' products with it are added back.
// `keys` are those of the run's page g. The lane gets the products for pages 2t and 2t + 1.
DEVICE void score_means(
    const Arguments& a, const QueryTile& tile, const char* keys, float (&products)[4]
) {
    uint4 means[STEPS], q[2][STEPS] = {};
    UNROLLED for (int i = 0; i < STEPS; i++) {
        means[i] = *((const uint4*)(keys + VALUE_BYTES) + 4 * i + lane_t());
        UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
            const half* query = a.queries + tile.index(Softmax::query(eight, lane_g())) * DIM;
            if (32 * i + 8 * lane_t() < DIM) q[eight][i] = *((const uint4*)query + 4 * i + lane_t());
        }
    }
    UNROLLED for (int i = 0; i < 2 * STEPS; i++) {
        int j = i % 2 * 2;
        uint4 top = q[0][i / 2], bottom = q[1][i / 2];
        word rows[4] = {part(top, j), part(bottom, j), part(top, j + 1), part(bottom, j + 1)};
        mma_bfloat16(products, rows, part(means[i / 2], j), part(means[i / 2], j + 1));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) decode_cold(const Arguments a) {
    let_next_start(), await_previous();
    Page* pages = (Page*)shared_memory();
    int row = blockIdx.x, split = blockIdx.y, kv_head = blockIdx.z;
    QueryTile tile = PICKED ? QueryTile{kv_head, row, 1, a.positions[row], 0, 0, QueryTile::GROUP}
                            : QueryTile::find(a.spans, a.sequences, blockIdx.x, kv_head);
    auto own_page = [&](int query) { return tile.position(query) / PAGE_TOKENS; };
    auto wanted = [&](int query) {
        bool reads_all = own_page(query) < a.dense;
        return query < tile.count && (PICKED ? !reads_all && tile.start >= 0 : reads_all || a.count);
    };
    auto oldest = [&](int page) { return page < a.dense ? 1 : page - a.tail - a.count + 1; };
    if (!wanted(0)) return;

    // The block reads every STEP-th entry of a list of physical pages, from `first` to `end`.
    const int* list = a.picks + (row * KV_HEADS + kv_head) * a.count;
    int first = split * STEP / SPLITS, end = split * STEP % SPLITS ? 0 : a.count;
    if (!PICKED) {
        list = a.table + tile.slot * a.width, first = oldest(own_page(0));
        first += (split + SPLITS - word(first) % SPLITS) % SPLITS;
        end = (a.count ? own_page(QUERIES) : min(own_page(QUERIES), a.dense - 1)) - a.tail + 1;
    }
    if (first >= end) {
        if (wanted(threadIdx.x)) a.lse[tile.index(threadIdx.x) * SPLITS + split] = MINUS_INFINITY;
        return;
    }

    Softmax softmax(a, tile);
    bool paging = a.pool_places < a.physical_pages, attends = Softmax::query(0, 0) < tile.count;
    ROLLED for (; first < end; first += RUN * STEP) {
        // Lane 4g + t looks up the run's page g.
        int count = min((end - first + STEP - 1) / STEP, RUN);
        int physical = list[first + min((int)lane_g(), count - 1) * STEP];
        int entry = kv_head * a.physical_pages + physical, place = paging ? a.places[entry] : -1;
        if (!PICKED && paging) a.interest[entry] = 1;  // pick.cu marks the picked pages
        auto record_of = [&](int entry, int place) {
            int number = place < 0 ? entry : kv_head * a.pool_places + place;
            return (place < 0 ? a.home : a.pool) + (long long)number * RECORD;
        };
        auto keys_of = [&](int entry, int place) {
            return BITS == 4 ? a.index + (long long)entry * KEY_BYTES : record_of(entry, place);
        };
        auto start_copying = [&](int i, Page& to) {
            if (i < count) {
                int own = __shfl_sync(ALL_LANES, entry, 4 * i), at = __shfl_sync(ALL_LANES, place, 4 * i);
                to.keys.start_copying(keys_of(own, at));
                to.values.start_copying(record_of(own, at) + (RECORD - VALUE_BYTES));
            }
            commit_copies();
        };
        UNROLLED for (int i = 0; i < STAGES; i++) start_copying(i, pages[i]);
        float products[4] = {};
        if (attends) score_means(a, tile, keys_of(entry, place), products);

        ROLLED for (int i = 0; i < count; i++) {
            Page& page = pages[word(i) % STAGES];
            float offsets[EIGHTS];
            UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
                float product = i % 2 ? products[2 * eight + 1] : products[2 * eight];
                int own = own_page(Softmax::query(eight, lane_g())), number = first + i * STEP;
                product = __fmul_rn(__shfl_sync(ALL_LANES, product, i / 2, 4), float(SCALE));
                bool visible = PICKED || (oldest(own) <= number && number <= own - a.tail);
                offsets[eight] = visible ? product : MINUS_INFINITY;
            }
            await_copies_except<STAGES - 1>();
            __syncthreads();
            if (attends) softmax.add(page, offsets);
            __syncthreads();
            start_copying(i + STAGES, page);
        }
    }
    if (attends) softmax.store(a, tile, wanted);
}
