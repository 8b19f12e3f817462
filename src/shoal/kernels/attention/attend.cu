// Decode attention over unquantised keys and values: a sliding window, or a full layer's hot pages.
//
// The pages are divided among SPLITS blocks (as in flash decoding): page n belongs to split
// n mod STRIDE. With HOT, a row's window ends where its page does, and the last split has the
// sequence's first page. A block has a tile of QUERIES queries, and each EIGHTS groups of 8 of them
// have SHARERS warps. The grid is over splits, KV heads and tiles.
//
// For a few rows, launches would cost more than the work. So with ROPES each block applies rope to
// its queries, and to the new keys in its pages, and with MERGES this kernel also merges the
// splits. Otherwise one more block for each tile leaves the queries for the kernels that follow.
#include <merge.cuh>
#include <query_tile.cuh>
#include <softmax.cuh>
#if ROPES
#include <rope.cuh>
#endif

constexpr int STRIDE = SPLITS - HOT, THREADS = 32 * WARPS;
constexpr int ATTENDING = SHARERS * (QUERIES / (8 * EIGHTS));  // more warps speed rope and merging
static_assert(SHARERS == 1 || ATTENDING / SHARERS * 16 * PAGE_TOKENS * 4 <= sizeof(Page::keys));

struct Arguments {
    PagedKV kv;
    half* queries;
    float* gates;
    const uint4* spans;
    const int* positions;
    Partial parts;
    Activations out;
    int* arrivals;
    const float* balance;  // with this, the queries are also quantised to `levels` and `scales`
    uint2* levels;
    float* scales;
    int window, sequences, rows;
#if ROPES
    Rope rope;
#endif
};

struct Shared {
    Page page;
    Vector queries[QUERIES];
};

DEVICE int oldest(const Arguments& a, const QueryTile& tile, int query) {
    int position = tile.position(query), end_of_page = position | (PAGE_TOKENS - 1);
    return HOT && blockIdx.x == STRIDE ? 0 : (HOT ? end_of_page : position) - a.window + 1;
}

DEVICE int newest(const QueryTile& tile, int query) {
    return CAUSAL ? tile.position(query) : tile.start + tile.rows - 1;
}

// A page of the cache. Its tokens from `fresh` on, `count` of them, are this pass's own and in the
// tile's view: with ROPES they may not have been written yet, so the block computes them.
struct Source {
    int page, fresh, count;
    int depth;  // of the first of those, in the span

    static DEVICE Source of(const Arguments& a, const QueryTile& tile, int number) {
        int position = number * PAGE_TOKENS, fresh = max(tile.start - position, 0);
        int end = min(newest(tile, QUERIES) + 1 - position, PAGE_TOKENS);
        int count = ROPES ? max(end - fresh, 0) : 0,
            depth = ONE_ROW ? 0 : position + fresh - tile.start;
        return {a.kv.page(tile.slot, number), fresh, count, depth};
    }

    DEVICE void start_copying(const PagedKV& kv, Page& to) const {
        constexpr int SWEEP = THREADS / HEAD_LANES;
        word d = own_channel(), own = threadIdx.x / HEAD_LANES;
        bool present = DIM == WIDTH || d < DIM;
        const half* keys = kv.at(blockIdx.y, page) + (own * DIM + present * d);
        const half* values = kv.at(KV_HEADS + blockIdx.y, page) + (own * DIM + present * d);
        UNROLLED for (int first = 0; first < PAGE_TOKENS; first += SWEEP) {
            bool wanted = (first + SWEEP <= PAGE_TOKENS || own < PAGE_TOKENS - first) &&
                          own - fresh + first >= count;
            copy_async_if(wanted, (to.keys + own + first)->channels + d, keys + first * DIM, present);
            copy_async_if(wanted, (to.values + own + first)->channels + d, values + first * DIM, present);
        }
    }
};

