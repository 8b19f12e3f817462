// The gemm of prefill: many rows times a matrix, or times their experts.
//
// Each of WARPS warps unpacks its own BANDS bands, so a weight is unpacked once for 8 * GROUPS
// tokens. The tokens' activations pass through shared memory, 64 columns at a time, in a pipeline
// of STAGES copies. The grid is over blocks of bands, then blocks of rows.
//
// With FLOAT16_SUMS, each 64 columns are summed in float16 and then added to a float32 total. A sum
// that overflows leaves its total infinite or NaN, and those totals alone are then computed again
// in float32. So no input is unsafe, and no row changes another's bits.
#include <gemm.cuh>

constexpr int THREADS = 32 * WARPS, TOKENS = 8 * GROUPS, CHUNKS = (COLUMNS + 63) / 64;
constexpr int SWEEP = THREADS / 8;  // tokens whose 64 columns the block copies at once
constexpr int SUMS = 4 * BANDS * GROUPS, TURNS = UNROLL;

using Sums = float[GROUPS][BANDS][4];
DEVICE float& nth(Sums& acc, int i) { return acc[i / 4 / BANDS][i / 4 % BANDS][i % 4]; }

// Shared memory starts with two offsets for each token: that of its input row, in runs of 8
// columns, and that of its output row, in elements.
DEVICE word* sources() { return (word*)shared_memory(); }
DEVICE word* targets() { return sources() + TOKENS; }

// Where 8 of a token's 64 columns lie. Odd tokens have their halves swapped, which avoids a bank
// conflict when they are read.
DEVICE uint4* staged(word stage, word token, word piece) {
    return (uint4*)(targets() + TOKENS) + (stage * TOKENS + token) * 8 + (piece ^ token % 2 * 4);
}

// One warp's weights, and the block's inputs.
struct Operands {
    const word* bands;
    int headroom;
    const half* x;
};

// Passes the inputs of the first USED groups of tokens through shared memory, a chunk of 64 columns
// at a time. For each chunk, a block calls `await`, then `refill` once, and last `advance`.
template <int USED>
struct Inputs {
    static constexpr int COPIES = (8 * USED + SWEEP - 1) / SWEEP;
    const uint4* x;
    word token = unhoisted(threadIdx.x / 8), piece = threadIdx.x % 8;
    word stage = 0, spent = STAGES - 1;  // of this chunk, and of the one before

    DEVICE Inputs(const half* plane) : x((const uint4*)plane) {
        UNROLLED for (int chunk = 0; chunk < STAGES - 1; chunk++) copy(chunk, chunk);
    }

    // Past the last column it writes zeros, since a branch would keep MMAs from overlapping it.
    DEVICE void copy(word chunk, word to_stage) const {
        bool present = COLUMNS % 64 ? 64 * chunk + 8 * piece < COLUMNS : chunk < CHUNKS;
        const uint4* from = x + (present ? 8 * chunk + piece : 0);
        uint4* to = staged(to_stage, token, piece);
        word offsets[COPIES];
        UNROLLED for (int i = 0; i < COPIES; i++) offsets[i] = sources()[token + i * SWEEP];
        UNROLLED for (int i = 0; i < COPIES; i++)
            if (8 * USED % SWEEP == 0 || token + i * SWEEP < 8 * USED)
                copy_async(to + 8 * SWEEP * i, from + offsets[i], present);
        commit_copies();
    }

    DEVICE void await() const { await_copies_except<STAGES - 2>(), __syncthreads(); }
    DEVICE void refill(word chunk) const { copy(chunk + STAGES - 1, spent); }
    DEVICE void advance() { spent = stage, stage = stage == STAGES - 1 ? 0 : stage + 1; }
    DEVICE void finish() const { await_copies_except<0>(), __syncthreads(); }

    // A lane's 8 columns of its token in a group, from half `s` of the chunk.
    DEVICE uint4 at(int s, int group) const {
        return staged(stage, lane_g(), 4 * s + lane_t())[64 * group];
    }
};

// A chunk of each of a warp's bands.
template <class Chunk>
struct Weights {
    Chunk bands[BANDS];

    DEVICE void load(Operands in, int chunk) {
        UNROLLED for (int b = 0; b < BANDS; b++)
            bands[b].load(in.bands + b * Chunk::BAND_WORDS, min(chunk, CHUNKS - 1));
    }

    template <class Unpacked>
    DEVICE void unpack(Operands in, int s, Unpacked (&to)[BANDS]) const {
        UNROLLED for (int b = 0; b < BANDS; b++) to[b] = bands[b].unpack(0, s, in.headroom);
    }

