// Stands in for kernels/runtime/ptx.cuh and CUDA's built-ins, so that g++ can run a kernel.
// Each thread of a block is a coroutine. A warp runs until a barrier stops it, and the order of the
// warps alternates. sanitizer.cpp sees every access.
#pragma once
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

using word = unsigned int;
using half = unsigned short;
struct alignas(8) uint2 {
    word x, y;
};
struct alignas(16) uint4 {
    word x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct Dim {
    word x, y, z;
};

#define OVERLAPS 0
#define DEVICE inline
#define UNWATCHED __attribute__((no_sanitize("thread")))
#define __global__
#define __launch_bounds__(...)
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define power_of_two __builtin_exp2f
#define __expf __builtin_expf
#define __logf __builtin_logf
#define log_two __builtin_log2f
#define __ldcg __ldg
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))

static Dim threadIdx, blockIdx, blockDim, gridDim;

struct Copy {
    void* to;
    uint4 value;
    int group, bytes;
};
struct Thread {
    jmp_buf resume;
    enum { FRESH, READY, AT_BARRIER, DONE } state;
    word warp_barriers, exchanges, offered[2][8];
    Copy copies[256];
    int copied, arrived, groups;
};

struct Range {
    const char *begin, *end;
};
struct Block {
    int thread;     // that is running, or -1
    word barriers;  // passed by all blocks so far; a block's start counts as one
    Range stack, shared;
};
constexpr int SHARED_BYTES = 100 << 10;

// What is not in a template is compiled once, in runtime.cpp and sanitizer.cpp.
extern Thread threads[1024];
extern Block block;
void watch_library(Range whole);
void accessed(const void* at, int bytes, bool writes);
void* shared_memory();
void pause(int thread);
void run_block(int count, int shared_bytes, bool backwards, word* current, void (*body)());
float from_half(word bits);
word to_half(float value);
enum Format { FLOAT16, BFLOAT16, TF32, INT8, UINT8 };
void warp_mma(void* acc, int thread, int turn, Format format);

UNWATCHED inline Thread& self() { return threads[threadIdx.x]; }

// Gives the turn under which every lane of the warp has offered its words.
template <class... Words>
UNWATCHED inline int exchange(Words... words) {
    int turn = self().exchanges++ % 2, i = 0;
    ((self().offered[turn][i++] = words), ...);
    pause(threadIdx.x);
    return turn;
}

inline word __float_as_uint(float v) { return __builtin_bit_cast(word, v); }
inline float __uint_as_float(word v) { return __builtin_bit_cast(float, v); }
inline void __syncwarp() { exchange(0u), self().warp_barriers++; }
inline void __syncthreads() { self().state = Thread::AT_BARRIER, pause(threadIdx.x); }
UNWATCHED inline bool __syncthreads_or(bool v) {
    static word raised_at = ~0u;  // the last barrier to which a thread brought true
    word barrier = block.barriers;
    if (v) raised_at = barrier;
    __syncthreads();
    v = raised_at == barrier;
    return __syncthreads(), v;
}
// Atomics count as reads, since they do not race with each other.
UNWATCHED inline int atomicAdd(int* at, int v) { return accessed(at, 4, false), (*at += v) - v; }
UNWATCHED inline void atomicMax(int* at, int v) { accessed(at, 4, false), *at = *at > v ? *at : v; }
inline int arrive(int* counter) { return atomicAdd(counter, 1); }
inline void add_later(long long* counter, long long v) { *counter += v; }

template <class T>
UNWATCHED inline T __shfl_sync(word, T v, int from, int width = 32) {
    int turn = exchange(__builtin_bit_cast(word, v));
    return __builtin_bit_cast(
        T, threads[threadIdx.x / width * width + from % width].offered[turn][0]
    );
}

template <class T>
inline T __shfl_xor_sync(word, T v, int bits) {
    return __shfl_sync(0, v, threadIdx.x % 32 ^ bits);
}

