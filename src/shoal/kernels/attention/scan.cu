// Each query's best score in each cold page, from the 4-bit keys of the key index. PageFormat in
// kv_quant/layout.py gives their layout.
//
// The warps of all the blocks that have the same queries take runs of 8 pages in turn, so that they
// share a sequence of any length evenly. A warp unpacks a page once for all the block's queries,
// which are int8 in shared memory.
// The grid is over tiles of queries within shares of the pages, KV heads, and sequences.
#include <warp.cuh>

constexpr int WARPS = 4, ROW = 10;  // ROW is a run's 8 scores, padded to avoid bank conflicts
constexpr int WORDS = WIDTH / 32;   // of one key, in each lane
constexpr int LEVEL_BYTES = PAGE_TOKENS * WIDTH / 2,
              ENTRY = LEVEL_BYTES + 2 * PAGE_TOKENS + 2 * WIDTH;
// An integer n under 2**22, added to these bits, reads as the float BIAS + n. So starting the sums
// from them saves a conversion.
constexpr int BIAS_BITS = 0x4B400000;
constexpr float BIAS = 12582912;

struct Arguments {
    const half* queries;
    const word* levels;
    const float* scales;
    const int *spans, *table;
    const char* keys;
    float* scores;
    int width, physical_pages, tail, dense, tiles, stride;
};

// One page's keys. In each half of the page, lane 4g + t has quarter t of every second key from
// 8 * (g / 2) + g % 2 on, so that a load covers whole cache lines. It has the scales of the 8 keys
// from 8t on.
struct Keys {
    word codes[8][WORDS];
    uint4 scales[2];

    DEVICE void load(const char* entry) {
        UNROLLED for (int n = 0; n < 8; n++) {
            word token = lane_g() / 2 * 8 + lane_g() % 2 + (n / 4 * 32 + n % 4 * 2);
            const word* own = (const word*)entry + (4 * token + lane_t()) * WORDS;
            UNROLLED for (int i = 0; i < WORDS; i += 4) {
                uint2 two = WORDS == 2 ? load2(own) : uint2{};
                uint4 four = WORDS == 2 ? uint4{two.x, two.y} : stream4(own + i);
                UNROLLED for (int j = 0; j < 4 && j < WORDS; j++) codes[n][i + j] = part(four, j);
            }
        }
        UNROLLED for (int i = 0; i < 2; i++)
            scales[i] = *((const uint4*)(entry + LEVEL_BYTES) + 4 * i + lane_t());
    }
};

