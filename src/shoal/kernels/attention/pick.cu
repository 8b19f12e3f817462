// Picks the `count` cold pages that one row attends to for one KV head, from scan.cu's scores.
//
// Each query head's scores go through a softmax, which includes the hot pages. A page's weight is
// the sum over the heads, and the heaviest pages are found with histograms. The grid is over rows,
// then KV heads.
#include <warp.cuh>

constexpr int WARPS = THREADS / 32, EACH = STRIDE / THREADS;  // a thread's pages are consecutive
constexpr int MEMBERS = GROUP % 8 ? GROUP : 8;  // query heads whose scores are in registers at once
constexpr int TURNS = (MEMBERS + WARPS - 1) / WARPS;  // in which warps add up one member each

struct Arguments {
    const float *scores, *hot_lse;
    const int *positions, *slots, *table;
    int *interest, *picks;  // `interest` is floats, whose bits atomicMax orders rightly
    int width, physical_pages, tail, dense, count;
};

// Returns the sum over the block, and sets `before` to that over the earlier threads. Successive
// calls must alternate `turn` between 0 and 1, which saves a second barrier.
DEVICE int block_sum(int own, int turn, int* before = nullptr) {
    __shared__ int sums[2][WARPS];
    int sum = __reduce_add_sync(ALL_LANES, own);
    if (!lane()) sums[turn][warp()] = sum;
    __syncthreads();
    sum = lane() < WARPS ? sums[turn][lane()] : 0;
    if (before) {
        int running = own;
    UNROLLED for (int step = 1; step < 32; step *= 2) {
            int earlier = __shfl_sync(ALL_LANES, running, lane() - step & 31);
            running += lane() >= step ? earlier : 0;
        }
        *before = running - own + __reduce_add_sync(ALL_LANES, lane() < warp() ? sum : 0);
    }
    return __reduce_add_sync(ALL_LANES, sum);
}

// The highest of a warp's floats, in one instruction: with the bits below a minus sign inverted,
// floats sort as integers do.
DEVICE float warp_max(float v) {
    auto flipped = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
    return __uint_as_float(flipped(__reduce_max_sync(ALL_LANES, flipped(__float_as_uint(v)))));
}

// Takes a histogram of 256 bins, and gives the highest bin that, with those above it, holds at
// least `wanted`. It leaves in `wanted` how many must come from that bin itself.
DEVICE int threshold(const uint4* histogram, int& wanted) {
    uint4 own[2] = {histogram[2 * lane()], histogram[2 * lane() + 1]};
    auto bin = [&](int i) -> int { return part(own[i / 4], i % 4); };
    int total = 0;
    UNROLLED for (int i = 0; i < 8; i++) total += bin(i);
    int above = total;
    UNROLLED for (int step = 1; step < 32; step *= 2) {
        int later = __shfl_sync(ALL_LANES, above, lane() + step & 31);
        above += lane() + step < 32 ? later : 0;
    }
    above -= total;
    int found = 0, left = 0;
    UNROLLED for (int i = 7; i >= 0; i--) {
        if (above < wanted && above + bin(i) >= wanted) found = 8 * lane() + i, left = wanted - above;
        above += bin(i);
    }
    wanted = __reduce_max_sync(ALL_LANES, left);
    return __reduce_max_sync(ALL_LANES, found);
}

