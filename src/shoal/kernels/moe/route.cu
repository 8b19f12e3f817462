// A block chooses a row's experts, and puts the row on their lists: see WorkList in batch.py.
//
// Rows join a list by atomics, which needs no sort and no second launch. Their order varies from
// run to run, but a gemm gives a row the same bits wherever it stands in the list.
#include <routing.cuh>

struct Arguments {
    Router router;
    uint2* items;
    int *members, *counts;
};

extern "C" __global__ void __launch_bounds__(256) route(const Arguments a) {
    let_next_start(), await_previous();
    word row = blockIdx.x, pair = row * PER_TOKEN + threadIdx.x;
    int position = load((const word*)a.router.positions + row);
    const int* chosen = a.router.choose<256>(row, row % 4, true);
    if (threadIdx.x >= PER_TOKEN || !a.counts || position < 0) return;
    int expert = chosen[threadIdx.x], rank = atomicAdd(a.counts + expert, 1);
    a.members[expert * gridDim.x + rank] = pair;
    if (ITEM_SIZE && rank % max(ITEM_SIZE, 1) == 0)
        a.items[PACKED ? atomicAdd(a.counts + EXPERTS + 1, 1) : pair] = {expert + 1u, (word)rank};
}