// Of two lanes `step` apart, the first gets the higher of their x, and the second that of their y.
DEVICE float fold(float x, float y, int step) {
    bool second = lane() & step;
    return fmaxf(second ? y : x, __shfl_xor_sync(ALL_LANES, second ? x : y, step));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) scan(const Arguments a) {
    let_next_start(), await_previous();
    __shared__ uint4 levels[BLOCKS][WORDS][32];
    __shared__ __align__(8) float best[WARPS][16 * BLOCKS][ROW];
    uint4 span = *((const uint4*)a.spans + blockIdx.z);
    int rows = span.y, own = int(span.z + rows - 1) / PAGE_TOKENS, last = own - a.tail;
    int begin = blockIdx.x % a.tiles * 16 * BLOCKS, count = min(rows * GROUP - begin, 16 * BLOCKS);
    int first = blockIdx.x / a.tiles * WARPS * 8, blocks = (count + 15) / 16;
    if (count <= 0 || own < a.dense || first > last) return;
    first += warp() * 8;
    int hop = gridDim.x / a.tiles * WARPS * 8;  // from one of a warp's runs to the next
    auto index_of = [&](int query) -> word {
        word m = begin + min(query, count - 1);
        return (span.x + m / GROUP) * HEADS + blockIdx.y * GROUP + m % GROUP;
    };

    // Lanes look up the pages of a run and of the warp's next. Past the last cold page it
    // reads that one again, to no effect.
    auto look_up = [&](int run) {
        return a.table[span.w * a.width + min(run + int(lane() / 8 % 2 * hop + lane() % 8), last)];
    };
    int physical = look_up(first);
    auto entry_of = [&](int page) {
        return a.keys +
               (long long)(blockIdx.y * a.physical_pages + __shfl_sync(ALL_LANES, physical, page)) * ENTRY;
    };
    UNROLLED for (int turn = 0; turn < BLOCKS * WORDS; turn += WARPS) {
        word i = turn + warp(), low = lane_t() * WORDS + i % WORDS;
        if (i >= blocks * WORDS) break;
        UNROLLED for (int j = 0; j < 4; j++) {  // top and bottom rows, then their high halves
            word index = index_of(i / WORDS * 16 + j % 2 * 8 + lane_g());
            copy_cached<4>(
                (word*)&levels[i / WORDS][i % WORDS][lane()] + j,
                a.levels + index * (WIDTH / 4) + low + j / 2 * WIDTH / 8
            );
        }
    }
    commit_copies();
    Keys next;
    next.load(entry_of(0));
    await_copies_except<0>();
    __syncthreads();

    ROLLED for (; first <= last; first += hop) {
        int following = look_up(first + hop), pages = first + hop <= last ? 16 : 8;
        ROLLED for (int page = 0; page < 8; page++) {
            word low[8][WORDS], high[8][WORDS];
            float scales[16], offsets[16];
            UNROLLED for (int i = 0; i < 8 * WORDS; i++) {
                word codes = next.codes[i / WORDS][i % WORDS];
                low[i / WORDS][i % WORDS] = and_or(codes << 4, 0xF0F0F0F0, 0x08080808);
                high[i / WORDS][i % WORDS] = and_or(codes, 0xF0F0F0F0, 0x08080808);
            }
            UNROLLED for (int i = 0; i < 16; i++) {
                float scale = bfloat16_of(part(next.scales[i / 8], i / 2 % 4), i % 2);
                scales[i] = __uint_as_float(unhoisted(__float_as_uint(scale)));
                offsets[i] = __uint_as_float(unhoisted(__float_as_uint(-BIAS * scale)));
            }
            keep_order();
            if (page + 1 < pages) next.load(entry_of(page + 1));
            keep_order();
            float peaks[BLOCKS][2];  // of the top row and the bottom one
            UNROLLED for (auto& both : peaks) both[0] = both[1] = MINUS_INFINITY;
            UNROLLED for (int block = 0; block < BLOCKS; block++) {
                if (block >= blocks) break;
                word q[WORDS][4];
                UNROLLED for (int i = 0; i < 4 * WORDS; i++)
                    q[i / 4][i % 4] = part(levels[block][i / 4][lane()], i % 4);
                UNROLLED for (int n = 0; n < 8; n++) {
                    int sums[4] = {BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS};
                    UNROLLED for (int i = 0; i < WORDS; i++)
                        mma_int8(sums, q[i], low[n][i], high[n][i]);
                    UNROLLED for (int i = 0; i < 4; i++) {
                        float score = fmaf(
                            __uint_as_float(sums[i]), scales[2 * n + i % 2], offsets[2 * n + i % 2]
                        );
                        peaks[block][i / 2] = fmaxf(peaks[block][i / 2], score);
                    }
                }
            }
            UNROLLED for (int block = 0; block < BLOCKS; block += 2) {
                float one = fold(peaks[block][0], peaks[block][1], 1);
                float other = fold(peaks[block + 1][0], peaks[block + 1][1], 1);
                best[warp()][16 * block + 8 * lane_t() + lane_g()][page] = fold(one, other, 2);
            }
        }
        __syncwarp();

        // Quantising subtracted the page's mean key, so each query's product with it is added back.
        uint4 means[WORDS];
        const char* entry = entry_of(lane_g()) + LEVEL_BYTES + 2 * PAGE_TOKENS;
        UNROLLED for (int i = 0; i < WORDS; i++)
            means[i] = *((const uint4*)entry + 4 * i + lane_t());
        ROLLED for (int block = 0; block < blocks; block++) {
            uint4 q[2][WORDS];
            float products[4];
            word index[2];
            UNROLLED for (int row = 0; row < 2; row++) {
                int query = 16 * block + 8 * row + lane_g();
                index[row] = index_of(query);
                const uint4* vector = (const uint4*)(a.queries + index[row] * DIM) + lane_t();
                UNROLLED for (int i = 0; i < WORDS; i++)
                    q[row][i] = 32 * i + 8 * lane_t() < DIM ? vector[4 * i] : uint4{};
                UNROLLED for (int i = 0; i < 2; i++)
                    products[2 * row + i] =
                        best[warp()][query][2 * lane_t() + i] * a.scales[index[row]];
            }
            UNROLLED for (int i = 0; i < 2 * WORDS; i++) {
                int j = i % 2 * 2;
                uint4 top = q[0][i / 2], bottom = q[1][i / 2];
                word rows[4] = {
                    part(top, j), part(bottom, j), part(top, j + 1), part(bottom, j + 1)
                };
                mma_bfloat16(products, rows, part(means[i / 2], j), part(means[i / 2], j + 1));
            }
            UNROLLED for (int row = 0; row < 2; row++)
                if (16 * block + 8 * row + lane_g() < count)
                    *((float2*)(a.scores + index[row] * a.stride + first) + lane_t()) = {
                        products[2 * row] * float(SCALE), products[2 * row + 1] * float(SCALE)
                    };
        }
        __syncwarp();
        physical = following;
    }
}
