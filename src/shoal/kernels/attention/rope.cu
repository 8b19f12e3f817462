// Head norms, rope and the cache write, for many rows. The grid is over a row's vectors, then rows.
#include <rope.cuh>

constexpr int VECTORS = FIRST_QUERY + HEADS;

struct Arguments {
    PagedKV kv;
    half* queries;
    float* gates;
    const int *positions, *slots;
    Rope rope;
};

extern "C" __global__ void __launch_bounds__(THREADS) rope(const Arguments a) {
    let_next_start(), await_previous();
    int row = blockIdx.y, vector = (blockIdx.x * THREADS + threadIdx.x) / TEAM_LANES;
    int position = a.positions[row], slot = a.slots[row], head = vector - FIRST_QUERY;
    bool has_gate = a.gates && head >= 0 && head < HEADS && threadIdx.x % TEAM_LANES == 0;
    float logit = has_gate ? a.rope.gate_logit(row, head) : 0;
    Rope::Loaded loaded;
    a.rope.load(row, min(vector, VECTORS - 1), loaded);
    keep_order();
    Quads quads = a.rope.finish(vector, loaded);
    if (head < 0 && position >= 0) {
        int page = a.kv.page(slot, position / PAGE_TOKENS);
        quads.store<DIM>(cached(a.kv, vector, page, position % PAGE_TOKENS));
    }
    if (head >= 0 && head < HEADS) quads.store<DIM>(a.queries + (row * HEADS + head) * DIM);
    if (has_gate) a.gates[row * HEADS + head] = softplus(logit);
}
