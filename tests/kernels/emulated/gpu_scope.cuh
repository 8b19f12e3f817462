// Stands in for kernels/persistent/gpu_scope.cuh. Emulated blocks run one after another, so a block
// gives up on a missing message at once, and emulator.py repeats the launch until none has.
#pragma once
#include <ptx.cuh>

inline word load_relaxed(const word* at) { return load(at); }
inline uint4 load_relaxed4(const word* at) { return stream4(at); }
inline void store_relaxed(word* at, word v) { *at = v; }

constexpr int PATIENCE = 1;
static bool gave_up;

UNWATCHED inline void give_up() { gave_up = true; }

extern "C" UNWATCHED bool any_gave_up() {
    return __atomic_exchange_n(&gave_up, false, __ATOMIC_RELAXED);
}
