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

// Polls after which a message counts as lost: several seconds' worth, where a wait takes a few
// microseconds. They are counted and not timed, since a clock would run on while another process
// has the card.
constexpr int PATIENCE = 1 << 24;

// Aborts the launch. The host's next wait for the card then fails, so no result is ever read.
DEVICE void give_up() { asm volatile("trap;"); }
