// The gemm of prefill: many rows times a matrix, or times their experts.
//
// Each of WARPS warps unpacks its own BANDS bands, so a weight is unpacked once for 8 * GROUPS
// tokens. The tokens' activations pass through shared memory, in chunks of 64 columns. The grid is
// over blocks of bands, then blocks of rows. PrefillShape in launch_shapes.py has the other macros.
//
// With FLOAT16_SUMS, each 64 columns are summed in float16 and then added to a float32 total. A sum
// that overflows leaves its total infinite or NaN, and those totals alone are then computed again
// in float32. So no input is unsafe, and no row changes another's bits.
#include <gemm.cuh>

constexpr int THREADS = 32 * WARPS, TOKENS = 8 * GROUPS, CHUNKS = (COLUMNS + 63) / 64;
constexpr int SWEEP = THREADS / 8;        // tokens whose 64 columns the block copies at once
constexpr int SUMS = 4 * BANDS * GROUPS;  // that a lane holds
constexpr int PANEL = 1024 / TOKENS;      // blocks of rows: see the grid's order below

using Sums = float[GROUPS][BANDS][4];
DEVICE float& nth(Sums& acc, int i) { return acc[i / 4 / BANDS][i / 4 % BANDS][i % 4]; }

// Shared memory starts with two offsets for each token: that of its output row, in elements, and
// that of its input row, in bytes. Those that one thread copies from lie side by side, in fours.
constexpr int PITCH = (TOKENS + 4 * SWEEP - 1) / (4 * SWEEP);
constexpr int OFFSET_BYTES = 2048;
static_assert(4 * TOKENS + 16 * SWEEP * PITCH <= OFFSET_BYTES);
DEVICE word* targets() { return (word*)shared_memory(); }
DEVICE uint4* sources(word token) { return (uint4*)(targets() + TOKENS) + token * PITCH; }

// Where 8 of a token's 64 columns lie. Odd tokens have their halves swapped, which avoids a bank
// conflict when they are read.
DEVICE uint4* staged(word stage, word token, word piece) {
    return (uint4*)shared_memory() + OFFSET_BYTES / 16 + (stage * TOKENS + token) * 8 +
           (piece ^ token % 2 * 4);
}

// One warp's weights, and the block's inputs.
struct Operands {
    const word* bands;
    int headroom;
    const half* x;

    DEVICE Operands plane(int which) const { return {bands, headroom, x + which * COLUMNS}; }
};

template <class Use>
DEVICE void for_each_chunk(Use use) {
    ROLLED for (word chunk = 0; chunk < CHUNKS; chunk++) use(chunk);
    await_copies_except<0>(), __syncthreads();
}

// Copies the inputs of the first USED groups of tokens to shared memory.
template <int USED>
struct Inputs {
    static constexpr int COPIES = (8 * USED + SWEEP - 1) / SWEEP;
    const half* x;
    word token = unhoisted(threadIdx.x / 8), piece = threadIdx.x % 8;

    // Past the last column it writes zeros, since a branch would keep MMAs from overlapping it.
    DEVICE void copy(word chunk) const {
        word run = unhoisted(8 * chunk + piece);
        bool present = COLUMNS % 64 ? run < COLUMNS / 8 : chunk < CHUNKS;
        const char* from = unhoisted((const char*)x + 16 * run);
        uint4 *to = staged(chunk % STAGES, token, piece), offsets[PITCH];
        UNROLLED for (int i = 0; i < (COPIES + 3) / 4; i++) offsets[i] = sources(token)[i];
        UNROLLED for (int i = 0; i < COPIES; i++)
            if (8 * USED % SWEEP == 0 || token + i * SWEEP < 8 * USED)
                copy_async(to + 8 * SWEEP * i, from + part(offsets[i / 4], i % 4), present);
        commit_copies();
    }
};

// A lane's 8 columns of its token in a group, from half `s` of a chunk.
DEVICE uint4 input(word chunk, int s, int group) {
    return staged(chunk % STAGES, lane_g(), 4 * s + lane_t())[64 * group];
}

// A warp's weights on their way to its registers. For each chunk, a warp calls `take` before the
// block's barrier, and `unpacked` once it has no more use for `now`.
template <class Chunk>
struct Weights {
    Operands in;
    Chunk now[BANDS], next[BANDS];

    DEVICE Weights(Operands in) : in(in) { load(0); }

    DEVICE void load(word chunk) {
        UNROLLED for (int b = 0; b < BANDS; b++) {
            const word* band = in.bands + b * Chunk::BAND_WORDS;
            next[b].load(band, min((int)chunk, CHUNKS - 1));
        }
    }

    DEVICE void take(word chunk) {
        word following = min((int)(chunk / 4) + 1, TILES - 1);
        if (PREFETCHES && chunk % 4 == 0)
            UNROLLED for (int b = 0; b < BANDS; b++)
                Chunk::prefetch_tile(in.bands + b * Chunk::BAND_WORDS, 4 * following);
        UNROLLED for (int b = 0; b < BANDS; b++) now[b] = next[b];
        if (!LATE) load(chunk + 1);
    }