template <class Combine>
inline int reduced(int v, Combine combine) {
    int turn = exchange((word)v), first = threadIdx.x / 32 * 32,
        result = threads[first].offered[turn][0];
    for (int i = 1; i < 32; i++) result = combine(result, (int)threads[first + i].offered[turn][0]);
    return result;
}

inline int __reduce_add_sync(word, int v) {
    return reduced(v, [](int a, int b) { return a + b; });
}
inline bool __any_sync(word mask, bool v) { return __reduce_add_sync(mask, v); }
inline int __reduce_min_sync(word, int v) {
    return reduced(v, [](int a, int b) { return a < b ? a : b; });
}
inline int __reduce_max_sync(word, int v) {
    return reduced(v, [](int a, int b) { return a > b ? a : b; });
}

inline word __dp4a(word a, word b, word sum) {
    for (int bit = 0; bit < 32; bit += 8) sum += (a >> bit & 255) * (b >> bit & 255);
    return sum;
}

inline word __byte_perm(word a, word b, word selector) {
    unsigned long long both = a | (unsigned long long)b << 32;
    word v = 0;
    for (int i = 0; i < 4; i++) v |= (both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return v;
}

inline word pick_bytes(word low, word high, word selector) {
    word v = __byte_perm(low, high, selector);
    for (int i = 0; i < 4; i++)
        if (selector >> 4 * i & 8) v = v >> 8 * i & 128 ? v | 255 << 8 * i : v & ~(255 << 8 * i);
    return v;
}

template <class T>
inline T __ldg(const T* at) {
    if ((size_t)at % alignof(T)) abort();
    return *at;
}
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float v) { return 1 / __builtin_sqrtf(v); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float v) { return 1 / v; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }

inline word load(const word* at) { return __ldg(at); }
inline uint2 load2(const word* at) { return __ldg((const uint2*)at); }
inline word stream1(const word* at) { return load(at); }
inline uint2 stream2(const word* at) { return load2(at); }
inline uint4 stream4(const word* at) { return __ldg((const uint4*)at); }
inline word unhoisted(word v) { return v; }
inline const char* unhoisted(const char* at) { return at; }
inline void keep_order() {}
inline void let_next_start() {}
inline void await_previous() {}
inline void prefetch(const void* at) { (void)*(const volatile char*)at; }

// A copy spoils its target at once, and arrives as late as it may.
inline void copy_async(void* to, const void* from, bool present) {
    self().copies[self().copied++ % 256] = {
        to, present ? stream4((const word*)from) : uint4{}, self().groups, 16
    };
    *(uint4*)to = {~0u, ~0u, ~0u, ~0u};
}

inline void copy_async_if(bool wanted, void* to, const void* from, bool present) {
    if (wanted) copy_async(to, from, present);
}

template <int BYTES>
inline void copy_cached(void* to, const void* from) {
    if (BYTES == 16) return copy_async(to, from, true);
    self().copies[self().copied++ % 256] = {to, {load((const word*)from)}, self().groups, 4};
    *(word*)to = ~0u;
}

inline void commit_copies() { self().groups++; }

template <int LATEST>
inline void await_copies_except() {
    for (Thread& t = self(); t.arrived < t.copied; t.arrived++) {
        Copy& copy = t.copies[t.arrived % 256];
        if (copy.group >= t.groups - LATEST) break;
        if (copy.bytes == 16) *(uint4*)copy.to = copy.value;
        else *(word*)copy.to = copy.value.x;
    }
}

inline void load_elements(word (&v)[4], const half* row, bool transposed) {
    uint4 own = __ldg((const uint4*)row);
    int turn = exchange(own.x, own.y, own.z, own.w), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        auto at = [&](int r, int c) -> word {
            return ((half*)threads[threadIdx.x / 32 * 32 + 8 * i + r].offered[turn])[c];
        };
        v[i] = transposed ? at(2 * t, g) | at(2 * t + 1, g) << 16
                          : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
    }
}

