// Prefill attention over unquantised keys and values. With a `tail`, it skips the cold pages: those
// between page 0 and the `tail` pages that end with the chunk's first.
//
// A block has QUERIES of the chunk's queries of one KV head. A page's keys are copied while the
// last page's values are in use, and its values while its keys are.
// The grid is over KV heads and tiles of queries.
constexpr int THREADS = 32 * WARPS, QUERIES = 8 * EIGHTS * WARPS, SHARERS = 1;
#include <activations.cuh>
#include <softmax.cuh>

struct Arguments {
    PagedKV kv;
    const half* queries;
    const float* gates;
    const int* span;
    half* partial;  // if this is given, a PartialAttention is written in place of `out`
    float* lse;
    Activations out;
    int window, tail, padded_rows;
};

struct Shared {
    Page page;
    Vector queries[QUERIES];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend_chunk(const Arguments a) {
    let_next_start(), await_previous();
    Shared& shared = *(Shared*)shared_memory();
    int rows = a.span[1], start = a.span[2], slot = a.span[3], kv_head = blockIdx.x;
    int begin = (gridDim.y - 1 - blockIdx.y) * QUERIES;  // late rows see most keys, so start first
    int count = min(rows * GROUP - begin, QUERIES), own = warp() * 8 * EIGHTS;
    // Rows that only pad the chunk get zeros.
    for (int i = 4 * threadIdx.x + max(count, 0) * DIM; i < QUERIES * DIM; i += 4 * THREADS)
        if (word query = begin + i / DIM; !a.partial && query < a.padded_rows * GROUP)
            a.out.store(
                query / GROUP, (kv_head * GROUP + query % GROUP) * DIM + i % DIM, HEADS * DIM,
                {0.f, 0.f, 0.f, 0.f}
            );
    if (count <= 0) return;
    auto row_of = [&](int query) -> int { return word(begin + min(query, count - 1)) / GROUP; };
    auto index_of = [&](int query) -> word {
        return row_of(query) * HEADS + kv_head * GROUP + word(begin + query) % GROUP;
    };
    auto newest_of = [&](int query) { return start + (CAUSAL ? row_of(query) : rows - 1); };
    int first = max((start + row_of(0) - a.window + 1) / PAGE_TOKENS, 0),
        last = newest_of(QUERIES) / PAGE_TOKENS;
    int first_hot = a.tail ? start / PAGE_TOKENS - a.tail + 1 : 0;
    int seen_by_all = start + row_of(QUERIES) - a.window + 1, page = a.kv.page(slot, first);

    auto copy = [&](Vector* to, int plane) {
        copy_tokens<THREADS>(to, a.kv.at(plane, page));
        commit_copies();
    };
    auto arrived = [] { await_copies_except<0>(), __syncthreads(); };
    copy_vectors<QUERIES, THREADS>(shared.queries, [&](int first, word own, word d) {
        return a.queries + index_of(first + own) * DIM + d;
    });
    copy(shared.page.keys, kv_head);

    Softmax softmax;
    ROLLED for (int number = first; number <= last; number = max(number + 1, first_hot)) {
        int position = number * PAGE_TOKENS, next = a.kv.page(slot, max(number + 1, first_hot));
        bool masked = position < seen_by_all || position + PAGE_TOKENS - 1 > newest_of(0);
        arrived();
        copy(shared.page.values, KV_HEADS + kv_head), page = next;
        auto view = [&](int eight) {
            int query = own + 8 * eight + lane_g();
            return View{
                start + row_of(query) - a.window + 1 - position, newest_of(query) - position
            };
        };
        softmax.add(shared.queries + own, shared.page, masked, view, [&] {
            arrived();
            if (number < last) copy(shared.page.keys, kv_head);
        });
    }

    if (a.partial) {
        UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
            int query = own + 8 * eight + lane_g();
            softmax.store<DIM>(eight, query < count, a.partial, a.lse, index_of(query));
        }
        return;
    }

    // Each warp transposes its sums in its queries' shared memory, so that it writes whole rows.
    auto transposed = (float (*)[WIDTH + 8])(shared.queries + own);
    static_assert(EIGHTS >= 2);
    __syncwarp();
    UNROLLED for (int eight = 0; eight < EIGHTS; eight++) {
        float weight = __fdividef(
            a.gates ? a.gates[index_of(own + 8 * eight + lane_g())] : 1,
            sum_of<4>(softmax.total[eight])
        );
        UNROLLED for (int n = 0; n < DIM / 8; n++)
            *((float2*)transposed[lane_g()] + 4 * n +
              lane_t()) = {softmax.sum(eight, n, 0) * weight, softmax.sum(eight, n, 1) * weight};
        __syncwarp();
        ROLLED for (word i = lane(); i < 2 * WIDTH; i += 32) {
            word g = i / (WIDTH / 4), d = i % (WIDTH / 4) * 4, query = own + 8 * eight + g;
            float4 four = *(const float4*)(transposed[g] + d);
            if (query < count && d < DIM)
                a.out.store(
                    row_of(query), (index_of(query) - row_of(query) * HEADS) * DIM + d, HEADS * DIM,
                    {four.x, four.y, four.z, four.w}
                );
        }
        __syncwarp();
    }
}
