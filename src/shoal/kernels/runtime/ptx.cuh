// The instructions that plain C++ cannot ask for. Tests emulate this one file.
// All are sm_80's, but for the two under OVERLAPS.
#pragma once

using word = unsigned int;
using half = unsigned short;  // the bits of a float16

#define DEVICE __device__ __forceinline__

// OVERLAPS is CUDA's programmatic dependent launch. A kernel may then start once every block of the
// previous one has called let_next_start. Until it calls await_previous, it may read only weights.
DEVICE void let_next_start() {
    if constexpr (OVERLAPS) asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void await_previous() {
    if constexpr (OVERLAPS) asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void* shared_memory() {
    extern __shared__ uint4 memory[];
    return memory;
}

// Does nothing, but the assembler moves no instruction across it. Otherwise the assembler would
// delay a load until just before its use, and its latency would not be hidden.
DEVICE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

DEVICE word load(const word* at) {
    word v;
    asm volatile("ld.global.b32 %0,[%1];" : "=r"(v) : "l"(at));
    return v;
}

DEVICE uint2 load2(const word* at) {
    uint2 v;
    asm volatile("ld.global.v2.b32 {%0,%1},[%2];" : "=r"(v.x), "=r"(v.y) : "l"(at));
    return v;
}

// A launch defines this if no other block will soon want the weights that it loads. L2 then evicts
// them before anything else. Weights are loaded by stream1, stream2 and stream4, of so many words.
#ifndef READS_ONCE
#define READS_ONCE 0
#endif

DEVICE unsigned long long evict_first() {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0,1.0;" : "=l"(policy));
    return policy;
}

DEVICE word stream1(const word* at) {
    if constexpr (!READS_ONCE) return load(at);
    word v;
    asm volatile("ld.global.L2::cache_hint.b32 %0,[%1],%2;"
                 : "=r"(v)
                 : "l"(at), "l"(evict_first()));
    return v;
}

DEVICE uint2 stream2(const word* at) {
    if constexpr (!READS_ONCE) return load2(at);
    uint2 v;
    asm volatile("ld.global.L2::cache_hint.v2.b32 {%0,%1},[%2],%3;"
                 : "=r"(v.x), "=r"(v.y)
                 : "l"(at), "l"(evict_first()));
    return v;
}

// This one carries most of the bytes, so it also keeps them from pushing activations out of L1.
DEVICE uint4 stream4(const word* at) {
    uint4 v;
    if constexpr (READS_ONCE) {
        asm volatile(
            "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0,%1,%2,%3},[%4],%5;"
            : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
            : "l"(at), "l"(evict_first())
        );
        return v;
    }
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0,%1,%2,%3},[%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at));
    return v;
}

// Returns its argument, hidden from the optimiser. That stops it from computing dependent values
// early and holding them in registers.
DEVICE word unhoisted(word v) {
    asm volatile("" : "+r"(v));
    return v;
}

DEVICE const char* unhoisted(const char* at) {
    asm volatile("" : "+l"(at));
    return at;
}

DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Starts copying 16 bytes to shared memory, or zeros if they are not `present`.
DEVICE void copy_async(void* to, const void* from, bool present) {
    asm volatile(
        "cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"((word)__cvta_generic_to_shared(to)),
        "l"(from), "r"(present ? 16 : 0)
    );
}

// The same if it is `wanted`. Around a branch, the assembler would compute every address anew.
DEVICE void copy_async_if(bool wanted, void* to, const void* from, bool present) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p,%3,0; @p cp.async.cg.shared.global [%0],[%1],16,%2;}" ::"r"(
            (word)__cvta_generic_to_shared(to)
        ),
        "l"(from), "r"(present ? 16 : 0), "r"((int)wanted)
    );
}

// Starts copying 4 or 16 bytes to shared memory through L1, where other blocks will find them.
template <int BYTES>
DEVICE void copy_cached(void* to, const void* from) {
    asm volatile(
        "cp.async.ca.shared.global [%0],[%1],%2;" ::"r"((word)__cvta_generic_to_shared(to)),
        "l"(from), "n"(BYTES)
    );
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int LATEST>
DEVICE void await_copies_except() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// Adds one to a counter of finished blocks, and returns how many finished before this one. Their
// writes are then visible.
DEVICE int arrive(int* counter) {
    int before;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0,[%1],1;"
                 : "=r"(before)
                 : "l"(counter)
                 : "memory");
    return before;
}