    // At the start of a tile, asks L2 for the next.
    static DEVICE void prefetch(Operands in, word chunk) {
        if (PREFETCHES && chunk % 4 == 0 && chunk + 4 < CHUNKS)
            UNROLLED for (int b = 0; b < BANDS; b++)
                Chunk::prefetch_tile(in.bands + b * Chunk::BAND_WORDS, chunk + 4);
    }
};

// Adds the products of the first USED groups of tokens to `acc`, in float32.
template <class Chunk, int USED>
DEVICE void accumulate(Operands in, Sums& acc) {
    Weights<Chunk> now, next;
    decltype(now.bands->unpack(0, 0, 0)) halves[2][BANDS];
    if (PIPE) now.load(in, 0);
    if (!PIPE || !LATE) next.load(in, PIPE ? 1 : 0);
    Inputs<USED> inputs(in.x);
    auto multiply = [&](int s) {
        UNROLLED for (int group = 0; group < USED; group++) {
            uint4 x = inputs.at(s, group);
            UNROLLED for (int b = 0; b < BANDS; b++) halves[s][b].multiply(acc[group][b], x);
        }
    };
    if (PIPE) now.unpack(in, 0, halves[0]);
    _Pragma("unroll TURNS") for (word chunk = 0; chunk < CHUNKS; chunk++) {
        Weights<Chunk>::prefetch(in, chunk);
        if (!PIPE) {
            now = next;
            if (!LATE) next.load(in, chunk + 1);
            inputs.await();
            if (!MID) inputs.refill(chunk);
            now.unpack(in, 0, halves[0]), multiply(0);
            if (MID) inputs.refill(chunk);
            now.unpack(in, 1, halves[1]);
            if (LATE) next.load(in, chunk + 1);
            multiply(1);
        } else {
            inputs.await();
            if (!MID) inputs.refill(chunk);
            now.unpack(in, 1, halves[1]);
            if (LATE) now.load(in, chunk + 1);
            else now = next, next.load(in, chunk + 2);
            multiply(0);
            if (MID) inputs.refill(chunk);
            if (PIPE == 2) keep_order();
            if (PIPE != 3) now.unpack(in, 0, halves[0]);
            multiply(1);
            if (PIPE == 3) keep_order(), now.unpack(in, 0, halves[0]);
        }
        inputs.advance();
    }
    inputs.finish();
}

// Sums each chunk's products from zero, in a `Partial`, and calls add(group, band, those sums).
template <class Chunk, int USED, class Partial, class Add>
DEVICE void sum_by_chunks(Operands in, Add add) {
    Weights<Chunk> weights;
    weights.load(in, 0);
    Inputs<USED> inputs(in.x);
    ROLLED for (word chunk = 0; chunk < CHUNKS; chunk++) {
        Halves halves[2][BANDS];
        weights.prefetch(in, chunk);
        UNROLLED for (int s = 0; s < 2; s++) {
            weights.unpack(in, s, halves[s]);
            UNROLLED for (int i = 0; i < 8 * BANDS; i++) {
                word& pair = halves[s][i / 8].at(i / 2 % 4, i % 2);
                if (int lift = Chunk::lift(i % 2)) pair = mul2(pair, powers(lift, lift));
            }
        }
        weights.load(in, chunk + 1);
        inputs.await();
        UNROLLED for (int group = 0; group < USED; group++) {
            Partial sums[BANDS] = {};
            UNROLLED for (int s = 0; s < 2; s++) {
                uint4 x = inputs.at(s, group);
                UNROLLED for (int b = 0; b < BANDS; b++) halves[s][b].multiply(sums[b], x);
            }
            UNROLLED for (int b = 0; b < BANDS; b++) add(group, b, sums[b]);
            if (group == 1) inputs.refill(chunk);
        }
        inputs.advance();
    }
    inputs.finish();
}

// Adds the products of the groups that hold the first `count` tokens, or of all if not SKIPS.
template <class Chunk, bool SKIPS, int USED = GROUPS>
DEVICE void accumulate_used(Operands in, int count, Sums& acc) {
    if constexpr (SKIPS && USED > STEP)
        if (count <= 8 * (USED - STEP))
            return accumulate_used<Chunk, SKIPS, USED - STEP>(in, count, acc);
    if constexpr (FLOAT16_SUMS)
        sum_by_chunks<Chunk, USED, word[2]>(in, [&](int group, int b, const word* sums) {
            float2 top = widen(sums[0]), bottom = widen(sums[1]);
            float* total = acc[group][b];
            total[0] += top.x, total[1] += top.y, total[2] += bottom.x, total[3] += bottom.y;
        });
    else accumulate<Chunk, USED>(in, acc);
}

