// Several independent launches of one kernel, run as one: see `together` in launch.py.
#pragma once
#include <ptx.cuh>

#ifndef TOGETHER
#define TOGETHER 1
#endif

// The launches' grids, each DEPTH deep, are stacked along the third axis.
template <class Arguments, int DEPTH = 1>
struct Together {
    Arguments each[TOGETHER];

    DEVICE const Arguments& own() const { return each[TOGETHER > 1 ? blockIdx.z / DEPTH : 0]; }
    // What blockIdx.z would be, if the block's launch ran alone.
    static DEVICE word z() { return TOGETHER > 1 ? blockIdx.z % DEPTH : blockIdx.z; }
};
