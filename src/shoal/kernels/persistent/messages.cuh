// Passing a row from the blocks that compute its parts to all the blocks of the same launch.
//
// A message starts as zeros, and each word is stored once, inverted. So a word shows by itself that
// it has arrived, and readers poll the data: there is no fence, and no counter to wait for first.
// The inverses of 0 and ESCAPE are NaNs with the sign set. A GPU's arithmetic never gives those,
// whatever NaN it is given, so broken weights cannot stall a reader.
#pragma once
#include <activations.cuh>
#include <gpu_scope.cuh>

constexpr int THREADS = 32 * WARPS;
constexpr word ESCAPE = 1;

DEVICE void send_float(word* to, float value) { store_relaxed(to, ~__float_as_uint(value)); }

// Repeats `attempt` until it is true. False if that takes more than PATIENCE tries.
template <class Attempt>
DEVICE bool poll(Attempt attempt) {
    ROLLED for (int tries = 0; tries < PATIENCE; tries++)
        if (attempt()) return true;
    return false;
}

// A gemm's input in shared memory, as the two planes of `Activations`.
template <int WIDTH>
struct alignas(16) Planes {
    half ordinary[WIDTH], padding[32], outliers[WIDTH];  // the planes start in different banks
};

// WIDTH inputs of a gemm as pairs of float16, and then NOTES floats. A pair with an outlier is sent
// as ESCAPE, and its two planes follow the notes.
template <int WIDTH, int NOTES>
struct Message {
    static constexpr int PAIRS = WIDTH / 2, POLLED = PAIRS + NOTES;
    static constexpr int WORDS = (POLLED + WIDTH + 31) / 32 * 32;
    word* words;

    // A whole warp calls this, and adjacent lanes have adjacent columns.
    DEVICE void send(word column, float value, bool live) const {
        float next = __shfl_xor_sync(ALL_LANES, value, 1);
        if (!live || column % 2) return;
        bool large = fabsf(value) >= OUTLIER_FROM, next_large = fabsf(next) >= OUTLIER_FROM;
        word pair = ~as_float16s(large ? 0 : value, next_large ? 0 : next);
        store_relaxed(words + column / 2, large || next_large ? ESCAPE : pair);
        if (!large && !next_large) return;
        word outliers =
            as_float16s(large ? value / OUTLIER_SCALE : 0, next_large ? next / OUTLIER_SCALE : 0);
        store_relaxed(words + POLLED + column, pair);
        store_relaxed(words + POLLED + column + 1, ~outliers);
    }

    DEVICE void send_note(word number, float value) const {
        send_float(words + PAIRS + number, value);
    }

    // Copies this thread's part to shared memory. False if it did not come.
    template <int ROOM>
    DEVICE bool receive(Planes<ROOM>& x, float* notes) const {
        constexpr int TURNS = (POLLED / 4 + THREADS - 1) / THREADS;
        uint4 got[TURNS];
        auto first_word = [](int turn) -> word { return 4 * (threadIdx.x + turn * THREADS); };
        bool came = poll([&] {
            bool all = true;
            UNROLLED for (int turn = 0; turn < TURNS; turn++)
                got[turn] = first_word(turn) < POLLED ? load_relaxed4(words + first_word(turn))
                                                      : uint4{~0u, ~0u, ~0u, ~0u};
            UNROLLED for (uint4 v : got) all &= v.x && v.y && v.z && v.w;
            return all;
        });
        bool escapes = false;
        UNROLLED for (int turn = 0; turn < TURNS; turn++) {
            word first = first_word(turn);
            uint4 v = got[turn], plain = {~v.x, ~v.y, ~v.z, ~v.w};
            if (first < PAIRS) {
                *(uint4*)(x.ordinary + 2 * first) = plain, *(uint4*)(x.outliers + 2 * first) = {};
                escapes |= v.x == ESCAPE || v.y == ESCAPE || v.z == ESCAPE || v.w == ESCAPE;
            } else if (NOTES && first < POLLED) {
                *(uint4*)(notes + first - PAIRS) = plain;
            }
        }
        if (!escapes || !came) return came;
        ROLLED for (int i = 0; i < 4 * TURNS; i++) {
            word pair = first_word(i / 4) + i % 4, ordinary, outliers;
            if (pair >= PAIRS || ((word*)x.ordinary)[pair] != ~ESCAPE) continue;
            came &= poll([&] {
                ordinary = load_relaxed(words + POLLED + 2 * pair);
                outliers = load_relaxed(words + POLLED + 2 * pair + 1);
                return ordinary && outliers;
            });
            ((word*)x.ordinary)[pair] = ~ordinary, ((word*)x.outliers)[pair] = ~outliers;
        }
        return came;
    }
};