inline void load_matrices(word (&v)[4], const half* row) { load_elements(v, row, false); }
inline void load_transposed(word (&v)[4], const half* row) { load_elements(v, row, true); }

inline word and_or(word a, word mask, word b) { return (a & mask) | b; }
inline word and_xor(word a, word mask, word b) { return (a & mask) ^ b; }
inline uint2 spread(word pair) { return {(pair & 0xFFFF) * 0x10001, (pair >> 16) * 0x10001}; }
inline float2 widen(word pair) { return {from_half(pair), from_half(pair >> 16)}; }
inline word as_float16s(float low, float high) { return to_half(low) | to_half(high) << 16; }

inline word fma2(word a, word b, word c) {
    float2 x = widen(a), y = widen(b), z = widen(c);
    return as_float16s(x.x * y.x + z.x, x.y * y.y + z.y);
}

inline word as_bfloat16s(float low, float high) {
    auto rounded = [](word v) { return (v + 0x7FFF + (v >> 16 & 1)) >> 16; };
    return rounded(__float_as_uint(low)) | rounded(__float_as_uint(high)) << 16;
}

inline word mul2_bfloat16(word a, word b) {
    auto low = [](word v) { return __uint_as_float(v << 16); };
    return as_bfloat16s(low(a) * low(b), low(a >> 16) * low(b >> 16));
}

inline void mma_float16(float (&acc)[4], const word (&a)[4], word b0, word b1) {
    warp_mma(acc, threadIdx.x, exchange(a[0], a[1], a[2], a[3], b0, b1), FLOAT16);
}

inline void mma_float16(word (&acc)[2], const word (&a)[4], word b0, word b1) {
    float2 top = widen(acc[0]), bottom = widen(acc[1]);
    float sums[] = {top.x, top.y, bottom.x, bottom.y};
    mma_float16(sums, a, b0, b1);
    acc[0] = as_float16s(sums[0], sums[1]), acc[1] = as_float16s(sums[2], sums[3]);
}

inline void mma_bfloat16(float (&acc)[4], const word (&a)[4], word b0, word b1) {
    warp_mma(acc, threadIdx.x, exchange(a[0], a[1], a[2], a[3], b0, b1), BFLOAT16);
}

inline void mma_int8(int (&acc)[4], const word (&a)[4], word b0, word b1) {
    warp_mma(acc, threadIdx.x, exchange(a[0], a[1], a[2], a[3], b0, b1), INT8);
}

inline void mma_uint8(int (&acc)[4], const word (&a)[4], word b0, word b1) {
    warp_mma(acc, threadIdx.x, exchange(a[0], a[1], a[2], a[3], b0, b1), UINT8);
}

inline void mma_tf32(float (&acc)[4], const word (&a)[4], float2 b) {
    int turn = exchange(a[0], a[1], a[2], a[3], __float_as_uint(b.x), __float_as_uint(b.y));
    warp_mma(acc, threadIdx.x, turn, TF32);
}

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

template <class Arguments>
Arguments parameter_of(void (*kernel)(Arguments));

// False if the caller's fields are not the size of the kernel's struct.
template <auto kernel>
bool run_grid(const void* fields, int size, const Dim* grid, word count, int shared_bytes) {
    static decltype(parameter_of(kernel)) arguments;
    if (size != sizeof arguments) return false;
    __builtin_memcpy(&arguments, fields, size);
    watch_library({__ehdr_start, _end});
    gridDim = *grid, blockDim = {count, 1, 1};
    for (word i = 0; i < grid->x * grid->y * grid->z; i++) {
        blockIdx = {i % grid->x, i / grid->x % grid->y, i / grid->x / grid->y};
        run_block(count, shared_bytes, i % 2, &threadIdx.x, [] { kernel(arguments); });
    }
    return true;
}
