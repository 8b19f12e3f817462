// Merges the splits of each head's attention, in order, and applies its gate.
//
// A team of HEAD_LANES threads handles one head. A round has many splits over cold pages, so there
// the WHOLE_BLOCK handles one head and its teams divide those.
#include <merge.cuh>

constexpr int THREADS = 128, TEAMS = THREADS / HEAD_LANES;

struct Arguments {
    Partial plain, cold;
    const float* gates;
    const int* positions;
    Activations out;
    int heads, cold_from;  // the heads of all rows, and the first position that has cold splits
};

extern "C" __global__ void __launch_bounds__(THREADS) merge(const Arguments a) {
    let_next_start(), await_previous();
    word team = threadIdx.x / HEAD_LANES,
         wanted = WHOLE_BLOCK ? blockIdx.x : blockIdx.x * TEAMS + team;
    word index = min((int)wanted, a.heads - 1);
    int position = a.positions[index / HEADS];
    float gate = a.gates ? a.gates[index] : 1;
#if WHOLE_BLOCK
    constexpr int EACH = (COLD_SPLITS + TEAMS - 1) / TEAMS, SHARES = COLD_SPLITS / EACH;
    __shared__ Merged shares[SHARES][HEAD_LANES];
    if (team < SHARES)
        shares[team][threadIdx.x % HEAD_LANES] =
            Merged::of<EACH, WIDTH>(a.cold, index * COLD_SPLITS + team * EACH);
#endif
    Merged merged = {};
    if (!WHOLE_BLOCK || !warp()) merged = Merged::of<SPLITS, DIM>(a.plain, index * SPLITS);
#if WHOLE_BLOCK
    __syncthreads();
    if (warp()) return;
    if (position >= a.cold_from) {
        Merged cold = shares[0][lane() % HEAD_LANES];
    UNROLLED for (int i = 1; i < SHARES; i++) cold.add(shares[i][lane() % HEAD_LANES]);
        if (QUANTISED) rotate(cold.sums);
        merged.add(cold);
    }
    if (team) return;
#elif COLD_SPLITS
    Merged cold = Merged::of<COLD_SPLITS, WIDTH>(a.cold, index * COLD_SPLITS);
    if (QUANTISED) rotate(cold.sums);
    merged.add(cold);
#endif
    if (wanted == index) merged.store(a.out, index, gate, position >= 0);
}
