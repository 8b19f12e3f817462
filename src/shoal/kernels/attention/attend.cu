// Decode attention over unquantised keys and values: a sliding window, or a full layer's hot pages.
//
// The pages are divided among SPLITS blocks (as in flash decoding): page n belongs to split
// n mod STRIDE. With HOT, a row's window ends where its page does, and the last split has the
// sequence's first page. A block has QUERIES queries of one sequence and one KV head, and each 16
// of them have SHARERS warps. The grid is over splits, KV heads, and tiles of queries.
//
// For a single row, launches would cost more than the work. So with ROPES this kernel first applies
// rope and writes the row's key and value, and with MERGES it also merges the splits.
//
// To save another launch, a grid may be one block wider than SPLITS. That block quantises the
// tile's queries for the kernels that read cold pages.
constexpr bool ONE_ROW = ROPES;
#include <merge.cuh>
#include <query_tile.cuh>
#include <softmax.cuh>
#if ROPES
#include <rope.cuh>
#endif

constexpr int STRIDE = SPLITS - HOT;
constexpr int THREADS = 32 * SHARERS * (QUERIES / (8 * EIGHTS));  // any more only help with rope
static_assert(SHARERS == 1 || QUERIES <= 32, "the sharers' scores must fit where the keys were");

struct Arguments {
    PagedKV kv;
    half* queries;
    float* gates;
    const uint4* spans;
    Partial parts;
    Activations out;
    int* arrivals;
    const float* balance;
    uint2* levels;  // a QuantisedQueries: see kv_quant/layout.py
    float* scales;
    int window, sequences;
#if ROPES
    Rope rope;
#endif
};

struct Shared {
    Page page;
    Vector queries[QUERIES];
};

// The first and the last position that a query sees.
DEVICE int oldest(const QueryTile& tile, int query, int window) {
    int position = tile.position(query), end_of_page = position | (PAGE_TOKENS - 1);
    return HOT && blockIdx.x == STRIDE ? 0 : (HOT ? end_of_page : position) - window + 1;
}

DEVICE int newest(const QueryTile& tile, int query) {
    return CAUSAL ? tile.position(query) : tile.start + tile.rows - 1;
}

// Balances and rotates the queries, as the cold keys were, and rounds them to int8.
DEVICE void quantise_queries(const Arguments& a, const QueryTile& tile) {
    word d = own_channel();
    float balance[8];
    UNROLLED for (int j = 0; j < 8; j++)
        balance[j] = d < DIM ? a.balance[blockIdx.y * DIM + d + j] : 0;
    ROLLED for (int base = 0; base < tile.count; base += THREADS / HEAD_LANES) {
        int query = base + threadIdx.x / HEAD_LANES;
        word index = tile.index(query);
        uint4 bits = d < DIM ? *(uint4*)(a.queries + index * DIM + d) : uint4{};
        float x[8], peak = 1e-30f;
        UNROLLED for (int j = 0; j < 8; j++)
            x[j] = __fmul_rn(bfloat16_of(part(bits, j / 2), j % 2), balance[j]);
        rotate(x);
        UNROLLED for (float v : x) peak = fmaxf(peak, fabsf(v));
        peak = max_of<HEAD_LANES>(peak);
        // Adding 1.5 * 2**23 rounds a float to an integer, which is then its lowest bits.
        word levels[2] = {};
        UNROLLED for (int j = 0; j < 8; j++)
            levels[j / 4] |= (__float_as_uint(fmaf(x[j], 127 / peak, 0x1.8p23f)) & 255) << j % 4 * 8;
        if (query >= tile.count) continue;
        a.levels[index * HEAD_LANES + d / 8] = {levels[0], levels[1]};
        if (!d) a.scales[index] = peak * (1.0f / 127);
    }
}

// Waits for a page's copy. With ROPES the copy began before the row's own key and value were
// written, at `token` in the page, so those are loaded again. The threads that copied the stale
// ones overwrite them, so no barrier is needed in between.
DEVICE void await_page(const Arguments& a, Page& copy, int page, word token) {
    word d = own_channel(), copier = token % (THREADS / HEAD_LANES);
    bool reloads = ROPES && token < PAGE_TOKENS && copier == threadIdx.x / HEAD_LANES && d < DIM;
    uint4 key, value;
    if (reloads) {
        key = stream4((const word*)(a.kv.at(blockIdx.y, page) + token * DIM + d));
        value = stream4((const word*)(a.kv.at(KV_HEADS + blockIdx.y, page) + token * DIM + d));
    }
    await_copies_except<0>();
    if (reloads) {
        *(uint4*)(copy.keys[token].channels + d) = key;
        *(uint4*)(copy.values[token].channels + d) = value;
    }
}