    DEVICE void unpacked(word chunk) {
        if (LATE) load(chunk + 1);
    }

    DEVICE auto unpack(int b, int s) const { return now[b].unpack(0, s, in.headroom); }
};

// Calls multiply(weights, number) for each chunk, once its inputs are in shared memory.
template <class Chunk, int USED, class Multiply>
DEVICE void run_pipeline(Operands in, Multiply multiply) {
    Weights<Chunk> weights(in);
    Inputs<USED> inputs = {in.x};
    UNROLLED for (word c = 0; c < STAGES - 1; c++) inputs.copy(c);
    for_each_chunk([&](word chunk) {
        weights.take(chunk);
        await_copies_except<STAGES - 2>(), __syncthreads();
        inputs.copy(chunk + (STAGES - 1));
        multiply(weights, chunk);
    });
}

// Adds the products of the first USED groups of tokens to `acc`, in float32.
template <class Chunk, int USED>
DEVICE void accumulate(Operands in, Sums& acc) {
    run_pipeline<Chunk, USED>(in, [&](Weights<Chunk>& weights, word chunk) {
        UNROLLED for (int s = 0; s < 2; s++) {
            decltype(weights.unpack(0, 0)) unpacked[BANDS];
            UNROLLED for (int b = 0; b < BANDS; b++) unpacked[b] = weights.unpack(b, s);
            if (s) weights.unpacked(chunk);
            UNROLLED for (int group = 0; group < USED; group++) {
                uint4 x = input(chunk, s, group);
                UNROLLED for (int b = 0; b < BANDS; b++) unpacked[b].multiply(acc[group][b], x);
            }
        }
    });
}

// Sums each chunk's products from zero, in a `Partial`, and calls add(group, band, those sums).
// The weights are raised by their encoding's `lift`.
template <class Chunk, int USED, class Partial, class Add>
DEVICE void sum_by_chunks(Operands in, Add add) {
    run_pipeline<Chunk, USED>(in, [&](Weights<Chunk>& weights, word chunk) {
        Halves halves[2][BANDS];
        UNROLLED for (int i = 0; i < 2 * BANDS; i++) {
            Halves& w = halves[i / BANDS][i % BANDS] = weights.unpack(i % BANDS, i / BANDS);
            UNROLLED for (int j = 0; j < 8; j++)
                if (int lift = Chunk::lift(j % 2))
                    w.at(j / 2, j % 2) = mul2(w.at(j / 2, j % 2), powers(lift, lift));
        }
        weights.unpacked(chunk);
        UNROLLED for (int group = 0; group < USED; group++) {
            Partial sums[BANDS] = {};
            UNROLLED for (int s = 0; s < 2; s++) {
                uint4 x = input(chunk, s, group);
                UNROLLED for (int b = 0; b < BANDS; b++) halves[s][b].multiply(sums[b], x);
            }
            UNROLLED for (int b = 0; b < BANDS; b++) add(group, b, sums[b]);
        }
    });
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
    static_assert(OUTLIERS == 0 && ORDINARY == 1);  // so the loop visits only the planes it needs
    ROLLED for (int plane = overflowed; plane >= !outliers; plane--) {
        word wanted[(SUMS + 31) / 32] = {};  // a bit for each total
        UNROLLED for (int i = 0; i < SUMS; i++) {
            bool lost = plane == ORDINARY && !(fabsf(nth(acc, i)) < -MINUS_INFINITY);
            if (lost) nth(acc, i) = 0;
            if (lost || plane == OUTLIERS) wanted[i / 32] |= 1u << i % 32;
        }
        float scale = plane == OUTLIERS ? OUTLIER_SCALE : 1;
        auto add = [&](int group, int b, const float* sums) {
            int first = 4 * (group * BANDS + b);
            word bits = unhoisted(wanted[first / 32]);
            UNROLLED for (int i = 0; i < 4; i++)
                if (bits & 1u << (first + i) % 32)
                    acc[group][b][i] = fmaf(sums[i], scale, acc[group][b][i]);
        };
        sum_by_chunks<Chunk, GROUPS, float[4]>(in.plane(plane), add);
    }
}

