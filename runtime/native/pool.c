/* One pool of helpers for the whole process, which the runs in progress share.
 *
 * Each loop hires a crew of idle helpers, and is cut into a range for each seat in the crew. A lone run always gets the
 * same helpers, so a thread tends to reread what it wrote. The seats form a tree: each thread posts the loop to a few
 * others and waits for those alone, so that none has more to do as the crew grows. */
#include "internal.h"

enum {
    WORTHWHILE_CYCLES = 6000, /* Handing over less than this costs more than it saves. */
    STINT_CYCLES = 2000000,
    LEAST_STINT = 4,
    FAN_OUT = 8,
    SPIN_NANOSECONDS = 300000,
    SPINS_PER_YIELD = 256,
    SET_WORDS = KILN_MAX_THREADS / 64,
};

/* A range's next item. Items are numbered on from those of all earlier loops, so a cursor needs no resetting. */
typedef struct cursor {
    _Alignas(128) _Atomic int64_t next;
} cursor;

/* The caller has seat 0. `base` is the pool's number for item 0. */
typedef struct loop {
    kiln_call *call;
    kiln_task *task;
    kiln_word closure, grain, base, first, count;
    int seats;
    uint8_t crew[KILN_MAX_THREADS];
    cursor callers;
} loop;

typedef enum { IDLE, POSTED, RUNNING } helper_state;

typedef struct helper {
    cursor cursor;
    _Alignas(128) _Atomic helper_state state;
    atomic_bool asleep;
    bool is_started;
    int seat;
    loop *loop;
    kiln_monitor monitor;
} helper;

static struct {
    _Atomic uint64_t hired[SET_WORDS];
    _Atomic int64_t items;
    atomic_int runs;    /* Those that have come to a loop worth sharing. */
    atomic_int claimed; /* The sum of their claims. */
    atomic_int cores;
    helper helpers[KILN_MAX_THREADS - 1];
} pool;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* True once in a while, after it has offered the core to a thread that may be waiting for it. */
static bool spin(unsigned *spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
    __asm__ volatile("isb");
#endif
    if (++*spins % SPINS_PER_YIELD) return false;
    kiln_yield();
    return true;
}

static helper *seated(const loop *job, int seat) { return &pool.helpers[job->crew[seat]]; }

/* Takes shrinking bites, so that there are few of them and the threads still finish together. */
static void drain(loop *job, int seat, int self) {
    _Atomic int64_t *next = seat ? &seated(job, seat)->cursor.next : &job->callers.next;
    int64_t start = job->base + job->count * seat / job->seats;
    int64_t stop = job->base + job->count * (seat + 1) / job->seats;
    int64_t seen = atomic_load_explicit(next, memory_order_relaxed);
    while (seen < stop) {
        int64_t begin = larger(seen, start);
        int64_t end = smaller(begin + larger((stop - begin) / 4, job->grain), stop);
        if (!atomic_compare_exchange_weak(next, &seen, end)) continue;
        job->task(job->call, job->closure, begin - job->base + job->first, end - job->base + job->first, self);
        seen = end;
    }
}

/* From all the nearest seats, and from ever fewer of the farther ones. */
static void steal(loop *job, int self) {
    for (int step = 1; step < job->seats; step += 1 + step / FAN_OUT * 3) drain(job, (self + step) % job->seats, self);
}

static void *serve(void *argument);

/* If the thread cannot be started, nobody answers, and the post is withdrawn like any other. */
static void post(loop *job, int seat) {
    helper *other = seated(job, seat);
    other->loop = job;
    other->seat = seat;
    other->state = POSTED;
    if (!other->is_started) {
        other->asleep = false;
        kiln_monitor_init(&other->monitor);
        other->is_started = kiln_start_thread(serve, other);
    } else if (other->asleep) {
        kiln_lock(&other->monitor);
        kiln_signal(&other->monitor);
        kiln_unlock(&other->monitor);
    }
}

/* Returns once the ranges of `seat` and of all the seats below it are done. */
static void lead(loop *job, int seat, int self) {
    int first = seat * FAN_OUT + 1;
    int end = (int)smaller(first + FAN_OUT, job->seats);
    for (int child = first; child < end; child++) post(job, child);
    drain(job, seat, self);
    if (seat == self) steal(job, self);
    for (int child = first; child < end; child++) {
        helper *other = seated(job, child);
        helper_state posted = POSTED;
        /* A helper that has not started by now is not waited for. */
        if (atomic_compare_exchange_strong(&other->state, &posted, IDLE)) lead(job, child, self);
        for (unsigned spins = 0; other->state != IDLE;) spin(&spins);
    }
}

static void await_post(helper *me) {
    int64_t deadline = kiln_nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 0; me->state != POSTED;) {
        if (!spin(&spins) || kiln_nanoseconds() < deadline) continue;
        kiln_lock(&me->monitor);
        me->asleep = true;
        if (me->state != POSTED) kiln_wait(&me->monitor);
        me->asleep = false;
        kiln_unlock(&me->monitor);
        return; /* Even if the post was withdrawn: more are coming, so spin again. */
    }
}

