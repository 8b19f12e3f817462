// The gemm of decoding: up to 128 rows times a matrix, two stacked matrices, or their experts.
//
// A block has BANDS bands of weights and 8 * GROUPS tokens, and its WARPS warps take turns at the
// pieces. With EAGER, a warp loads a piece's activations along with its weights. The grid is over
// blocks of bands, blocks of rows (or items of a WorkList), and PARTS ranges of columns.
#include <decode_gemm.cuh>
#include <together.cuh>

using Launches = Together<Arguments, PARTS>;

constexpr int THREADS = 32 * WARPS, TOKENS = 8 * GROUPS;
constexpr int TURNS = (16 * TOKENS + THREADS - 1) / THREADS;  // tokens that a thread finishes

// Finishes the RMS norm that the previous kernel's ResidualEpilogue began. The sums of squares are
// copied to shared memory at the start: registers would spill, and a late load would add latency.
struct Norm {
    static constexpr int SQUARES = (COLUMNS + 15) / 16, RUN = SQUARES % 64 ? 1 : 4;
    static constexpr int FLOATS = NORMS ? TOKENS * ((SQUARES + 3) / 4 * 4) : 0;

    template <class Use>
    static DEVICE void for_own_runs(word token, Use use) {
        float* partials = (float*)shared_memory() + token * SQUARES + RUN * lane_n();
        UNROLLED for (int i = 0; i < SQUARES; i += 16 * RUN)
            if (SQUARES % 16 == 0 || i + lane_n() < SQUARES) use(partials + i, i);
    }

    static DEVICE void load(const Arguments& a, word token, word row) {
        const float* squares = a.x.squares + (row * SQUARES + RUN * lane_n());
        for_own_runs(token, [&](float* partials, int i) { copy_cached<4 * RUN>(partials, squares + i); });
        commit_copies();
    }

    static DEVICE float scale(word token) {
        await_copies_except<0>();
        float total = 0;
        for_own_runs(token, [&](float* partials, int) {
            float4 run = RUN == 4 ? *(float4*)partials : float4{};
            total += RUN == 4 ? (run.x + run.y) + (run.z + run.w) : *partials;
        });
        return rsqrtf(sum_of<16>(total) * (1.0f / COLUMNS));
    }
};

// One token's outputs in the block's bands. The epilogue's inputs load while the weights arrive.
struct Token {
    word row;
    ResidualEpilogue epilogues[BANDS];
    float sums[BANDS], scale;

    DEVICE void load(const Arguments& a, word number, word own_row, int band) {
        row = own_row;
        if (NORMS) Norm::load(a, number, row / FANOUT);
        UNROLLED for (int b = 0; b < (EPILOGUE == RESIDUAL ? BANDS : 0); b++)
            epilogues[b].load(a, row, 16 * (band + b) + lane_n());
    }

    DEVICE void finish(const Arguments& a, bool live, int band, int offset, int outputs) const {
        UNROLLED for (int b = 0; b < BANDS; b++) {
            float value = __fmul_rn(sums[b], scale);
            int n = 16 * (band + b) + lane_n();
            if (EPILOGUE == RESIDUAL) {
                epilogues[b].finish(a, row, n, live, value);
            } else if (EPILOGUE == SWIGLU) {
                value = swiglu(value, __shfl_xor_sync(ALL_LANES, value, 8)), n -= 8 * (band + b);
                if (live && lane_n() < 8 && n < OUT_STRIDE)
                    a.next_input.store(row, n, OUT_STRIDE, {value});
            } else if (live && n < outputs) {
                a.out[(row * PARTS + Launches::z()) * OUT_STRIDE + offset + n] = value;
            }
        }
    }
};