// Adds to a counter without waiting for its old value.
DEVICE void add_later(long long* counter, long long v) {
    asm volatile("red.global.add.u64 [%0],%1;" ::"l"(counter), "l"(v) : "memory");
}

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(x));
    return x;
}

DEVICE float log_two(float x) {
    asm("lg2.approx.ftz.f32 %0,%0;" : "+f"(x));
    return x;
}

// Four 8 by 8 matrices of 16-bit numbers from shared memory. Each lane points at one row.
DEVICE void load_matrices(word (&v)[4], const half* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "r"((word)__cvta_generic_to_shared(row)));
}

DEVICE void load_transposed(word (&v)[4], const half* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "r"((word)__cvta_generic_to_shared(row)));
}

// (a & mask) | b, in one instruction.
DEVICE word and_or(word a, word mask, word b) {
    word v;
    asm("lop3.b32 %0,%1,%2,%3,0xEA;" : "=r"(v) : "r"(a), "r"(mask), "r"(b));
    return v;
}

// (a & mask) ^ b, in one instruction.
DEVICE word and_xor(word a, word mask, word b) {
    word v;
    asm("lop3.b32 %0,%1,%2,%3,0x6A;" : "=r"(v) : "r"(a), "r"(mask), "r"(b));
    return v;
}

// Nibble i of `selector` picks byte i from the 8 of `low` and `high`. Unlike in __byte_perm, a
// nibble of 8 or more fills the byte with the top bit of the one that it picks.
DEVICE word pick_bytes(word low, word high, word selector) {
    word v;
    asm("prmt.b32 %0,%1,%2,%3;" : "=r"(v) : "r"(low), "r"(high), "r"(selector));
    return v;
}

// a * b + c, on pairs of float16.
DEVICE word fma2(word a, word b, word c) {
    word v;
    asm("fma.rn.f16x2 %0,%1,%2,%3;" : "=r"(v) : "r"(a), "r"(b), "r"(c));
    return v;
}

// a * b, on pairs of bfloat16.
DEVICE word mul2_bfloat16(word a, word b) {
    word v;
    asm("fma.rn.bf16x2 %0,%1,%2,%3;" : "=r"(v) : "r"(a), "r"(b), "r"(0x80008000));
    return v;
}

// (low, high) -> (low, low), (high, high); free, as an operand swizzle of the next FMA.
DEVICE uint2 spread(word pair) {
    uint2 v;
    asm("{.reg .f16 l,h; mov.b32 {l,h},%2; mov.b32 %0,{l,l}; mov.b32 %1,{h,h};}"
        : "=r"(v.x), "=r"(v.y)
        : "r"(pair));
    return v;
}

DEVICE float2 widen(word pair) {
    float2 v;
    asm("{.reg .f16 l,h; mov.b32 {l,h},%2; cvt.f32.f16 %0,l; cvt.f32.f16 %1,h;}"
        : "=f"(v.x), "=f"(v.y)
        : "r"(pair));
    return v;
}

DEVICE word as_float16s(float low, float high) {
    word v;
    asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(v) : "f"(high), "f"(low));
    return v;
}

DEVICE word as_bfloat16s(float low, float high) {
    word v;
    asm("cvt.rn.bf16x2.f32 %0,%1,%2;" : "=r"(v) : "f"(high), "f"(low));
    return v;
}

// acc[16, 8] += a[16, 16] b[16, 8]
DEVICE void mma_float16(float (&acc)[4], const word (&a)[4], word b0, word b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},"
        "{%0,%1,%2,%3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with float16 sums, two in a word. GeForce cards run it at twice the rate.
DEVICE void mma_float16(word (&acc)[2], const word (&a)[4], word b0, word b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1},{%2,%3,%4,%5},{%6,%7},{%0,%1};"
        : "+r"(acc[0]), "+r"(acc[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_bfloat16(float (&acc)[4], const word (&a)[4], word b0, word b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},"
        "{%0,%1,%2,%3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// acc[16, 8] += a[16, 32] b[32, 8]
DEVICE void mma_int8(int (&acc)[4], const word (&a)[4], word b0, word b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},"
        "{%0,%1,%2,%3};"
        : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for unsigned bytes.
DEVICE void mma_uint8(int (&acc)[4], const word (&a)[4], word b0, word b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},"
        "{%0,%1,%2,%3};"
        : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// acc[16, 8] += a[16, 8] b[8, 8]
DEVICE void mma_tf32(float (&acc)[4], const word (&a)[4], float2 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},"
        "{%0,%1,%2,%3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(__float_as_uint(b.x)),
          "r"(__float_as_uint(b.y)));
}