#if ROPES
// Computes a page's fresh keys and values. Each team of lanes has a job: with INTO_SHARED, the
// first are the tile's queries, and all results go to shared memory. A row's key and value are then cached
// only by the tile that has its first query. `started` is called once the first loads are issued.
template <bool INTO_SHARED, class Started>
DEVICE void apply_rope(
    const Arguments& a, const QueryTile& tile, const Source& source, Shared& shared, Started started
) {
    constexpr int TEAMS = 32 / TEAM_LANES;  // in a warp
    int end = QUERIES + 2 * source.count, base = (INTO_SHARED ? 0 : QUERIES) + warp() * TEAMS;
    int job, entry, depth;
    word vector;
    Rope::Loaded loaded;
    auto load = [&] {
        job = base + lane() / TEAM_LANES, entry = min(job, end - 1) - QUERIES;
        depth = entry < 0 ? tile.depth(job) : source.depth + (entry >> 1);
        vector = entry < 0 ? FIRST_QUERY + tile.head(job) : (entry & 1) * FIRST_KEY + blockIdx.y;
        a.rope.load(tile.first_row + depth, vector, loaded);
    };
    if (COPY_FIRST) started();
    if (base < end) load();
    if (!COPY_FIRST) started();
    ROLLED while (base < end) {
        keep_order();
        Quads quads = a.rope.finish(vector, loaded);
        word token = source.fresh + (entry >> 1);
        if (INTO_SHARED && job < end) {
            Vector* tokens = entry & 1 ? shared.page.keys : shared.page.values;
            quads.store<WIDTH>((entry < 0 ? shared.queries + job : tokens + token)->channels);
        }
        if (job < end && entry >= 0 && (!INTO_SHARED || word(depth * GROUP - tile.begin) < QUERIES))
            quads.store<DIM>(cached(a.kv, vector, source.page, token));
        base += WARPS * TEAMS;
        if (base < end) load();
    }
}
#endif

DEVICE void await_shared() {
    commit_copies();
    await_copies_except<0>();
    __syncthreads();
}

// Brings the tile's queries into shared memory, with the fresh tokens of `source`.
template <class Started>
DEVICE void bring_queries(
    const Arguments& a, const QueryTile& tile, const Source& source, Shared& shared, Started started
) {
#if ROPES
    apply_rope<true>(a, tile, source, shared, started);
#else
    started();
    copy_vectors<QUERIES, THREADS>(shared.queries, [&](int first, word own, word d) {
        return a.queries + tile.index(first + own) * DIM + d;
    });
#endif
    await_shared();
}

// A query's gate is `finish_gate` of this. The two are apart so that the load's latency is hidden.
DEVICE float load_gate(const Arguments& a, const QueryTile& tile, int query) {
#if ROPES
    return a.gates ? a.rope.gate_logit(tile.row(query), tile.head(query)) : 1;
#else
    return a.gates ? a.gates[tile.index(query)] : 1;
#endif
}

DEVICE float finish_gate(const Arguments& a, float loaded) {
#if ROPES
    if (a.gates) return softplus(loaded);
#endif
    return loaded;
}

