// The scheduler, shared memory and tensor core behind ptx.cuh.
#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include <ptx.cuh>

constexpr int STACK_BYTES = 1 << 16;

Thread threads[1024];
Block block = {-1};
alignas(16) static char shared[SHARED_BYTES], stacks[1024][STACK_BYTES];
static jmp_buf scheduler;
static void (*work)();
static float halves[1 << 16];

__attribute__((constructor)) static void tabulate() {
    for (int i = 0; i < 1 << 16; i++) halves[i] = __builtin_bit_cast(_Float16, (half)i);
}

void* shared_memory() { return shared; }
float from_half(word bits) { return halves[bits & 0xFFFF]; }
word to_half(float value) { return __builtin_bit_cast(half, (_Float16)value); }

void pause(int thread) {
    if (!_setjmp(threads[thread].resume)) _longjmp(scheduler, 1);
}

static void live(int thread) {
    for (;;) work(), threads[thread].state = Thread::DONE, pause(thread);
}

static void resume(int thread) {
    block.thread = thread, block.stack = {stacks[thread], stacks[thread] + STACK_BYTES};
    if (_setjmp(scheduler)) return;
    if (threads[thread].state != Thread::FRESH) _longjmp(threads[thread].resume, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, (void (*)())live, 1, thread);
    threads[thread].state = Thread::READY;
    setcontext(&context);
}

void run_block(int count, int shared_bytes, bool backwards, word* current, void (*body)()) {
    work = body, block.shared = {shared, shared + shared_bytes};
    __builtin_memset(shared, 0xFF, SHARED_BYTES);  // NaN in every format
    for (int i = 0; i < count; i++) {
        Thread& t = threads[i];
        t.warp_barriers = t.exchanges = t.copied = t.arrived = t.groups = 0;
        if (t.state == Thread::DONE) t.state = Thread::READY;
    }
    for (bool waiting = true; waiting;) {
        waiting = false, block.barriers++;
        for (int warp = 0; warp < count; warp += 32) {
            int first = backwards ? count - 32 - warp : warp;
            while (threads[first].state <= Thread::READY) {
                for (int i = first; i < first + 32; i++) *current = i, resume(i);
                for (int i = first; i < first + 32; i++)  // lanes must meet at the same instruction
                    if (threads[i].state != threads[first].state) abort();
            }
        }
        for (int i = 0; i < count; i++)
            if (threads[i].state == Thread::AT_BARRIER)
                threads[i].state = Thread::READY, waiting = true;
    }
    block.thread = -1;
}

void warp_mma(void* acc, int thread, int turn, Format format) {
    Thread* warp = threads + thread / 32 * 32;
    int g = thread % 32 / 4, t = thread % 4;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++) {
            word a = warp[4 * g + k % 4].offered[turn][k / 4 * 2 + i / 2];
            word b = warp[4 * (2 * t + i % 2) + k % 4].offered[turn][4 + k / 4];
            auto leading = [](word v, int bits) {
                return __uint_as_float(v >> (32 - bits) << (32 - bits));
            };
            float& sum = ((float*)acc)[i];
            if (format == FLOAT16)
                sum += from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
            if (format == BFLOAT16)
                sum +=
                    leading(a << 16, 16) * leading(b << 16, 16) + leading(a, 16) * leading(b, 16);
            if (format == TF32) sum += leading(a, 19) * leading(b, 19);
            for (int bit = 0; format == INT8 && bit < 32; bit += 8)
                ((int*)acc)[i] += (signed char)(a >> bit) * (signed char)(b >> bit);
            for (int bit = 0; format == UINT8 && bit < 32; bit += 8)
                ((int*)acc)[i] += (a >> bit & 255) * (b >> bit & 255);
        }
}