static void *serve(void *argument) {
    helper *me = argument;
    kiln_enter_float_mode();
    for (;;) {
        await_post(me);
        helper_state posted = POSTED;
        if (!atomic_compare_exchange_strong(&me->state, &posted, RUNNING)) continue;
        lead(me->loop, me->seat, me->seat);
        me->state = IDLE;
    }
    return NULL;
}

/* A forked child has none of the threads, and none of their runs. */
static void forget_helpers(void) {
    for (helper *each = pool.helpers; each < pool.helpers + KILN_MAX_THREADS - 1; each++)
        if (each->is_started) each->is_started = false;
    for (int word = 0; word < SET_WORDS; word++) pool.hired[word] = 0;
    pool.runs = 0;
    pool.claimed = 0;
    pool.cores = 0;
}

/* The threads that all runs together should keep busy. */
static int capacity(const kiln_call *call) {
    if (!pool.cores) pool.cores = (int)smaller(kiln_core_count(), KILN_MAX_THREADS);
    return (int)larger(pool.cores, call->threads);
}

/* A run claims as many threads as its widest loop so far could use, up to an equal share. It may also have all that
 * the other runs have not claimed. `*helpers` is how many may be at work beside the callers. */
static int allowance(kiln_context *context, int wanted, int *helpers) {
    static atomic_bool is_watching;
    if (!is_watching && !atomic_exchange(&is_watching, true)) kiln_after_fork(forget_helpers);
    if (!context->claim) pool.runs++;
    int runs = (int)larger(pool.runs, 1);
    int threads = runs > 1 ? capacity(&context->call) : (int)context->call.threads;
    int claim = (int)larger(smaller(larger(context->claim, wanted), threads / runs), 1);
    if (claim != context->claim) pool.claimed += claim - context->claim;
    context->claim = claim;
    *helpers = threads - runs;
    return (int)smaller(wanted, larger(claim, threads - (pool.claimed - claim)));
}

void kiln_leave_pool(kiln_context *context) {
    pool.claimed -= context->claim;
    pool.runs--;
    context->claim = 0;
}

/* Fills up to `seats` with the lowest idle ones of the first `helpers`. `taken` becomes the set of them. */
static void hire(loop *job, int seats, int helpers, uint64_t *taken) {
    job->seats = 1;
    for (int word = 0; word * 64 < helpers && job->seats < seats; word++) {
        uint64_t idle = ~atomic_load_explicit(&pool.hired[word], memory_order_relaxed);
        if (helpers - word * 64 < 64) idle &= ((uint64_t)1 << (helpers - word * 64)) - 1;
        uint64_t unneeded = idle;
        for (int seat = job->seats; seat < seats && unneeded; seat++) unneeded &= unneeded - 1;
        uint64_t chosen = idle ^ unneeded;
        taken[word] = chosen ? chosen & ~atomic_fetch_or(&pool.hired[word], chosen) : 0;
        for (uint64_t rest = taken[word]; rest; rest &= rest - 1)
            job->crew[job->seats++] = (uint8_t)(word * 64 + __builtin_ctzll(rest));
    }
}

/* Does the `left` items from `job->first`. If other runs leave it short of threads, it does only a `stint` of items on
 * each, since more may be free by then. */
static void do_some(loop *job, int64_t left, int wanted, int64_t stint) {
    int helpers;
    int seats = allowance(kiln_context_of(job->call), wanted, &helpers);
    uint64_t taken[SET_WORDS] = {0};
    hire(job, seats, helpers, taken);
    job->count = job->seats == wanted ? left : smaller(left, stint * job->seats);
    if (job->seats == 1) {
        job->task(job->call, job->closure, job->first, job->first + job->count, 0);
        return;
    }
    job->base = atomic_fetch_add(&pool.items, job->count);
    atomic_store_explicit(&job->callers.next, 0, memory_order_relaxed);
    lead(job, 0, 0);
    for (int word = 0; word < SET_WORDS; word++)
        if (taken[word]) pool.hired[word] &= ~taken[word];
}

KILN_ABI kiln_word kiln_parallel(kiln_call *call, kiln_word task_word, kiln_word closure, kiln_word count,
                                 kiln_word cost) {
    kiln_task *task = (kiln_task *)(uintptr_t)task_word;
    int64_t cycles = larger(cost, 0) + 1;
    int64_t grain = 1 + WORTHWHILE_CYCLES / cycles;
    if (call->threads < 2 || count < 2 * grain) {
        if (count > 0) task(call, closure, 0, count, 0);
        return 0;
    }
    loop job; /* Zeroing the crew would cost more than filling it. */
    job.call = call;
    job.task = task;
    job.closure = closure;
    job.grain = grain;
    int64_t stint = larger(STINT_CYCLES / cycles, LEAST_STINT);
    for (job.first = 0; job.first < count; job.first += job.count) {
        int64_t left = count - job.first;
        do_some(&job, left, (int)larger(smaller(left / grain, call->threads), 1), stint);
    }
    return 0;
}
