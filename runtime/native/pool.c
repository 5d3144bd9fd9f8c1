/* One pool of workers for the whole process. A loop is cut into one range for each thread, so
 * that a thread tends to reread what it wrote; a thread that runs out steals from the others. */
#include "internal.h"

enum {
    WORTHWHILE_CYCLES = 6000, /* Handing over less than this costs more than it saves. */
    SPIN_NANOSECONDS = 300000,
    SPINS_PER_YIELD = 256,
};

typedef enum { IDLE, POSTED, RUNNING } worker_state;

typedef struct worker {
    _Alignas(128) _Atomic int64_t next;
    int64_t end;
    _Alignas(128) _Atomic worker_state state;
    atomic_bool asleep;
    kiln_monitor monitor;
} worker;

static struct {
    atomic_bool taken; /* Whoever sets it owns the rest, and acts as worker 0. */
    int helpers;
    kiln_call *call;
    kiln_task *task;
    kiln_word closure, grain;
    int threads;
    worker workers[KILN_MAX_THREADS];
} pool;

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

/* Takes shrinking bites, so that there are few of them and the threads still finish together. */
static void drain(worker *range, int self) {
    int64_t begin = atomic_load_explicit(&range->next, memory_order_relaxed);
    while (begin < range->end) {
        int64_t left = range->end - begin, bite = left / 4 > pool.grain ? left / 4 : pool.grain;
        int64_t end = bite < left ? begin + bite : range->end;
        if (atomic_compare_exchange_weak(&range->next, &begin, end)) {
            pool.task(pool.call, pool.closure, begin, end, self);
            begin = end;
        }
    }
}

static void work(int self) {
    for (int i = 0; i < pool.threads; i++) drain(&pool.workers[(self + i) % pool.threads], self);
}

static void await_post(worker *me) {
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
    worker *me = argument;
    kiln_enter_float_mode();
    for (;;) {
        await_post(me);
        worker_state posted = POSTED;
        if (!atomic_compare_exchange_strong(&me->state, &posted, RUNNING)) continue;
        work((int)(me - pool.workers));
        me->state = IDLE;
    }
    return NULL;
}

/* A forked child has none of the threads. */
static void forget_helpers(void) {
    pool.helpers = 0;
    pool.taken = false;
}

static bool start_helper(void) {
    worker *new = &pool.workers[pool.helpers + 1];
    new->state = IDLE;
    new->asleep = false;
    kiln_monitor_init(&new->monitor);
    bool started = kiln_start_thread(serve, new);
    pool.helpers += started;
    return started;
}

static void post(worker *helper) {
    helper->state = POSTED;
    if (!helper->asleep) return;
    kiln_lock(&helper->monitor);
    kiln_signal(&helper->monitor);
    kiln_unlock(&helper->monitor);
}

/* A helper that has not started by now is not waited for. */
static void join(worker *helper) {
    worker_state posted = POSTED;
    if (atomic_compare_exchange_strong(&helper->state, &posted, IDLE)) return;
    for (unsigned spins = 0; helper->state != IDLE;) spin(&spins);
}

static bool take_pool(void) {
    static atomic_bool is_watching;
    if (!is_watching && !atomic_exchange(&is_watching, true)) kiln_after_fork(forget_helpers);
    return !atomic_exchange(&pool.taken, true);
}

KILN_ABI kiln_word kiln_parallel(kiln_call *call, kiln_word task_word, kiln_word closure, kiln_word count,
                                 kiln_word cost) {
    kiln_task *task = (kiln_task *)(uintptr_t)task_word;
    int64_t grain = 1 + WORTHWHILE_CYCLES / (cost > 0 ? cost + 1 : 1);
    int threads = (int)(count / grain < call->threads ? count / grain : call->threads);
    if (threads < 2 || !take_pool()) { /* If another run has the pool, the cores are busy anyway. */
        if (count > 0) task(call, closure, 0, count, 0);
        return 0;
    }
    while (pool.helpers + 1 < threads)
        if (!start_helper()) threads = pool.helpers + 1;
    pool.call = call;
    pool.task = task;
    pool.closure = closure;
    pool.grain = grain;
    pool.threads = threads;
    for (int i = 0; i < threads; i++) {
        atomic_store_explicit(&pool.workers[i].next, count * i / threads, memory_order_relaxed);
        pool.workers[i].end = count * (i + 1) / threads;
    }
    for (int i = 1; i < threads; i++) post(&pool.workers[i]);
    work(0);
    for (int i = 1; i < threads; i++) join(&pool.workers[i]);
    atomic_store_explicit(&pool.taken, false, memory_order_release);
    return 0;
}