template <template <int> class Encoding>
DEVICE void gemm(
    const Arguments& a, Item& item, Matrix matrix, word own_band, int band, int offset, int outputs
) {
    using P = Piece<Encoding>;
    constexpr int PIECES = (P::COUNT + PARTS - 1) / PARTS, KEPT = WARPS > 1 ? PIECES : 1;
    constexpr int MAX_STEPS = (PIECES + WARPS - 1) / WARPS;  // pieces for one warp
    constexpr bool EVEN = P::COUNT % (PARTS * WARPS) == 0;
    // Each piece's sums, in rows of 20 floats and not 16, which avoids bank conflicts.
    auto partials = (float (*)[KEPT][TOKENS][20])((float*)shared_memory() + Norm::FLOATS);
    word begin = PARTS > 1 ? Launches::z() * PIECES : 0, end = min((int)begin + PIECES, P::COUNT);
    const word* weights = matrix.bands + (unsigned long long)own_band * P::Weights::BAND_WORDS;

    Token tokens[TURNS] = {};
    word outliers;  // the flag. With several groups it is loaded late, to spare a register
    auto token_of = [](int turn) -> int { return (threadIdx.x + turn * THREADS) / 16; };
    // True for whole warps (two tokens each), since the epilogue shuffles between their lanes.
    auto finishes = [&](int turn) { return token_of(turn) / 2 * 2 < min(item.count, TOKENS); };

    auto add_plane = [&](Plane plane, word first) {
        bool first_pass = plane == ORDINARY, paired = PAIRED && first_pass;
        auto exists = [&](int step) { return step < MAX_STEPS && (EVEN || first + step * WARPS < end); };
        P piece;
        if (exists(0)) piece.load_weights(weights, first);
        if (first_pass) P::Weights::fetch_codebook();
        keep_order();
        if (first_pass && !ROUTED) await_previous();
        if (first_pass) item.count_rows(a);
        const half* rows[GROUPS];
        UNROLLED for (int group = 0; group < GROUPS; group++) {
            word row = item.row(a, 8 * group + lane_g()) / FANOUT;
            rows[group] = paired ? a.x.paired + Activations::in_pairs(row, 8 * lane_t(), COLUMNS)
                                 : a.x.planes + ((2 * row + plane) * COLUMNS + 8 * lane_t());
        }
        if (EAGER && exists(0)) piece.load_rows(rows, first, paired);
        if (first_pass && GROUPS == 1) outliers = load((const word*)a.x.outliers);
        UNROLLED for (int turn = 0; turn < TURNS; turn++) {
            word row = item.row(a, token_of(turn));
            if (first_pass && finishes(turn)) tokens[turn].load(a, token_of(turn), row, band);
        }
        keep_order();
        if (first_pass) P::Weights::await_codebook();

        ROLLED for (int step = 0; step < MAX_STEPS; step++) {
            if (!exists(step)) break;
            word own = first + step * WARPS;
            if (!EAGER) piece.load_rows(rows, own, paired);
            piece.multiply(matrix.headroom, [&](int b, word token, word n, float sum) {
                float& to = partials[b][WARPS > 1 ? own - begin : 0][token][n];
                to = WARPS > 1 || !step ? sum : to + sum;
            });
            if (exists(step + 1)) piece.load_weights(weights, own + WARPS);
            if (EAGER && exists(step + 1)) piece.load_rows(rows, own + WARPS, paired);
        }
        if (first_pass && GROUPS > 1) outliers = load((const word*)a.x.outliers);
        // No prefetch for the experts of several rows: they would push each other out of L2.
        bool prefetches =
            ROUTED ? !LISTED && item.place < a.slots : !item_block() && !Launches::z();
        if (first_pass && prefetches) a.next_weights.request(item.place);
        UNROLLED for (int turn = 0; turn < TURNS; turn++)
            tokens[turn].scale = NORMS && finishes(turn) ? Norm::scale(token_of(turn)) : 1;
        __syncthreads();

        float unit = P::Weights::unit(matrix.headroom, lane_n() / 8);
        if (plane == OUTLIERS) unit *= OUTLIER_SCALE;
        UNROLLED for (int turn = 0; turn < TURNS; turn++)
            UNROLLED for (int b = 0; b < BANDS; b++) {
                if (!finishes(turn)) continue;
                float sum = 0;
                UNROLLED for (int i = 0; i < KEPT; i++)
                    if (EVEN || begin + i < end) sum += partials[b][i][token_of(turn)][lane_n()];
                tokens[turn].sums[b] = fmaf(sum, unit, first_pass ? 0 : tokens[turn].sums[b]);
            }
    };
    add_plane(ORDINARY, begin + warp());
    if (outliers) {
        __syncthreads();
        add_plane(OUTLIERS, unhoisted(begin + warp()));
    }
    UNROLLED for (int turn = 0; turn < TURNS; turn++) {
        if (!LISTED) tokens[turn].row = item.first + token_of(turn);  // again, to spare a register
        if (finishes(turn))
            tokens[turn].finish(a, token_of(turn) < item.count, band, offset, outputs);
    }
}

#ifdef TOP_K
// With a single row, every block repeats the routing to find its own expert. That is quicker than
// another launch. One block also records the choice, for the down projection.
DEVICE int own_expert(const Arguments& a) {
    bool shared = blockIdx.y == TOP_K, records = blockIdx.y == PER_TOKEN - 1 && !blockIdx.x;
    if (shared && !records) return EXPERTS;
    return a.router.choose<THREADS>(0, blockIdx.x % WARPS, records)[blockIdx.y];
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) decode_gemm(const Launches all) {
    const Arguments& a = all.own();
    let_next_start();
    if (ROUTED) await_previous();  // a dense gemm waits later, once its weights are requested
#ifdef TOP_K
    Item item = {own_expert(a), (int)blockIdx.y};
#else
    Item item;
    if (!item.find(a, TOKENS)) return;
#endif
    int band = band_block() * BANDS;
    bool below = !ROUTED && SECOND_OUTPUTS && band >= BANDS_EACH;  // in the second of two stacked
    bool second = ROUTED ? item.expert == a.experts : below;
    if (below) band -= (BANDS_EACH + BANDS - 1) / BANDS * BANDS;
    Matrix matrix = second ? a.second : a.first;
    item.place = second ? item.expert : a.place_of(item.expert);
    int own = second ? band : a.first_band(item.place, matrix) + band;
    int offset = below ? OUTPUTS : 0, outputs = below ? SECOND_OUTPUTS : OUTPUTS;
    if (SAME<FIRST<1>, SECOND<1>> || !second)
        gemm<FIRST>(a, item, matrix, own, band, offset, outputs);
    else gemm<SECOND>(a, item, matrix, own, band, offset, outputs);
}
