// A block's queries in a round: up to QUERIES of one sequence and KV head, by row and then head.
//
// The sequences' tiles are numbered one after another, so that a launch needs few more blocks than
// it has work for, however its rows are divided. `query_tiles` in decode.py counts them.
#pragma once
#include <warp.cuh>

constexpr int common_factor(int a, int b) { return b ? common_factor(b, a % b) : a; }

struct QueryTile {
    static constexpr int GROUP = HEADS / KV_HEADS;
    static constexpr int SLACK = QUERIES - common_factor(GROUP, QUERIES);  // in a span's last tile
    int kv_head, first_row, rows, start, slot;  // the last four are the sequence's span
    int begin, count;  // of the span's queries. A tile that has none has a count of 0 or less

    static DEVICE int first_tile(word first_row, word sequence) {
        return (first_row * GROUP + sequence * SLACK) / QUERIES;
    }

    static DEVICE QueryTile find(const uint4* spans, int sequences, int number, int kv_head) {
        int found = 0;
        ROLLED for (int base = 1; !ONE_ROW && base < sequences; base += 32) {
            int each = min(base + (int)lane(), sequences - 1);
            uint4 span = spans[each];
            bool begun = span.y && first_tile(span.x, each) <= number;
            found = __reduce_max_sync(ALL_LANES, begun ? each : found);
        }
        uint4 span = spans[found];
        if (ONE_ROW && QUERIES >= GROUP)
            return {kv_head, 0, 1, (int)span.z, (int)span.w, 0, span.y && !number ? GROUP : 0};
        int rows = span.y, begin = (number - first_tile(span.x, found)) * QUERIES;
        int count = begin < 0 ? 0 : min(rows * GROUP - begin, QUERIES);
        return {kv_head, (int)span.x, rows, (int)span.z, (int)span.w, begin, count};
    }

    // Queries past the tile's last repeat that one, and their results are not stored.
    DEVICE word in_span(int query) const { return begin + min(query, count - 1); }
    DEVICE int depth(int query) const { return ONE_ROW ? 0 : in_span(query) / GROUP; }
    DEVICE int position(int query) const { return start + depth(query); }
    DEVICE word row(int query) const { return first_row + depth(query); }
    DEVICE word head(int query) const { return kv_head * GROUP + in_span(query) % GROUP; }
    DEVICE word index(int query) const { return row(query) * HEADS + head(query); }
};