// The block that finishes last merges the splits, so that no block waits for another.
DEVICE void merge_if_last(const Arguments& a, bool alive) {
    __shared__ bool last;
    __syncthreads();
    if (!threadIdx.x) last = arrive(a.arrivals + blockIdx.y) == SPLITS - 1;
    __syncthreads();
    for (word member = threadIdx.x / HEAD_LANES; last && member < GROUP;
         member += THREADS / HEAD_LANES) {
        word index = blockIdx.y * GROUP + member;
        float gate = a.gates ? a.gates[index] : 1;
        Merged::of<SPLITS, DIM>(a.parts, index * SPLITS).store(a.out, index, gate, alive);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) attend(const Arguments a) {
    let_next_start(), await_previous();
    Shared& shared = *(Shared*)shared_memory();
    QueryTile tile = QueryTile::find(a.spans, a.sequences, blockIdx.z, blockIdx.y);
    bool quantises = HOT && !MERGES && blockIdx.x == SPLITS;
    int first = 0, end = 1, page;
    auto copy = [&] {
        copy_tokens<THREADS>(shared.page.keys, a.kv.at(blockIdx.y, page));
        copy_tokens<THREADS>(shared.page.values, a.kv.at(KV_HEADS + blockIdx.y, page));
    };
    auto start = [&] {
        if (!HOT || blockIdx.x < STRIDE) {
            first = max(oldest(tile, 0, a.window) / PAGE_TOKENS, HOT);
            first += (blockIdx.x + STRIDE - word(first) % STRIDE) % STRIDE;
            end = newest(tile, QUERIES) / PAGE_TOKENS + 1;
        }
        page = a.kv.page(tile.slot, first), end = tile.count > 0 && !quantises ? end : 0;
        if (first < end && threadIdx.x < THREADS) copy();
    };
#if ROPES
    a.rope.apply(0, blockIdx.y, a.kv, a.queries, a.gates, start);  // every split repeats this
    __syncthreads();
    if (threadIdx.x >= THREADS) return;
#else
    if (tile.count <= 0) return;
    start();
#endif
    if (quantises) return quantise_queries(a, tile);
    if (first < end)
        copy_vectors<QUERIES, THREADS>(shared.queries, [&](int first, word own, word d) {
            return a.queries + tile.index(first + own) * DIM + d;
        });

    int own = warp() / SHARERS * 16;
    word channel = sharer() * CHANNELS;
    Softmax softmax;
    ROLLED for (int number = first; number < end; number += STRIDE) {
        if (number > first) page = a.kv.page(tile.slot, number), __syncthreads(), copy();
        auto view = [&](int eight) {
            int query = own + 8 * eight + lane_g(), position = number * PAGE_TOKENS;
            return View{oldest(tile, query, a.window) - position, newest(tile, query) - position};
        };
        commit_copies();
        await_page(a, shared.page, page, tile.start - first * PAGE_TOKENS);
        __syncthreads();
        softmax.add(shared.queries + own, shared.page, true, view, [] {});
    }

    // The results pass through the queries' shared memory, to be stored in whole 32-byte sectors.
    __syncwarp();
    UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
        int query = own + 8 * eight + lane_g();
        float total = sum_of<4>(softmax.total[eight]), weight = __fdividef(1, total);
        if (query < tile.count && !channel && !lane_t())
            a.parts.lse[tile.index(query) * SPLITS + blockIdx.x] =
                total != 0 ? __fadd_rn(softmax.peak[eight], log_two(total)) : MINUS_INFINITY;
        word* to = (word*)(shared.queries[query].channels + channel) + lane_t();
        UNROLLED for (int n = 0; n < CHANNELS / 8; n++)
            to[4 * n] =
                as_bfloat16s(softmax.sum(eight, n, 0) * weight, softmax.sum(eight, n, 1) * weight);
    }
    __syncwarp();
    UNROLLED for (int i = 0; i < EIGHTS * CHANNELS; i += 32) {
        int query = own + (i + lane()) / (CHANNELS / 8),
            d = channel + (i + lane()) % (CHANNELS / 8) * 8;
        if (first < end && query < min(tile.count, own + 8 * EIGHTS) && d < DIM)
            *(uint4*)(a.parts.values + (tile.index(query) * SPLITS + blockIdx.x) * DIM + d) =
                *(uint4*)(shared.queries[query].channels + d);
    }
    if (MERGES) merge_if_last(a, tile.count > 0);
}