// After float16 sums: computes again in float32 the totals that overflowed, and adds the outliers'
// products, which float16 could not hold.
template <class Chunk>
DEVICE void repair(Operands in, bool outliers, Sums& acc) {
    float zero = 0;  // or NaN, if a total is not finite
    UNROLLED for (int i = 0; i < SUMS; i++) zero = fmaf(nth(acc, i), 0, zero);
    bool overflowed = __syncthreads_or(zero != 0);
    ROLLED for (int plane = overflowed; plane >= !outliers; plane--) {
        word wanted[(SUMS + 31) / 32] = {};  // a bit for each total
        UNROLLED for (int i = 0; i < SUMS; i++) {
            bool lost = plane == ORDINARY && !(fabsf(nth(acc, i)) < -MINUS_INFINITY);
            if (lost) nth(acc, i) = 0;
            if (lost || plane == OUTLIERS) wanted[i / 32] |= 1u << i % 32;
        }
        float scale = plane == OUTLIERS ? OUTLIER_SCALE : 1;
        Operands own = {in.bands, in.headroom, in.x + plane * COLUMNS};
        sum_by_chunks<Chunk, GROUPS, float[4]>(own, [&](int group, int b, const float* sums) {
            int first = 4 * (group * BANDS + b);
            word bits = unhoisted(wanted[first / 32]);
            UNROLLED for (int i = 0; i < 4; i++)
                if (bits & 1u << (first + i) % 32)
                    acc[group][b][i] = fmaf(sums[i], scale, acc[group][b][i]);
        });
    }
}

DEVICE float settle(float v) { return BATCHED ? __uint_as_float(unhoisted(__float_as_uint(v))) : v; }

// A warp transposes its sums in shared memory, so that it writes whole 32-byte sectors of a row.
DEVICE void store(const Arguments& a, int count, int band, Sums& acc) {
    constexpr int QUADS = (EPILOGUE == SWIGLU ? 2 : 4) * BANDS;  // runs of four outputs, for a token
    auto transposed = (float (*)[16 * BANDS + 4]) staged(0, 0, 0) + warp() * 16;
    UNROLLED for (int group = 0; group < GROUPS; group += 2) {
        if (8 * group >= count) break;
        __syncwarp();
        UNROLLED for (int i = 0; i < 8 * BANDS; i++)
            transposed[i / 4 % 2 * 8 + 2 * lane_t() + i % 2][i / 8 * 16 + i / 2 % 2 * 8 + lane_g()] =
                acc[group + i / 4 % 2][i / 8][i % 4];
        __syncwarp();
        UNROLLED for (int first = 0; first < 16 * QUADS; first += 32) {
            int token = (first + lane()) / QUADS, quad = (first + lane()) % QUADS;
            int n = (EPILOGUE == SWIGLU ? 8 : 16) * band + 4 * quad;
            bool live = 8 * group + token < count && n < (EPILOGUE == SWIGLU ? OUT_STRIDE : OUTPUTS);
            word at = targets()[8 * group + token];
            if (BATCHED) at = unhoisted(at);
            if (EPILOGUE == SWIGLU) {
                const float4* own = (const float4*)transposed[token] + quad / 2 * 4 + quad % 2;
                float4 gate = own[0], up = own[2];
                float hidden[] = {
                    swiglu(gate.x, up.x), swiglu(gate.y, up.y), swiglu(gate.z, up.z),
                    swiglu(gate.w, up.w)
                };
                UNROLLED for (float& v : hidden) v = settle(v);
                if (live) a.next_input.store_planes(2 * at + n, OUT_STRIDE, hidden);
                continue;
            }
            float4 v = ((const float4*)transposed[token])[quad];
            v = {settle(v.x), settle(v.y), settle(v.z), settle(v.w)};
            uint2 rounded = {as_bfloat16s(v.x, v.y), as_bfloat16s(v.z, v.w)};
            if (live && EPILOGUE == FLOATS) *(float4*)(a.out + at + n) = v;
            if (live && EPILOGUE == BFLOAT16S) *(uint2*)((half*)a.out + at + n) = rounded;
        }
    }
}

template <class Chunk, bool SKIPS>
DEVICE void gemm(Operands in, int count, bool outliers, Sums& acc) {
    auto plane = [&](int which) { return Operands{in.bands, in.headroom, in.x + which * COLUMNS}; };
    if constexpr (FLOAT16_SUMS) {
        accumulate_used<Chunk, SKIPS>(plane(ORDINARY), count, acc);
        repair<Chunk>(in, outliers, acc);
        UNROLLED for (int i = 0; i < SUMS; i++)
            nth(acc, i) *= Chunk::unit(in.headroom, i % 4 / 2) / (1 << Chunk::lift(i % 4 / 2));
    } else {
        ROLLED for (int which = !outliers; which < 2; which++) {
            accumulate_used<Chunk, SKIPS>(plane(which), count, acc);
            UNROLLED for (int i = 0; i < SUMS; i++)
                nth(acc, i) *= which ? Chunk::unit(in.headroom, i % 4 / 2) : OUTLIER_SCALE;
        }
    }
}

