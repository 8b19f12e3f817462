// Head norms, rope and the cache write, for several rows. The grid is over KV heads, then rows.
#include <rope.cuh>
#include <together.cuh>

struct Arguments {
    PagedKV kv;
    half* queries;
    float* gates;
    Rope rope;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) rope(const Together<Arguments> all) {
    let_next_start(), await_previous();
    const Arguments& a = all.own();
    a.rope.apply(blockIdx.y, blockIdx.x, a.kv, a.queries, a.gates, [] {});
}
