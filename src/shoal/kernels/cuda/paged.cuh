// One layer's keys and values: see PagedKV in batch.py.
#pragma once
#include <warp.cuh>

struct PagedKV {
    half* pool;
    const int* table;
    int pages, width;

    DEVICE int page(int slot, word number) const { return table[slot * width + number % width]; }

    // Planes are the KV heads' keys, and then their values.
    DEVICE half* at(int plane, int page) const {
        return pool + (long long)(plane * pages + page) * (PAGE_TOKENS * DIM);
    }
};