// Finds the block's rows among the experts' lists, or returns false if it has none. An expert's
// rows are shared evenly among as few blocks as can hold them, and those run side by side, so its
// weights are read from memory once. The shared expert comes first, since its blocks are all full.
DEVICE bool find_rows(const Arguments& a, Item& item) {
    constexpr int EACH = ROUTED_EXPERTS / 32 + 1, UNIT = 8 * STEP;
    auto expert_at = [](int place) { return place ? place - 1 : ROUTED_EXPERTS; };
    auto blocks_for = [](word rows) -> int { return (rows + TOKENS - 1) / TOKENS; };
    int counts[EACH], own = 0;
    UNROLLED for (int i = 0; i < EACH; i++) {
        int place = EACH * lane() + i;
        counts[i] = place <= ROUTED_EXPERTS ? load((const word*)a.counts + expert_at(place)) : 0;
    }
    UNROLLED for (int count : counts) own += blocks_for(count);
    int through = own;  // the blocks of this lane's experts and of all before them
    UNROLLED for (int step = 1; step < 32; step *= 2) {
        int earlier = __shfl_sync(ALL_LANES, through, (lane() - step) % 32);
        if (lane() >= step) through += earlier;
    }
    int left = blockIdx.y - (through - own), expert = 0, rows = 0, number = 0;
    UNROLLED for (int i = 0; i < EACH; i++) {
        if (left >= 0 && left < blocks_for(counts[i]))
            expert = expert_at(EACH * lane() + i), rows = counts[i], number = left;
        left -= blocks_for(counts[i]);
    }
    item.expert = __reduce_max_sync(ALL_LANES, expert);
    rows = __reduce_max_sync(ALL_LANES, rows), number = __reduce_max_sync(ALL_LANES, number);
    if (!rows) return false;
    word units = (rows + UNIT - 1) / UNIT, blocks = blocks_for(rows);
    auto start = [&](word n) -> int { return EVEN ? n * units / blocks * UNIT : n * TOKENS; };
    item.first = start(number), item.count = min(start(number + 1), rows) - item.first;
    return true;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) prefill_gemm(const Arguments a) {
    let_next_start(), await_previous();
    bool outliers = load((const word*)a.x.outliers);
    Item item;
    word across = blockIdx.x;
    if (ROUTED) {
        if (!find_rows(a, item)) return;
    } else {
        // Blocks go down a panel of rows before they move across, so those that run together share
        // both weights and inputs in L2.
        word top = blockIdx.y / PANEL * PANEL, height = min(PANEL, (int)(gridDim.y - top));
        word number = (blockIdx.y - top) * gridDim.x + blockIdx.x;
        across = number / height, item.first = (top + number % height) * TOKENS;
        item.count = a.rows - item.first;
    }
    using First = FIRST<1>;
    using Second = SECOND<1>;
    bool shared = ROUTED && item.expert == a.experts;
    Matrix matrix = shared ? a.second : a.first;
    int band = (across * RUNS * WARPS + warp()) * BANDS;
    long long own = shared ? band : a.first_band(a.place_of(item.expert), matrix) + band;
    const word* bands = matrix.bands + own * (shared ? Second::BAND_WORDS : First::BAND_WORDS);
    if (PREFETCHES && !shared)
        UNROLLED for (int b = 0; b < BANDS * RUNS; b++)
            First::prefetch_tile(bands + (b / BANDS * WARPS * BANDS + b % BANDS) * First::BAND_WORDS, 0);
    for (int token = threadIdx.x; token < TOKENS; token += THREADS) {
        word row = item.row(a, token);
        sources()[token] = row / FANOUT * (COLUMNS / 4), targets()[token] = row * OUT_STRIDE;
    }
    ROLLED for (int run = 0; run < RUNS; run++) {
        __syncthreads();
        Sums acc = {};
        Operands in = {bands, matrix.headroom, a.x.planes};
        if (SAME<First, Second> || !shared) gemm<First, ROUTED>(in, item.count, outliers, acc);
        else gemm<Second, false>(in, item.count, outliers, acc);
        store(a, item.count, band, acc);
        band += WARPS * BANDS, bands += WARPS * BANDS * (shared ? Second::BAND_WORDS : First::BAND_WORDS);
    }
}