// A warp transposes its outputs in shared memory, so that it writes whole 32-byte sectors of a row.
// It takes 16 tokens at a time, and loads all their runs before it stores any, so that the loads
// overlap.
DEVICE void store(const Arguments& a, int count, int band, Sums& acc) {
    constexpr int EACH = EPILOGUE == SWIGLU ? 8 : 16;  // outputs of a band
    constexpr int QUADS = EACH * BANDS / 4;  // runs of four outputs, for a token
    auto transposed = (float (*)[4 * QUADS + 4]) staged(0, 0, 0) + warp() * 16;
    UNROLLED for (int group = 0; group < GROUPS; group += 2) {
        if (8 * group >= count) break;
        int quad = lane() % QUADS, n = EACH * band + 4 * quad;
        // Which of the 16 tokens a lane's run `i` belongs to, and whether that run exists.
        auto own = [](int i) -> int { return 32 / QUADS * i + lane() / QUADS; };
        auto stored = [&](int i) {
            return 8 * group + own(i) < count && n < (EPILOGUE == SWIGLU ? OUT_STRIDE : OUTPUTS);
        };
        word at[QUADS / 2];
        float4 runs[QUADS / 2];
        UNROLLED for (int i = 0; i < 4 * BANDS; i++) {
            const float* sums = acc[group + i / 2 % 2][i / 4] + i % 2;
            float* to = transposed[i / 2 % 2 * 8 + 2 * lane_t() + i % 2] + i / 4 * EACH + lane_g();
            if (EPILOGUE == SWIGLU) to[0] = swiglu(sums[0], sums[2]);
            else to[0] = sums[0], to[8] = sums[2];
        }
        __syncwarp();
        UNROLLED for (int i = 0; i < QUADS / 2; i++)
            at[i] = targets()[8 * group + own(i)], runs[i] = ((float4*)transposed[own(i)])[quad];
        __syncwarp();  // here, it also keeps each load from waiting for the store before it
        UNROLLED for (int i = 0; i < QUADS / 2; i++) {
            if (!stored(i)) continue;
            float4 v = runs[i];
            if (EPILOGUE == SWIGLU)
                a.next_input.store_planes(2 * at[i] + n, OUT_STRIDE, {v.x, v.y, v.z, v.w});
            else if (EPILOGUE == BFLOAT16S)
                *(uint2*)((half*)a.out + (at[i] + n)) = {
                    as_bfloat16s(v.x, v.y), as_bfloat16s(v.z, v.w)
                };
            else *(float4*)(a.out + (at[i] + n)) = v;
        }
    }
}

template <class Chunk, bool SKIPS>
DEVICE void gemm(Operands in, int count, bool outliers, Sums& acc) {
    if constexpr (FLOAT16_SUMS) {
        accumulate_used<Chunk, SKIPS>(in.plane(ORDINARY), count, acc);
        repair<Chunk>(in, outliers, acc);
        UNROLLED for (int i = 0; i < SUMS; i++)
            nth(acc, i) *= Chunk::unit(in.headroom, i % 4 / 2) / (1 << Chunk::lift(i % 4 / 2));
    } else {
        ROLLED for (int which = !outliers; which < 2; which++) {
            accumulate_used<Chunk, SKIPS>(in.plane(which), count, acc);
            UNROLLED for (int i = 0; i < SUMS; i++)
                nth(acc, i) *= which ? Chunk::unit(in.headroom, i % 4 / 2) : OUTLIER_SCALE;
        }
    }
}

// Finds the block's rows among the experts' lists, or returns false if it has none. An expert's
// blocks run side by side, so its weights are read from memory once. The shared expert comes first,
// since its blocks are full, and the shorter ones should end the launch.
DEVICE bool find_rows(const Arguments& a, Item& item) {
    constexpr int EACH = ROUTED_EXPERTS / 32 + 1;
    auto expert_at = [](int place) { return place ? place - 1 : ROUTED_EXPERTS; };
    auto blocks_for = [](word rows) -> int { return (rows + TOKENS - 1) / TOKENS; };
    int counts[EACH], own = 0;
    UNROLLED for (int i = 0; i < EACH; i++) {
        int place = EACH * lane() + i;
        bool served = place <= ROUTED_EXPERTS;
        counts[i] = served ? load((const word*)a.counts + expert_at(place)) : 0;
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
    item.first = number * TOKENS, item.count = rows - item.first;
    return rows;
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
        word panel = blockIdx.y / PANEL * PANEL, height = min(PANEL, (int)(gridDim.y - panel));
        word number = (blockIdx.y - panel) * gridDim.x + blockIdx.x;
        across = number / height, item.first = (panel + number % height) * TOKENS;
        item.count = a.rows - item.first;
    }
    for (int token = threadIdx.x; token < TOKENS; token += THREADS) {
        word row = item.row(a, token);
        ((word*)sources(token % SWEEP))[token / SWEEP] = row / FANOUT * 4 * COLUMNS;
        targets()[token] = row * OUT_STRIDE;
    }
    __syncthreads();
    using First = FIRST<1>;
    using Second = SECOND<1>;
    bool shared = ROUTED && item.expert == a.experts;
    Matrix matrix = shared ? a.second : a.first;
    int band = (across * WARPS + warp()) * BANDS;
    long long own = shared ? band : a.first_band(a.place_of(item.expert), matrix) + band;
    const word* bands = matrix.bands + own * (shared ? Second::BAND_WORDS : First::BAND_WORDS);
    Operands in = {bands, matrix.headroom, a.x.planes};
    Sums acc = {};
    if (SAME<First, Second> || !shared) gemm<First, ROUTED>(in, item.count, outliers, acc);
    else gemm<Second, false>(in, item.count, outliers, acc);
    store(a, item.count, band, acc);
}
