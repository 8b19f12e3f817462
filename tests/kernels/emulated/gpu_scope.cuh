// Stands in for kernels/persistent/gpu_scope.cuh.
#pragma once
#include <ptx.cuh>

inline word load_relaxed(const word* at) { return load(at); }
inline uint4 load_relaxed4(const word* at) { return stream4(at); }
inline void store_relaxed(word* at, word v) { *at = v; }
inline void sleep_ns(word) {}
inline word cycles() { return 0; }
inline word wall_ns() { return 0; }
