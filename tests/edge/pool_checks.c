/* Checks the pool with tasks of its own, and with more threads than there are cores. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <time.h>

#include "../../runtime/native/internal.h"
#include "check.h"

enum { MOST_ITEMS = 3000, DEAR = 1000000, PATIENCE_SECONDS = 60 };

static const kiln_model MODEL;

static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL); }

static void parallel(kiln_context *context, kiln_task *task, void *closure, int count, int cost) {
    kiln_parallel(&context->call, KILN_WORD(task), KILN_WORD(closure), count, cost);
}

/* Not atomic, so that ThreadSanitizer sees an item or a worker's number that two threads have at once. */
typedef struct tally {
    int count;
    int visits[MOST_ITEMS];
    int by_worker[KILN_MAX_THREADS];
} tally;

static KILN_ABI void visit(kiln_call *call, kiln_word closure, kiln_word begin, kiln_word end, kiln_word worker) {
    tally *seen = KILN_POINTER(closure);
    CHECK(0 <= begin && begin < end && end <= seen->count && worker < call->threads && worker < seen->count);
    for (kiln_word item = begin; item < end; item++) seen->visits[item]++;
    seen->by_worker[worker]++;
    if (begin % 7 == 0) nap();
}

static void *visit_each_item_once(void *threads) {
    kiln_context *context = kiln_context_new(&MODEL, (int)KILN_WORD(threads));
    const int costs[] = {0, 50, 3000, DEAR};
    for (int count = 0; count < MOST_ITEMS; count += 1 + count / 2) {
        for (int i = 0; i < 4; i++) {
            tally seen = {.count = count};
            parallel(context, visit, &seen, count, costs[i]);
            for (int item = 0; item < count; item++) CHECK(seen.visits[item] == 1);
        }
        if (context->claim) kiln_leave_pool(context);
    }
    kiln_context_free(context);
    return NULL;
}

/* A run whose loops go on until it and its rival have both had `wanted` threads at once. */
typedef struct runner {
    int wanted;
    atomic_int inside, most_inside;
    struct runner *rival;
} runner;

static atomic_int all_inside, most_of_all;

static void raise_to(atomic_int *most, int number) {
    for (int seen = *most; seen < number && !atomic_compare_exchange_weak(most, &seen, number);) continue;
}

static KILN_ABI void linger(kiln_call *call, kiln_word closure, kiln_word begin, kiln_word end, kiln_word worker) {
    (void)call, (void)worker;
    runner *run = KILN_POINTER(closure);
    raise_to(&run->most_inside, ++run->inside);
    raise_to(&most_of_all, ++all_inside);
    for (kiln_word item = begin; item < end; item++) nap();
    all_inside--;
    run->inside--;
}

static int threads_each;

static bool is_content(const runner *run) { return run->most_inside >= run->wanted; }

static void *compete(void *argument) {
    runner *run = argument;
    kiln_context *context = kiln_context_new(&MODEL, threads_each);
    for (time_t start = time(NULL); !is_content(run) || !is_content(run->rival);) {
        CHECK(time(NULL) - start < PATIENCE_SECONDS);
        parallel(context, linger, run, run->wanted == 2 ? 2 : 10 * threads_each, DEAR);
    }
    kiln_leave_pool(context);
    kiln_context_free(context);
    return NULL;
}

static void check_sharing(int first_wants, int second_wants) {
    runner first = {.wanted = first_wants}, second = {.wanted = second_wants, .rival = &first};
    first.rival = &second;
    most_of_all = 0;
    pthread_t threads[2];
    CHECK(!pthread_create(&threads[0], NULL, compete, &first));
    while (first.most_inside < 2) nap();
    CHECK(!pthread_create(&threads[1], NULL, compete, &second));
    for (int i = 0; i < 2; i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(most_of_all <= threads_each + 1); /* The second caller comes in the middle of a loop of the first. */
}

/* With as many runs as threads, every helper would only take a core from a caller. */
static void check_that_a_crowd_has_no_helpers(void) {
    kiln_context *contexts[KILN_MAX_THREADS];
    tally seen = {.count = 64};
    for (int i = 0; i < threads_each; i++) {
        contexts[i] = kiln_context_new(&MODEL, threads_each);
        seen = (tally){.count = 64};
        parallel(contexts[i], visit, &seen, seen.count, DEAR);
    }
    for (int worker = 1; worker < threads_each; worker++) CHECK(!seen.by_worker[worker]);
    for (int i = 0; i < threads_each; i++) kiln_leave_pool(contexts[i]), kiln_context_free(contexts[i]);
}

int main(void) {
    visit_each_item_once(KILN_POINTER(2));
    visit_each_item_once(KILN_POINTER(80)); /* Three levels of the tree, and two words of the set. */
    const int sizes[] = {2, 5, 12, 20};
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], NULL, visit_each_item_once, KILN_POINTER(sizes[i])));
    for (int i = 0; i < 4; i++) CHECK(!pthread_join(threads[i], NULL));

    threads_each = kiln_core_count() < 8 ? 8 : kiln_core_count();
    if (threads_each > KILN_MAX_THREADS) threads_each = KILN_MAX_THREADS;
    check_sharing(4, 4);
    check_sharing(2, 6); /* What a narrow run cannot use goes to the other. */
    check_that_a_crowd_has_no_helpers();
    return puts("passed") < 0;
}
