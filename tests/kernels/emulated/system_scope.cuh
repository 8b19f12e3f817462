// Stands in for kernels/exchange/system_scope.cuh, between emulated ranks that are processes.
// It is as unhelpful as the memory model allows: a relaxed store arrives only with the next
// release, and a rank may stall just after it has read a flag.
#pragma once
#include <ptx.cuh>
#include <time.h>

struct Pending {
    uint4 *at, value;
};
static Pending pending[1 << 12];
static int pending_count;

UNWATCHED inline unsigned long long nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

UNWATCHED inline void store_relaxed(uint4* at, uint4 v) {
    if (pending_count == sizeof pending / sizeof *pending) abort();
    accessed(at, 16, true), pending[pending_count++] = {at, v};
}

UNWATCHED inline void store_release(word* at, word v) {
    for (int i = 0; i < pending_count; i++) *pending[i].at = pending[i].value;
    pending_count = 0;
    accessed(at, 4, true), __atomic_store_n(at, v, __ATOMIC_RELEASE);
}

UNWATCHED inline word load_acquire(const word* at) {
    accessed(at, 4, false);
    word v = __atomic_load_n(at, __ATOMIC_ACQUIRE);
    timespec stall = {0, nanoseconds() / 1000 % 16 ? 1000 : 5000000};  // it also frees the core
    return nanosleep(&stall, nullptr), v;
}

inline uint4 load_relaxed(const uint4* at) { return __ldg(at); }
