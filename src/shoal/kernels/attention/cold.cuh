// What prefill's kernels over cold pages share: their arguments, and a block's queries and pages.
//
// A block has a tile of one KV head's queries, and one split of the pages that the tile reads. The
// grid is over tiles, splits and KV heads, so that blocks that run together read the same pages.
#pragma once
#include <warp.cuh>

struct Arguments {
    const half* queries;
    const word* levels;  // the queries in int8, and their scales, if the pages are quantised
    const float* scales;
    const int *span, *table;
    const int* picks;  // [tiles, KV heads, count] page numbers, if each tile has picked its own
    const char *index, *records;
    half* out;  // a PartialAttention: see kv_quant/layout.py
    float* lse;
    int width, physical_pages, record_pages;
    int staged;  // `records` are a copy for this launch, by page number and from `first_head` on
    int first_head, tail, count;
};

struct Tile {
    static constexpr int GROUP = HEADS / KV_HEADS;
    const Arguments& a;
    int kv_head, begin, queries, oldest, first, end;  // it reads entries `first` to `end` of a list

    // Without picks, the list is the latest `count` cold pages, or all if there are fewer.
    DEVICE Tile(const Arguments& a) : a(a), kv_head(a.first_head + blockIdx.z) {
        begin = blockIdx.x * QUERIES, queries = min(a.span[1] * GROUP - begin, QUERIES);
        int cold = max(a.span[2] / PAGE_TOKENS - a.tail, 0), listed = min(cold, a.count);
        int each = (listed + gridDim.y - 1) / gridDim.y;
        oldest = 1 + cold - listed, first = blockIdx.y * each, end = min(first + each, listed);
    }

    // Counts the heads of all rows. Queries past the tile's last repeat that one.
    DEVICE word index(int query) const {
        word own = begin + min(query, queries - 1);
        return own / GROUP * HEADS + kv_head * GROUP + own % GROUP;
    }

    // Where a query's result for this split goes.
    DEVICE word result(int query) const { return index(query) * gridDim.y + blockIdx.y; }

    // The page of a list entry. Entries past the split's last repeat that one.
    DEVICE int number(int entry) const {
        entry = min(entry, end - 1);
        if (!a.picks) return oldest + entry;
        return a.picks[(blockIdx.x / PICK_TILES * KV_HEADS + kv_head) * a.count + entry];
    }

    DEVICE int physical(int number) const { return a.table[a.span[3] * a.width + number]; }

    // Counts the records of all the launch's heads.
    DEVICE int record(int number, int physical) const {
        return blockIdx.z * a.record_pages + (a.staged ? number : physical);
    }

    // True if the block has nothing more to do.
    DEVICE bool skip_if_empty() const {
        if (first >= end && (int)threadIdx.x < queries) a.lse[result(threadIdx.x)] = MINUS_INFINITY;
        return first >= end || queries <= 0;
    }
};
