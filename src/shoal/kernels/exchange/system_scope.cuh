// The instructions by which GPUs talk through memory that all of them map. Tests emulate this file.
// None is a read-modify-write, which PCIe need not support on host memory.
#pragma once
#include <ptx.cuh>

// Whoever acquires this value also sees all that happened before it: this thread's accesses, and
// those of the threads that it has met at a barrier.
DEVICE void store_release(word* at, word v) {
    asm volatile("st.release.sys.global.b32 [%0],%1;" ::"l"(at), "r"(v) : "memory");
}

DEVICE word load_acquire(const word* at) {
    word v;
    asm volatile("ld.acquire.sys.global.b32 %0,[%1];" : "=r"(v) : "l"(at) : "memory");
    return v;
}

// Relaxed accesses order nothing, but no cache of this GPU may answer for them.
DEVICE void store_relaxed(uint4* at, uint4 v) {
    asm volatile("st.relaxed.sys.global.v4.b32 [%0],{%1,%2,%3,%4};" ::"l"(at), "r"(v.x), "r"(v.y),
                 "r"(v.z), "r"(v.w)
                 : "memory");
}

DEVICE uint4 load_relaxed(const uint4* at) {
    uint4 v;
    asm volatile("ld.relaxed.sys.global.v4.b32 {%0,%1,%2,%3},[%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at)
                 : "memory");
    return v;
}

DEVICE unsigned long long nanoseconds() {
    unsigned long long v;
    asm volatile("mov.u64 %0,%%globaltimer;" : "=l"(v));
    return v;
}