extern "C" __global__ void __launch_bounds__(THREADS) pick(const Arguments a) {
    let_next_start(), await_previous();
    __shared__ float2 shares[GROUP][WARPS];  // each warp's top score, and its sum relative to it
    __shared__ float2 wholes[GROUP];         // the same for the block, with the hot pages
    __shared__ uint4 histograms[2][64];
    for (word i = threadIdx.x; i < 128; i += THREADS) histograms[i / 64][i % 64] = {};
    word row = blockIdx.x, group = row * gridDim.y + blockIdx.y;
    int own = a.positions[row] / PAGE_TOKENS, slot = a.slots[row], first = EACH * threadIdx.x;
    if (own < a.dense) return;
    auto is_cold = [&](int i) { return first + i > 0 && first + i <= own - a.tail; };
    int physical_pages[EACH], keys[EACH];
    UNROLLED for (int i = 0; i < EACH; i++)
        physical_pages[i] = is_cold(i) ? a.table[slot * a.width + first + i] : 0;
    float weights[EACH] = {};
    ROLLED for (int base = 0; base < GROUP; base += MEMBERS) {
        float scores[MEMBERS][EACH], hot[TURNS], peaks[MEMBERS];
        UNROLLED for (int turn = 0; turn < TURNS; turn++) {
            word index = group * GROUP + base + min(int(turn * WARPS + warp()), MEMBERS - 1);
            hot[turn] = lane() < SPLITS ? a.hot_lse[index * SPLITS + lane()] : MINUS_INFINITY;
        }
        UNROLLED for (int member = 0; member < MEMBERS; member++) {
            word index = group * GROUP + base + member;
            UNROLLED for (int i = 0; i < EACH; i += 4) {
                float4 four = *(const float4*)(a.scores + index * STRIDE + first + i);
                float* to = scores[member] + i;
                to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
            }
        }
        keep_order();

        UNROLLED for (int member = 0; member < MEMBERS; member++) {
            float peak = -1e30f, exp_sum = 0;
            UNROLLED for (int i = 0; i < EACH; i++) {
                if (!is_cold(i)) scores[member][i] = MINUS_INFINITY;
                peak = fmaxf(peak, scores[member][i]);
            }
            peaks[member] = peak = warp_max(peak);
            UNROLLED for (float& score : scores[member]) exp_sum += score = power_of_two(score - peak);
            exp_sum = sum_of<32>(exp_sum);
            if (!lane()) shares[base + member][warp()] = {peak, exp_sum};
        }
        __syncthreads();
        UNROLLED for (int turn = 0; turn < TURNS; turn++) {
            int member = turn * WARPS + warp();
            if (member >= MEMBERS) break;
            float2 share = lane() < WARPS ? shares[base + member][lane()] : float2{-1e30f, 0};
            float peak = warp_max(fmaxf(share.x, hot[turn]));
            float exp_sum =
                sum_of<32>(share.y * power_of_two(share.x - peak) + power_of_two(hot[turn] - peak));
            if (!lane()) wholes[base + member] = {peak, exp_sum};
        }
        __syncthreads();
        UNROLLED for (int member = 0; member < MEMBERS; member++) {
            float2 whole = wholes[base + member];
            float scale = __fdividef(power_of_two(peaks[member] - whole.x), whole.y);
            UNROLLED for (int i = 0; i < EACH; i++)
                weights[i] = fmaf(scores[member][i], scale, weights[i]);
        }
    }

    // Positive floats sort as their bits do. The leading 16 bits are more precise than 4-bit keys
    // are. Two passes, of 8 bits each, find the least key that is picked.
    UNROLLED for (int i = 0; i < EACH; i++)
        keys[i] = is_cold(i) ? __float_as_uint(weights[i]) >> 15 & 0xFFFF : -1;
    auto reaching = [&](int floor) {
        int count = 0;
        UNROLLED for (int key : keys) count += key >= floor;
        return count;
    };
    int least = 0, wanted = a.count;
    UNROLLED for (int pass = 0; pass < 2; pass++) {
        int shift = 8 - 8 * pass;
        UNROLLED for (int key : keys)
            if (key >> shift >> 8 == least) atomicAdd((int*)histograms[pass] + (key >> shift & 255), 1);
        __syncthreads();
        least = least << 8 | threshold(histograms[pass], wanted);
    }

    int above = reaching(least + 1), place, equals;
    int room = a.count - block_sum(above, 1, &place);  // left for ties: the earliest win
    block_sum(reaching(least) - above, 0, &equals);
    place += min(equals, room);
    UNROLLED for (int i = 0; i < EACH; i++) {
        bool picked = keys[i] > least || (keys[i] == least && equals++ < room);
        if (picked) a.picks[group * a.count + place++] = physical_pages[i];
        float nearness = weights[i] / __uint_as_float(least + 1 << 15),
              mark = picked ? 1 : fminf(nearness, 0.99f);
        if (PAGING && (picked || (is_cold(i) && nearness >= float(NEAR_MISS))))
            atomicMax(a.interest + blockIdx.y * a.physical_pages + physical_pages[i], (int)__float_as_uint(mark));
    }
}
