/* Runs net.o alone and on a pool, checks what its header promises, and prints the sum of the output's bits. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "check.h"
#include "net.h"

enum { THREADS = 3, PAINT = 0x5a, BEYOND = 1 << 16 };

static int64_t ids[NET_IN_IDS_ELEMENTS];
static char arena[NET_ARENA_BYTES_ON(THREADS) + BEYOND];
static union {
    float values[64 * 8 * 40];
    uint32_t bits[64 * 8 * 40];
} alone, shared;

typedef struct turn {
    void (*work)(void *, size_t);
    void *job;
    size_t i;
} turn;

static void *take_turn(void *argument) {
    turn *mine = argument;
    mine->work(mine->job, mine->i);
    return NULL;
}

static void run_on_threads(void *loops, void (*work)(void *, size_t), void *job, size_t count) {
    pthread_t threads[THREADS];
    turn turns[THREADS];
    CHECK(count <= THREADS);
    for (size_t i = 0; i < count; i++) {
        turns[i] = (turn){work, job, count - 1 - i};
        CHECK(!pthread_create(&threads[i], NULL, take_turn, &turns[i]));
    }
    for (size_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
    ++*(int *)loops;
}

/* Called from the same frame as the model, this has its array where the model's stack will be. */
static volatile uintptr_t painted;

__attribute__((noinline)) static void paint_stack(void) {
    volatile char stack[NET_STACK_BYTES + BEYOND];
    for (size_t i = 0; i < sizeof stack; i++) stack[i] = PAINT;
    painted = (uintptr_t)stack;
}

static inline size_t stack_used(void) {
    size_t untouched = 0;
    while (((volatile char *)painted)[untouched] == PAINT) untouched++;
    return NET_STACK_BYTES + BEYOND - untouched;
}

int main(void) {
    for (int i = 0; i < NET_IN_IDS_ELEMENTS; i++) ids[i] = i % 50;
    CHECK(net_runs_here());
    paint_stack();
    int status = net_run(ids, alone.values, arena, NET_ARENA_BYTES, NULL);
    size_t used = stack_used();
    CHECK(!status && used <= NET_STACK_BYTES && used > NET_STACK_BYTES / 8);

    int loops = 0;
    net_pool pool = {THREADS, run_on_threads, &loops};
    net_error error;
    memset(arena, PAINT, sizeof arena);
    CHECK(!net_run_on(&pool, ids, shared.values, arena, NET_ARENA_BYTES_ON(THREADS), &error));
    CHECK(loops > 0 && !memcmp(&alone, &shared, sizeof alone));
    for (size_t i = NET_ARENA_BYTES_ON(THREADS); i < sizeof arena; i++) CHECK(arena[i] == PAINT);

    for (int i = 0; i < NET_IN_IDS_ELEMENTS; i++) ids[i] = 777;
    REFUSED(net_run_on(&pool, ids, shared.values, arena, sizeof arena, &error), NET_BAD_INPUT, "777");

    uint32_t sum = 0;
    for (size_t i = 0; i < sizeof alone / sizeof(float); i++) sum += alone.bits[i];
    printf("%lu\n", (unsigned long)sum);
}
