// Prefill attention over cold pages that are not quantised, with float32 sums.
//
// A page's keys are copied while the last page's values are in use, and its values while its keys
// are.
constexpr int THREADS = 32 * WARPS, QUERIES = 8 * EIGHTS * WARPS, SHARERS = 1;
#include <cold.cuh>
#include <softmax.cuh>

struct Shared {
    Page page;
    Vector queries[QUERIES];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend_plain(const Arguments a) {
    let_next_start(), await_previous();
    Shared& shared = *(Shared*)shared_memory();
    Tile tile(a);
    if (tile.skip_if_empty()) return;

    auto record_of = [&](int entry) {
        int number = tile.number(entry);
        return tile.record(number, tile.physical(number));
    };
    int record = record_of(tile.first), own = warp() * 8 * EIGHTS;
    auto copy = [&](Vector* to, int plane) {
        copy_tokens<THREADS>(
            to, (const half*)a.records + (2ll * record + plane) * PAGE_TOKENS * DIM
        );
        commit_copies();
    };
    auto arrived = [] { await_copies_except<0>(), __syncthreads(); };
    copy_vectors<QUERIES, THREADS>(shared.queries, [&](int first, word own, word d) {
        return a.queries + tile.index(first + own) * DIM + d;
    });
    copy(shared.page.keys, 0);

    Softmax softmax;
    ROLLED for (int entry = tile.first; entry < tile.end; entry++) {
        int next = record_of(entry + 1);
        arrived();
        copy(shared.page.values, 1), record = next;
        softmax.add(shared.queries + own, shared.page, false, [](int) { return View{}; }, [&] {
            arrived();
            if (entry + 1 < tile.end) copy(shared.page.keys, 0);
        });
    }
    UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
        int query = own + 8 * eight + lane_g();
        softmax.store<WIDTH>(eight, query < tile.queries, a.out, a.lse, tile.result(query));
    }
}
