// One whole sum over the ranks: rounds this rank's share, trades it through the mailboxes, adds.
//
// A block works through its pieces in turns, and waits only for the same block of the other ranks.
// So in a long sum some blocks send while others receive, and the bus carries both at once.
//
//   DEPTH      pieces that a warp moves in one turn
//   TWO_STEP   each rank adds one piece in RANKS, and publishes the total. That takes a second
//              wait, but a rank reads under two shares' worth, and not RANKS - 1
//   RESIDUAL   the total goes to the residual stream and the norm. Otherwise it is stored
#include <channel.cuh>

static_assert(DEPTH <= SLOT_PIECES && (!TWO_STEP || DEPTH % RANKS == 0));
constexpr word NOT_NUMBERS = 0x7FC07FC0;

struct Arguments {
    Link link;
    const float* share;  // [rows, WIDTH]
    uint4* totals;       // bfloat16 [rows, WIDTH], unless RESIDUAL
    int rows;
    Residual residual;
};

struct Turn {
    const Arguments& a;
    Channel& channel;
    word first;  // of the block's pieces

    DEVICE Piece piece(int place) const { return Piece(first + place * WARPS + warp(), a.rows); }

    DEVICE uint4 own(int place) const {
        float values[8];
        load8(values, a.share + piece(place).at());
        return rounded(values);
    }

    DEVICE void publish() const {
        uint4 shares[DEPTH];
        UNROLLED for (int i = 0; i < DEPTH; i++) shares[i] = own(i);
        UNROLLED for (int i = 0; i < DEPTH; i++)
            if (piece(i).live && !(TWO_STEP && i % RANKS == a.link.rank)) channel.put(i, shares[i]);
    }

    // The totals at COUNT places, `step` apart. All loads come first, so that they overlap.
    template <int COUNT>
    DEVICE void add(uint4 (&totals)[COUNT], int from, int step) const {
        uint4 shares[COUNT][RANKS];
        UNROLLED for (int i = 0; i < COUNT; i++) {
            int place = from + i * step;
            uint4 mine = own(place);
            UNROLLED for (int rank = 0; rank < RANKS; rank++) shares[i][rank] = mine;
        }
        UNROLLED for (int i = 0; i < COUNT; i++)
            UNROLLED for (int rank = 0; rank < RANKS; rank++)
                if (rank != a.link.rank && piece(from + i * step).live)
                    shares[i][rank] = channel.get(rank, from + i * step);
        UNROLLED for (int i = 0; i < COUNT; i++) totals[i] = add_in_order(shares[i]);
    }

    DEVICE void add_in_two_steps(uint4 (&totals)[DEPTH]) const {
        constexpr int OWNED = (DEPTH + RANKS - 1) / RANKS;
        uint4 owned[OWNED];
        add(owned, a.link.rank, RANKS);
        UNROLLED for (int i = 0; i < OWNED; i++)
            if (piece(i * RANKS + a.link.rank).live) channel.put(i * RANKS + a.link.rank, owned[i]);
        channel.meet(2);
        UNROLLED for (int i = 0; i < DEPTH; i++) {
            totals[i] = owned[i / RANKS];
            if (i % RANKS != a.link.rank && piece(i).live) totals[i] = channel.get(i % RANKS, i);
        }
    }

    DEVICE void finish(int place, uint4 total) const {
        if (channel.state.broken) total = {NOT_NUMBERS, NOT_NUMBERS, NOT_NUMBERS, NOT_NUMBERS};
        if (RESIDUAL) a.residual.add(piece(place), total);
        else if (piece(place).live) a.totals[piece(place).at() / 8] = total;
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3) exchange_shares(const Arguments a) {
    let_next_start(), await_previous();
    constexpr word EACH = DEPTH * WARPS;
    Channel channel(a.link);
    ROLLED for (word at = blockIdx.x * EACH; at < a.rows * ROW_PIECES; at += gridDim.x * EACH) {
        Turn turn = {a, channel, at};
        uint4 totals[DEPTH];
        turn.publish();
        channel.meet(1);
        if (TWO_STEP) turn.add_in_two_steps(totals);
        else turn.add(totals, 0, 1);
        UNROLLED for (int i = 0; i < DEPTH; i++) turn.finish(i, totals[i]);
        channel.end_turn();
    }
    channel.save();
}