// Writes what attention to cold pages needs: the queries, their gates and their int8 copy.
DEVICE void publish(const Arguments& a, const QueryTile& tile, Shared& shared) {
    word d = own_channel();
    float balance[8], gate = load_gate(a, tile, threadIdx.x);
    UNROLLED for (int j = 0; j < 8; j++)
        balance[j] = a.balance && d < DIM ? a.balance[blockIdx.y * DIM + d + j] : 0;
    bring_queries(a, tile, Source{}, shared, [] {});
    if (ROPES && a.gates && (int)threadIdx.x < tile.count)
        a.gates[tile.index(threadIdx.x)] = finish_gate(a, gate);
    ROLLED for (int base = 0; base < tile.count; base += THREADS / HEAD_LANES) {
        int query = base + threadIdx.x / HEAD_LANES;
        word index = tile.index(query);
        uint4 bits = *(uint4*)(shared.queries[min(query, QUERIES - 1)].channels + d);
        if (ROPES && query < tile.count && d < DIM) *(uint4*)(a.queries + index * DIM + d) = bits;
        if (!a.balance) continue;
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

// The results pass through the queries' shared memory, to be stored in whole 32-byte sectors.
DEVICE void store_split(
    const Arguments& a, const QueryTile& tile, Softmax& softmax, bool empty, Shared& shared
) {
    int own = warp() / SHARERS * 8 * EIGHTS;
    word channel = sharer() * CHANNELS;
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
        if (!empty && query < min(tile.count, own + 8 * EIGHTS) && d < DIM)
            *(uint4*)(a.parts.values + (tile.index(query) * SPLITS + blockIdx.x) * DIM + d) =
                *(uint4*)(shared.queries[query].channels + d);
    }
}

// Dead rows are in no tile, so each tile's number stands for some rows, to zero if they are dead.
DEVICE void zero_dead_rows(const Arguments& a) {
    ROLLED for (int row = blockIdx.z; row < a.rows; row += gridDim.z)
        if (a.positions[row] < 0)
            ROLLED for (word i = threadIdx.x / HEAD_LANES; i < GROUP; i += THREADS / HEAD_LANES)
                Merged{}.store(a.out, row * HEADS + blockIdx.y * GROUP + i, 0, false);
}

// The block that finishes last merges the splits, so that no block waits for another.
DEVICE void merge_if_last(const Arguments& a, const QueryTile& tile) {
    __shared__ int earlier;
    __syncthreads();
    if (!threadIdx.x) earlier = arrive(a.arrivals + blockIdx.z * KV_HEADS + blockIdx.y);
    __syncthreads();
    if (!earlier) zero_dead_rows(a);
    if (earlier < SPLITS - 1) return;
    ROLLED for (int i = threadIdx.x / HEAD_LANES; i < tile.count; i += THREADS / HEAD_LANES) {
        float gate = load_gate(a, tile, i);
        Merged merged = Merged::of<SPLITS, DIM>(a.parts, tile.index(i) * SPLITS);
        merged.store(a.out, tile.index(i), finish_gate(a, gate), true);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend(const Arguments a) {
    let_next_start(), await_previous();
    Shared& shared = *(Shared*)shared_memory();
#if ROPES
    // Other layers' weights have pushed these out of L2. They can come while the spans do.
    if (!(blockIdx.x | blockIdx.z) && blockIdx.y < 2 && (NORMED || !blockIdx.y)) {
        const float* wanted = blockIdx.y ? a.rope.norm_weights : a.rope.factors;
        ROLLED for (int i = 32 * threadIdx.x; i < (blockIdx.y ? 1 : a.rows) * 2 * DIM; i += 32 * THREADS)
            prefetch(wanted + i);
    }
#endif
    QueryTile tile = QueryTile::find(a.spans, a.sequences, blockIdx.z, blockIdx.y);
    if (tile.count <= 0) {
        if (MERGES && !blockIdx.x) zero_dead_rows(a);
        return;
    }
    if (!MERGES && blockIdx.x == SPLITS) return publish(a, tile, shared);
    int first = 0, end = 1;
    if (!HOT || blockIdx.x < STRIDE) {
        first = max(oldest(a, tile, 0), HOT * PAGE_TOKENS) / word(PAGE_TOKENS);
        first += (blockIdx.x + STRIDE - word(first) % STRIDE) % STRIDE;
        end = newest(tile, QUERIES) / word(PAGE_TOKENS) + 1;
    }

#if ROPES
    // Most blocks have one page. Any later ones are read whole, so their fresh tokens are cached now.
    int reached = tile.start / word(PAGE_TOKENS);
    ROLLED for (int number = first + STRIDE; number < end; number += STRIDE)
        if (number >= reached) apply_rope<false>(a, tile, Source::of(a, tile, number), shared, [] {});
#endif
    if (first < end) {
        Source source = Source::of(a, tile, first);
        bring_queries(a, tile, source, shared, [&] { source.start_copying(a.kv, shared.page); });
    }
    int own = warp() / SHARERS * 8 * EIGHTS;
    bool attends = WARPS == ATTENDING || warp() < ATTENDING;
    Softmax softmax;
    ROLLED for (int number = first; number < end; number += STRIDE) {
        if (number > first) {
            __syncthreads();
            Source{a.kv.page(tile.slot, number)}.start_copying(a.kv, shared.page);
            await_shared();
        }
        auto view = [&](int eight) {
            int query = own + 8 * eight + lane_g(), position = number * PAGE_TOKENS;
            return View{oldest(a, tile, query) - position, newest(tile, query) - position};
        };
        if (attends) softmax.add(shared.queries + own, shared.page, true, view, [] {});
        else if (SHARERS > 1) __syncthreads(), __syncthreads();  // those in `add`
    }
    if (attends) store_split(a, tile, softmax, first >= end, shared);
    if (MERGES) merge_if_last(a, tile);
}
