// For a single row, everything between one layer's attention and the next's, in one launch:
// the output projection, the router, the experts, and the next layer's QKV projection.
//
// Each block waits for the others' messages, so all BLOCKS must run at once, which a cooperative
// launch guarantees. Before it waits, a block requests the weights that it needs next. Every sum
// has the order that it has in decode_gemm.cu and combine.cu. layer_tail.py defines the macros.
#define COLUMNS HIDDEN
#define WEIGHT_SCALE 1
#include <product.cuh>
#include <routing.cuh>

constexpr int each_of(int count) { return (count + BLOCKS - 1) / BLOCKS; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

constexpr int BANDS = HIDDEN / 16, EXPERT_BANDS = EXPERT_WIDTH / 8;
constexpr int ROUTER_RUNS = EXPERTS / 16 * ROUTER_PARTS, OWN = each_of(BANDS);
constexpr bool ONE_DOWN = SAME<DOWN<1>, SHARED_DOWN<1>>;  // one Product serves both

using Output = Product<OUTPUT, ATTENDED, OWN>;
using Logits = Product<ROUTER, HIDDEN, each_of(ROUTER_RUNS), ROUTER_PARTS>;
using SharedGateUp = Product<SHARED_GATE_UP, HIDDEN, each_of(EXPERT_BANDS)>;
using GateUp = Product<GATE_UP, HIDDEN, each_of(TOP_K* EXPERT_BANDS)>;
using Down = Product<DOWN, EXPERT_WIDTH, OWN*(TOP_K + ONE_DOWN)>;
using SharedDown = Product<SHARED_DOWN, EXPERT_WIDTH, OWN>;
using FirstQKV = Product<QKV_FIRST, HIDDEN, QKV_EACH>;
using SecondQKV = Product<QKV_SECOND, HIDDEN, QKV_EACH>;

// The notes are each band's sum of squares, and the stream's first 16 channels.
using Normed = Message<HIDDEN, BANDS + 16>;
using Activated = Message<PER_TOKEN * EXPERT_WIDTH, 0>;
constexpr int LOGITS_AT = 2 * Normed::WORDS + Activated::WORDS;
static_assert(LOGITS_AT + ROUTER_PARTS * EXPERTS == MAIL_WORDS);

struct Arguments {
    Operand output, router, gate_up, shared_gate_up, down, shared_down, first_qkv, second_qkv;
    const half* attended;
    const int *outliers, *positions;
    const float *stream, *mlp_norm, *next_norm, *bias;
    float *summed, *qkv;
    int* ids;
    float* topk_weights;
    word *mail, *next_mail;  // this launch zeroes the next one's
    float eps, routed_scale;
    int prefetch_lines;  // that a block may ask L2 for at once
};

struct Shared {
    Planes<larger(larger(ATTENDED, HIDDEN), PER_TOKEN* EXPERT_WIDTH)> x;
    PieceSums sums[larger(
        larger(larger(Output::TURNS, Logits::TURNS), larger(GateUp::TURNS, FirstQKV::TURNS)),
        larger(Down::TURNS + SharedDown::TURNS, SecondQKV::TURNS)
    )];
    PieceSums shared_sums[SharedGateUp::TURNS];
    alignas(16) float notes[BANDS + 16];
    float sample[16], stream[16 * OWN], norm_weights[2][16 * OWN];
    float scores[EXPERTS], bias[EXPERTS], topk_weights[32], norm_scale, rough_scales[2];
    alignas(16) int keys[EXPERTS];
    int chosen[32], ids[32], position, outliers;
};
static_assert(sizeof(Shared) <= SHARED_ROOM);

DEVICE Shared& shared() { return *(Shared*)shared_memory(); }
DEVICE bool last_warp() { return warp() == WARPS - 1; }

// A block's EACH consecutive items of COUNT. Any past the end repeat the last, and are not stored.
template <int COUNT, int EACH = each_of(COUNT)>
struct Share {
    word block = blockIdx.x;

    DEVICE bool any() const { return block * EACH < COUNT; }
    DEVICE word operator[](word i) const { return min(int(block * EACH + i), COUNT - 1); }

    // Calls finish(i, item, live) with 16 lanes for each item. The last warps do it, since they
    // have the fewest pieces.
    template <class Finish>
    DEVICE void finish(Finish finish) const {
        ROLLED for (word pair = 2 * (WARPS - 1 - warp()); pair < EACH && any(); pair += 2 * WARPS) {
            word wanted = pair + lane() / 16, i = min((int)wanted, EACH - 1);
            finish(i, (*this)[i], wanted < EACH && block * EACH + wanted < COUNT);
            if (EACH <= 2 * WARPS) break;
        }
    }
};

// As in decode_gemm.cu's Norm.
DEVICE float norm_scale(const float* squares) {
    constexpr int RUN = BANDS % 64 ? 1 : 4;
    float total = 0;
    UNROLLED for (int i = 0; i < BANDS; i += 16 * RUN) {
        const float* own = squares + RUN * lane_n() + i;
        float4 run = RUN == 4 ? *(const float4*)own : float4{};
        total += RUN == 4 ? (run.x + run.y) + (run.z + run.w) : *own;
    }
    return rsqrtf(sum_of<16>(total) * (1.0f / HIDDEN));
}

// Adds to the block's i-th band of the stream, and sends the start of the norm. `which` is 0 after
// attention and 1 after the experts.
DEVICE void add_and_send(const Arguments& a, int which, word i, word band, bool live, float value) {
    Shared& s = shared();
    Normed message = {a.mail + which * Normed::WORDS};
    word own = 16 * i + lane_n(), n = 16 * band + lane_n();
    float scale = s.rough_scales[which], x = __fadd_rn(s.stream[own], value), y = x * scale;
    message.send(n, y * s.norm_weights[which][own], live);
    float squares = sum_of<16>(fmaf(y, y, a.eps * scale * scale));
    __syncwarp();
    if (!live) return;
    if (!lane_n()) message.send_note(band, squares);
    if (!band) message.send_note(BANDS + lane_n(), x);
    if (which) a.summed[n] = x;
    else s.stream[own] = x;
}

DEVICE void send_swiglu(const Arguments& a, word band, bool live, float sum) {
    float gate = __fmul_rn(sum, shared().norm_scale), up = __shfl_xor_sync(ALL_LANES, gate, 8);
    float value = swiglu(gate, up);
    Activated{a.mail + 2 * Normed::WORDS}.send(8 * band + lane_n(), value, live && lane_n() < 8);
}

// A barrier. True for the whole block if any thread's message did not come.
DEVICE bool any_late(bool came) {
    if (!came) give_up();
    return __syncthreads_or(!came);
}

constexpr int FIRST_QKV_BLOCKS = (QKV_FIRST_BANDS + QKV_EACH - 1) / QKV_EACH;

// Each block has bands of only one of the two stacked matrices. Calls use(product, share, matrix,
// the matrix's first output).
template <class Use>
DEVICE void with_own_qkv(const Arguments& a, Use use) {
    if (!QKV_SECOND_BANDS || blockIdx.x < FIRST_QKV_BLOCKS) {
        FirstQKV product;
        use(product, Share<QKV_FIRST_BANDS, QKV_EACH>{}, a.first_qkv, 0);
    } else if constexpr (QKV_SECOND_BANDS > 0) {
        SecondQKV product;
        Share<QKV_SECOND_BANDS, QKV_EACH> share = {blockIdx.x - FIRST_QKV_BLOCKS};
        use(product, share, a.second_qkv, 16 * QKV_FIRST_BANDS);
    }
}

template <class Use>
DEVICE void for_own_mail(Use use) {
    ROLLED for (word line = blockIdx.x + BLOCKS * warp(); line < MAIL_WORDS / 32; line += BLOCKS * WARPS)
        use(32 * line + lane());
}

// Weights would push the messages' zeros out of L2, and a poll would then queue for memory.
DEVICE void keep_mail_cached(const Arguments& a) {
    for_own_mail([&](word at) { prefetch(a.mail + at); });
}

// Copies the launch's inputs to shared memory, and multiplies by the output projection.
DEVICE void project_output(const Arguments& a) {
    Shared& s = shared();
    Share<BANDS> own;
    auto locate = [&](word i) { return Output::run_at(a.output, own[i]); };
    // Into shared memory, since a wait for a register would also wait for the weights.
    if (!threadIdx.x) copy_cached<4>(&s.outliers, a.outliers);
    if (threadIdx.x < 16) copy_cached<4>(s.sample + threadIdx.x, a.stream + threadIdx.x);
    UNROLLED for (int first = 0; first < ATTENDED; first += 8 * THREADS)
        if (word at = first + 8 * threadIdx.x; at < ATTENDED)
            copy_async(s.x.ordinary + at, a.attended + ATTENDED + at, true);
    commit_copies();
    Output output;
    output.active = own.any(), output.request(locate);
    UNROLLED for (int first = 0; first < ATTENDED; first += 8 * THREADS)
        if (word at = first + 8 * threadIdx.x; at < ATTENDED)
            *(uint4*)(s.x.outliers + at) = {};
    ROLLED for (word i = threadIdx.x; i < 16 * OWN; i += THREADS) {
        word n = 16 * own[i / 16] + i % 16;
        copy_cached<4>(s.stream + i, a.stream + n);
        copy_cached<4>(s.norm_weights[0] + i, a.mlp_norm + n);
        copy_cached<4>(s.norm_weights[1] + i, a.next_norm + n);
    }
    ROLLED for (word e = threadIdx.x; BIASED && e < EXPERTS; e += THREADS)
        copy_cached<4>(s.bias + e, a.bias + e);
    if (!threadIdx.x) copy_cached<4>(&s.position, a.positions);
    commit_copies();
    keep_mail_cached(a), output.prefetch_rest(locate, a.prefetch_lines);
    await_copies_except<1>();
    __syncthreads();
    if (s.outliers) {
        ROLLED for (word at = 8 * threadIdx.x; at < ATTENDED; at += 8 * THREADS)
            *(uint4*)(s.x.outliers + at) = stream4((const word*)(a.attended + at));
        __syncthreads();
    }
    if (last_warp()) {
        float scale = rough_scale(s.sample[lane_n()], a.eps);
        if (!lane()) s.rough_scales[0] = scale;
    }
    output.multiply(locate, s.x, s.sums);
    await_copies_except<0>();
}

// The block's last threads have an expert each. For the others this is negative.
DEVICE int own_expert() { return threadIdx.x - (THREADS - EXPERTS); }
static_assert(EXPERTS % 32 == 0 && 1024 % EXPERTS == 0 && EXPERTS <= THREADS);
constexpr int ABSENT = -0x7FFFFFFF - 1;

// Finds each expert's score, and the key by which it is ranked, as Router::choose does.
DEVICE bool receive_logits(const Arguments& a) {
    Shared& s = shared();
    int e = own_expert();
    if (e < 0) return true;
    if (e < 32) s.chosen[e] = EXPERTS;
    word parts[ROUTER_PARTS];
    bool came = poll([&] {
        bool all = true;
        UNROLLED for (int i = 0; i < ROUTER_PARTS; i++)
            parts[i] = load_relaxed(a.mail + LOGITS_AT + e + i * EXPERTS);
        UNROLLED for (word each : parts) all &= each != 0;
        return all;
    });
    float logit = 0;
    UNROLLED for (word each : parts) logit += __uint_as_float(~each);
    float score = SOFTMAX ? logit : __fdividef(1, 1 + __expf(-logit));
    int key = __float_as_uint(BIASED ? __fadd_rn(score, s.bias[e]) : score);
    key ^= key >> 31 & 0x7FFFFFFF;
    s.scores[e] = score, s.keys[e] = max(key, ABSENT + 1);
    return came;
}

// Each warp ranks its 32 experts among all, from its best down, until one falls outside TOP_K.
DEVICE void rank_experts() {
    Shared& s = shared();
    int e = own_expert();
    if (e < 0) return;
    constexpr int EACH = EXPERTS / 32;
    int key = s.keys[e], others[EACH], their_warp = EACH * lane() / 32;
    UNROLLED for (int i = 0; i < EACH; i++) others[i] = s.keys[EACH * lane() + i];
    int best = __reduce_max_sync(ALL_LANES, key);
    ROLLED for (int taken = 0; taken < TOP_K; taken++) {
        int higher = 0, holder = __reduce_min_sync(ALL_LANES, key == best ? e : EXPERTS);
        int bar = best - (their_warp < e / 32);  // of equal keys, the earlier wins
        UNROLLED for (int other : others) higher += other > bar;
        int rank = taken + __reduce_add_sync(ALL_LANES, their_warp == e / 32 ? 0 : higher);
        if (e == holder) key = ABSENT;
        best = __reduce_max_sync(ALL_LANES, key);
        if (rank >= TOP_K) break;
        if (e == holder) s.chosen[rank] = e;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) layer_tail(const Arguments a) {
    let_next_start(), await_previous();
    Shared& s = shared();
    Share<BANDS> own;
    project_output(a);

    // The router, and the shared expert while the logits travel.
    Share<ROUTER_RUNS> runs;
    auto locate_logits = [&](word i) {
        Run run = Logits::run_at(a.router, runs[i] / ROUTER_PARTS);
        return run.first_piece = runs[i] % ROUTER_PARTS * Logits::PIECES, run;
    };
    Logits logits;
    logits.active = runs.any(), logits.request(locate_logits);
    __syncthreads();
    own.finish([&](word i, word band, bool live) {
        add_and_send(a, 0, i, band, live, Output::total(s.sums, i, a.output));
    });
    if (any_late(Normed{a.mail}.receive(s.x, s.notes))) return;
    if (last_warp()) {
        float scale = norm_scale(s.notes), rough = rough_scale(s.notes[BANDS + lane_n()], a.eps);
        if (!lane()) s.norm_scale = scale, s.rough_scales[1] = rough;
    }
    logits.multiply(locate_logits, s.x, s.sums);
    Share<EXPERT_BANDS> shared_bands;
    auto locate_shared = [&](word i) {
        return SharedGateUp::run_at(a.shared_gate_up, shared_bands[i]);
    };
    SharedGateUp shared_gate_up;
    shared_gate_up.active = shared_bands.any(), shared_gate_up.request(locate_shared);
    __syncthreads();
    runs.finish([&](word i, word run, bool live) {
        float part = __fmul_rn(Logits::total(s.sums, i, a.router), s.norm_scale);
        word at = run % ROUTER_PARTS * EXPERTS + run / ROUTER_PARTS * 16 + lane_n();
        if (live) send_float(a.mail + LOGITS_AT + at, part);
    });
    shared_gate_up.multiply(locate_shared, s.x, s.shared_sums);
    if (any_late(receive_logits(a))) return;

    // The routed experts' gates and ups.
    keep_mail_cached(a), rank_experts();
    __syncthreads();
    const int* chosen = s.chosen;
    Share<TOP_K * EXPERT_BANDS> routed;
    auto locate_routed = [&](word i) {
        word band = chosen[routed[i] / EXPERT_BANDS] * EXPERT_BANDS + routed[i] % EXPERT_BANDS;
        return GateUp::run_at(a.gate_up, band);
    };
    auto locate_shared_down = [&](word i) {
        Run run = SharedDown::run_at(a.shared_down, own[i]);
        return run.first_column = TOP_K * EXPERT_WIDTH, run;
    };
    auto locate_down = [&](word i) {
        if (ONE_DOWN && i >= OWN * TOP_K) return locate_shared_down(i - OWN * TOP_K);
        Run run = Down::run_at(a.down, chosen[i % TOP_K] * BANDS + own[i / TOP_K]);
        return run.first_column = i % TOP_K * EXPERT_WIDTH, run;
    };
    GateUp gate_up;
    gate_up.active = routed.any(), gate_up.request(locate_routed);
    gate_up.prefetch_rest(locate_routed, a.prefetch_lines);
    shared_bands.finish([&](word i, word band, bool live) {
        float sum = SharedGateUp::total(s.shared_sums, i, a.shared_gate_up);
        send_swiglu(a, TOP_K * EXPERT_BANDS + band, live, sum);
    });
    Router router = {nullptr, nullptr, nullptr, s.ids, s.topk_weights, 0, a.routed_scale};
    if (warp() == WARPS - 2) router.record(0, s.position >= 0, s.scores, chosen);
    gate_up.multiply(locate_routed, s.x, s.sums);
    Down down;
    down.active = own.any(), down.request(locate_down);
    __syncthreads();
    routed.finish([&](word i, word band, bool live) {
        send_swiglu(a, band, live, GateUp::total(s.sums, i, a.gate_up));
    });
    down.prefetch_rest(locate_down, a.prefetch_lines);
    if (!ONE_DOWN && own.any()) SharedDown::prefetch_lines(locate_shared_down, 0, a.prefetch_lines);

    // Down, and the experts' weighted sum.
    Activated activated = {a.mail + 2 * Normed::WORDS};
    if (any_late(!own.any() || activated.receive(s.x, nullptr))) return;
    down.multiply(locate_down, s.x, s.sums);
    PieceSums* shared_down_sums = s.sums + OWN * TOP_K * Down::PIECES;
    if constexpr (!ONE_DOWN) {
        SharedDown shared_down;
        shared_down.active = own.any(), shared_down.request(locate_shared_down);
        shared_down.multiply(locate_shared_down, s.x, shared_down_sums);
    }
    auto finish_down = [&] {
        own.finish([&](word i, word band, bool live) {
            float value = 0;
            UNROLLED for (int pair = 0; pair < PER_TOKEN; pair++) {
                float product = pair < TOP_K ? Down::total(s.sums, i * TOP_K + pair, a.down)
                                             : SharedDown::total(shared_down_sums, i, a.shared_down);
                if (s.topk_weights[pair] != 0) value = fmaf(product, s.topk_weights[pair], value);
            }
            add_and_send(a, 1, i, band, live, value);
        });
    };

    // The next layer's QKV.
    with_own_qkv(a, [&](auto& qkv, auto share, const Operand& matrix, int first_output) {
        auto locate = [&](word i) { return qkv.run_at(matrix, share[i]); };
        qkv.active = share.any(), qkv.request(locate);
        __syncthreads();
        finish_down();
        qkv.prefetch_rest(locate, a.prefetch_lines);
        Normed normed = {a.mail + Normed::WORDS};
        if (any_late(!share.any() || normed.receive(s.x, s.notes))) return;
        if (last_warp()) {
            float scale = norm_scale(s.notes);
            if (!lane()) s.norm_scale = scale;
        }
        qkv.multiply(locate, s.x, s.sums);
        for_own_mail([&](word at) { a.next_mail[at] = 0; });
        __syncthreads();
        share.finish([&](word i, word band, bool live) {
            float value = __fmul_rn(qkv.total(s.sums, i, matrix), s.norm_scale);
            if (live) a.qkv[first_output + 16 * band + lane_n()] = value;
        });
    });
    if (word pair = threadIdx.x; !blockIdx.x && pair < PER_TOKEN)
        a.ids[pair] = s.ids[pair], a.topk_weights[pair] = s.topk_weights[pair];
}
