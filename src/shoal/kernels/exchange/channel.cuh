// A block's line to the same block of every other rank. docs/exchange.md argues that it is safe.
//
// Each rank has a mailbox, which only it writes. In it, each block has a flag on a line of its own,
// and two slots that it uses by turns. A flag only counts up, so it is never cleared, and the count
// lives on the device, so a CUDA graph can replay the launch.
//
//   SLOT_PIECES   a slot's room, in pieces for each warp
#pragma once
#include <shares.cuh>
#include <system_scope.cuh>

constexpr int FLAG_VECTORS = 8, SLOT_VECTORS = SLOT_PIECES * 32 * WARPS;  // of 16 bytes
constexpr int CHANNEL_VECTORS = FLAG_VECTORS + 2 * SLOT_VECTORS;
constexpr word PROMPT_NS = 1000000;  // a wait looks at its deadline only after this long

// Words in host memory, which the host reads and writes while kernels run.
struct Control {
    word deadline_ms;  // of one wait
    word missing;      // 1 + a rank that did not come in time, or 0
};

struct ChannelState {
    word count;   // goes up by 2 each turn, and wraps
    word broken;  // a wait has failed. The block never writes to its mailbox again
};

struct Link {
    uint4* mailboxes[RANKS];
    ChannelState* states;
    Control* control;
    int rank;
};

struct Channel {
    const Link& link;
    ChannelState state;

    DEVICE Channel(const Link& link) : link(link), state(link.states[blockIdx.x]) {}

    // Every thread has read the state by the first barrier, so this must come after one.
    DEVICE void save() const {
        if (!threadIdx.x) link.states[blockIdx.x] = state;
    }

    DEVICE void end_turn() { state.count += 2; }

    DEVICE void put(int place, uint4 v) const {
        if (!state.broken) store_relaxed(in_slot(link.rank, place), v);
    }

    DEVICE uint4 get(int rank, int place) const { return load_relaxed(in_slot(rank, place)); }

    // Publishes what the block has put, and waits until every rank has. `step` is 1 or 2.
    DEVICE void meet(word step) {
        word ticket = state.count + step;
        bool late = false;
        __syncthreads();
        if (!threadIdx.x && !state.broken) store_release((word*)start(link.rank), ticket);
        __syncwarp();
        if (threadIdx.x < RANKS && threadIdx.x != link.rank && !state.broken)
            late = !await(threadIdx.x, ticket);
        state.broken |= __syncthreads_or(late);
    }

    DEVICE bool await(int rank, word ticket) const {
        const word* flag = (const word*)start(rank);
        unsigned long long began = nanoseconds();
        while ((int)(load_acquire(flag) - ticket) < 0) {
            long long waited = nanoseconds() - began;
            if (waited > PROMPT_NS && waited > 1000000ll * load_acquire(&link.control->deadline_ms))
                return store_release(&link.control->missing, 1 + rank), false;
        }
        return true;
    }

    DEVICE uint4* start(int rank) const {
        uint4* mailbox = link.mailboxes[0];  // a variable index would copy the array to the stack
        UNROLLED for (int i = 1; i < RANKS; i++) mailbox = i == rank ? link.mailboxes[i] : mailbox;
        return mailbox + blockIdx.x * CHANNEL_VECTORS;
    }

    DEVICE uint4* in_slot(int rank, int place) const {
        word slot = state.count / 2 % 2;
        return start(rank) + FLAG_VECTORS + slot * SLOT_VECTORS + place * 32 * WARPS + threadIdx.x;
    }
};
