// A rank played by a CPU thread, which speaks the protocol of channel.cuh to the kernel.
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { RANKS = 4, CHANNELS = 64, WARPS = 4, COLUMNS = 256, SLOT_BYTES = 8 * WARPS * 2 * COLUMNS };

typedef struct {
    const uint16_t *share, *expected;  // bfloat16, in whole pieces
    int pieces, depth, two_step;
} Sum;

typedef struct {
    char** mailboxes;
    int rank, slots, late;
    unsigned seed;
    uint32_t counts[CHANNELS];
} Rank;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void dawdle(Rank* self) {
    if (rand_r(&self->seed) % 128) return;
    for (double until = seconds() + 1e-6 * (rand_r(&self->seed) % 60); seconds() < until;) continue;
}

static uint32_t* flag(Rank* self, int rank, int channel) {
    return (uint32_t*)(self->mailboxes[rank] + channel * (128 + 2 * SLOT_BYTES));
}

static uint16_t* piece(Rank* self, int rank, int channel, int place) {
    char* slots = (char*)flag(self, rank, channel) + 128;
    return (uint16_t*)(slots + self->counts[channel] / 2 % self->slots * SLOT_BYTES) +
           place * COLUMNS;
}

static void raise_flag(Rank* self, int channel, int step) {
    uint32_t ticket = self->counts[channel] + step;
    __atomic_store_n(flag(self, self->rank, channel), ticket, __ATOMIC_RELEASE);
}

static void await_flags(Rank* self, int channel, int step) {
    uint32_t ticket = self->counts[channel] + step;
    double began = 0;
    for (long rank = 0, spins = 1; rank < RANKS && !self->late; spins++) {
        uint32_t seen = __atomic_load_n(flag(self, rank, channel), __ATOMIC_ACQUIRE);
        rank += (int32_t)(seen - ticket) >= 0;
        if (spins == 1 << 16) began = seconds();
        if (spins > 1 << 16) self->late = seconds() - began > 30;
        if (spins > 1 << 16) sched_yield();
    }
    dawdle(self);
}

static void add(Rank* self, int channel, int place, const uint16_t* own, uint16_t* total) {
    union {
        float value;
        uint32_t bits;
    } sums[COLUMNS], term;
    for (int rank = 0; rank < RANKS; rank++) {
        const uint16_t* share = rank == self->rank ? own : piece(self, rank, channel, place);
        for (int i = 0; i < COLUMNS; i++) {
            term.bits = (uint32_t)share[i] << 16;
            sums[i].value = rank ? sums[i].value + term.value : term.value;
        }
    }
    for (int i = 0; i < COLUMNS; i++)
        total[i] = (sums[i].bits + 0x7FFF + (sums[i].bits >> 16 & 1)) >> 16;
}

// One turn of every channel, from the `first` piece. Returns how many totals were wrong.
static long turn(Rank* self, const Sum* sum, int first) {
    long wrong = 0;
    int each = sum->depth * WARPS;
    for (int phase = 0; phase < 2 + sum->two_step; phase++)
        for (int c = 0, at = first; c < CHANNELS && at < sum->pieces; c++, at += each) {
            if (phase) await_flags(self, c, phase);
            for (int place = 0; place < each && at + place < sum->pieces; place++) {
                int adder = sum->two_step ? place / WARPS % RANKS : self->rank;
                const uint16_t* own = sum->share + (at + place) * COLUMNS;
                uint16_t total[COLUMNS], *slot = piece(self, self->rank, c, place);
                if (phase == 0) memcpy(slot, own, sizeof total);
                if (phase == 0 || (phase == 1) != (adder == self->rank)) continue;
                if (phase == 1) add(self, c, place, own, total);
                else memcpy(total, piece(self, adder, c, place), sizeof total);
                if (phase == 1 && sum->two_step) memcpy(slot, total, sizeof total);
                wrong += !!memcmp(total, sum->expected + (at + place) * COLUMNS, sizeof total);
            }
            if (phase <= sum->two_step) raise_flag(self, c, phase + 1);
            else self->counts[c] += 2;
        }
    return wrong;
}

// The number of wrong pieces, or -1 if another rank never came.
long play(char** mailboxes, int rank, int slots, const Sum* sums, int count, int repeats) {
    Rank self = {mailboxes, rank, slots, 0, rank};
    long wrong = 0;
    for (int c = 0; c < CHANNELS; c++) self.counts[c] = *flag(&self, rank, c);
    for (long i = 0; i < (long)count * repeats && !self.late; i++) {
        const Sum* sum = sums + i % count;
        dawdle(&self);
        for (int first = 0; first < sum->pieces; first += CHANNELS * WARPS * sum->depth)
            wrong += turn(&self, sum, first);
    }
    return self.late ? -1 : wrong;
}
