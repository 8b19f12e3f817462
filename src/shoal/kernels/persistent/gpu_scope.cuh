// Loads and stores that go to L2, where all the blocks of a running kernel see the same words.
// Each word is atomic, and nothing else is ordered. Tests emulate this file.
#pragma once
#include <ptx.cuh>

DEVICE word load_relaxed(const word* at) {
    word v;
    asm volatile("ld.relaxed.gpu.global.b32 %0,[%1];" : "=r"(v) : "l"(at) : "memory");
    return v;
}

DEVICE uint4 load_relaxed4(const word* at) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3},[%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at)
                 : "memory");
    return v;
}

DEVICE void store_relaxed(word* at, word v) {
    asm volatile("st.relaxed.gpu.global.b32 [%0],%1;" ::"l"(at), "r"(v) : "memory");
}

#if REREADS
// The thread's number is read anew at each use. Otherwise the compiler keeps every offset that it
// derives from it for the whole kernel, and spills some.
DEVICE uint3 thread_index() {
    word v;
    asm volatile("mov.u32 %0,%%tid.x;" : "=r"(v));
    __builtin_assume(v < 32 * WARPS);
    return {v, 0, 0};
}
#define threadIdx thread_index()
#endif

DEVICE void sleep_ns(word ns) { asm volatile("nanosleep.u32 %0;" ::"r"(ns)); }

DEVICE word cycles() {
    word v;
    asm volatile("mov.u32 %0,%%clock;" : "=r"(v)::"memory");
    return v;
}

DEVICE word wall_ns() {
    word v;
    asm volatile("mov.u32 %0,%%globaltimer_lo;" : "=r"(v)::"memory");
    return v;
}
