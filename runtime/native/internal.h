/* What the runtime's files share. */
#ifndef KILN_INTERNAL_H
#define KILN_INTERNAL_H

#include <stdbool.h>

#include "abi.h"

/* Only what kiln.h declares leaves a shared library. */
#ifdef _WIN32
#define KILN_BEGIN_INTERNAL
#define KILN_END_INTERNAL
#else
#define KILN_BEGIN_INTERNAL _Pragma("GCC visibility push(hidden)")
#define KILN_END_INTERNAL _Pragma("GCC visibility pop")
#endif

KILN_BEGIN_INTERNAL

enum { KILN_ALIGNMENT = 64, KILN_MAX_THREADS = 256, KILN_MAX_CPUS = 1024, KILN_SIZE_CLASSES = 256 };
/* A context keeps this much beyond what recent runs have needed, so that small ones never allocate twice. */
enum { KILN_SLACK_BYTES = 8 << 20 };
#define KILN_MAX_EXTENT ((uint64_t)1 << 47)

typedef struct kiln_mapping {
    void *start;
    size_t size;
} kiln_mapping;

struct kiln_model {
    kiln_mapping file; /* Empty when the caller owns the bytes. */
    kiln_mapping code;
    kiln_entry *entry;
    const void *weights;
    const volatile uint64_t *stamp; /* The checksum in the file, and what it was on opening. */
    uint64_t first_stamp;
    int inputs, outputs;
    kiln_port *ports; /* The inputs, then the outputs. */
    void *signature;  /* A copy of the section, which the ports point into. */
};

typedef struct kiln_block kiln_block;

/* What the allocation of a block starts with once it has left its context. */
typedef struct kiln_loan {
    struct kiln_loan *next;
    size_t bytes;
} kiln_loan;

/* The largest of the last few amounts. */
typedef struct kiln_peak {
    int64_t older, newer;
    int count;
} kiln_peak;

typedef struct kiln_free_block kiln_free_block;

struct kiln_context {
    kiln_call call; /* First, so that the table's functions can find the rest. */
    const kiln_model *model;
    kiln_stream *stream; /* That of the present run, if it has one. */
    kiln_error *error;
    const kiln_value *outputs;
    bool (*should_stop)(void *watcher); /* Null, or asked on each trip of a loop. */
    void *watcher;
    kiln_mapping arena;
    kiln_block *blocks;
    int64_t arena_bytes, heap_bytes; /* What the present run has asked for. */
    int claim;                       /* The threads that the pool keeps for the present run. */
    uint64_t run;                    /* Counts the runs. */
    int64_t free_bytes;              /* In the free lists. */
    int64_t touched_bytes;           /* Of the allocations that the present run has used, each counted once. */
    kiln_peak recent_arena, recent_heap;
    kiln_loan *returned; /* Earlier outputs that a run may reuse. Whoever set them frees the rest. */
    kiln_free_block *free_lists[KILN_SIZE_CLASSES];
};

static inline kiln_context *kiln_context_of(kiln_call *call) { return (kiln_context *)call; }

/* model.c */
uint64_t kiln_checksum(const void *file, size_t size);
/* `*size` bytes of the mapping are the file's. It fails as kiln_map_file does. */
kiln_mapping kiln_read_file(const char *path, size_t *size);
/* Refuses a model whose file has been written over since it was opened. */
kiln_status kiln_check_stamp(const kiln_model *model, kiln_error *error);
kiln_status kiln_refuse(kiln_error *error, kiln_status status, const char *format, ...);

/* ports.c */
kiln_status kiln_read_ports(kiln_model *model, const void *section, size_t size);
kiln_status kiln_check_inputs(const kiln_model *model, const kiln_value *inputs, kiln_error *error);

/* free_lists.c. What is taken may be given back, with the same `bytes`, or passed to free(). */
void *kiln_take(kiln_context *context, size_t bytes);
void kiln_give_back(kiln_context *context, void *allocation, size_t bytes);
void kiln_empty_free_lists(kiln_context *context);
/* After a run: frees what goes beyond the needs of recent ones. */
void kiln_trim_free_lists(kiln_context *context);
/* Adds one run's amount, and returns the peak of the last four to eight. */
int64_t kiln_recent_peak(kiln_peak *peak, int64_t amount);

/* context.c */
KILN_ABI kiln_word kiln_fail(kiln_call *, kiln_word, kiln_word, kiln_word, kiln_word, kiln_word, kiln_word);
/* Puts what the failure concerns before its message. */
void kiln_preface(kiln_error *error, const char *subject);

/* memory.c */
/* Fails the run unless its limit allows so many more. */
bool kiln_may_take(kiln_call *call, kiln_word bytes);
KILN_ABI kiln_word kiln_arena(kiln_call *, kiln_word bytes);
KILN_ABI kiln_word kiln_allocate(kiln_call *, kiln_word bytes);
KILN_ABI kiln_word kiln_retain(kiln_call *, kiln_word block);
KILN_ABI kiln_word kiln_release(kiln_call *, kiln_word block);
KILN_ABI kiln_word kiln_output(kiln_call *, kiln_word output, kiln_word like, kiln_word bytes);
KILN_ABI kiln_word kiln_splice(kiln_call *, kiln_word, kiln_word, kiln_word, kiln_word, kiln_word);
/* `finalise` gets the block just before it goes. */
void kiln_finalise_with(kiln_word block, void (*finalise)(kiln_call *, kiln_word block));
void kiln_free_blocks(kiln_context *context);
void kiln_free_arena(kiln_context *context);
/* Takes a block out of the context's care, and returns the pointer to free(). */
kiln_loan *kiln_detach(kiln_context *context, kiln_word block);

/* stream.c. Between entering and leaving, the context's run is one of that stream. */
KILN_ABI kiln_word kiln_state(kiln_call *, kiln_word number, kiln_word bytes);
kiln_status kiln_stream_enter(kiln_stream *stream, kiln_context *context, kiln_error *error);
void kiln_stream_leave(kiln_context *context, bool has_succeeded);

/* strings.c */
KILN_ABI kiln_word kiln_import_strings(kiln_call *, kiln_word input);
KILN_ABI kiln_word kiln_export_strings(kiln_call *, kiln_word output, kiln_word value);
KILN_ABI kiln_word kiln_format_number(kiln_call *, kiln_word text, kiln_word dtype, kiln_word bits);
KILN_ABI kiln_word kiln_parse_number(kiln_call *, kiln_word text, kiln_word length, kiln_word dtype, kiln_word out);

/* pool.c */
KILN_ABI kiln_word kiln_parallel(kiln_call *, kiln_word task, kiln_word closure, kiln_word count, kiln_word cost);
/* After a run that has a claim. */
void kiln_leave_pool(kiln_context *context);

/* system_posix.c and system_windows.c. The mappers return an empty mapping and set errno when they fail: to EINVAL for
 * what is empty or not a file, and to EACCES for code that the system forbids. */
kiln_mapping kiln_map_file(const char *path);
kiln_mapping kiln_map_memory(size_t size);
kiln_mapping kiln_map_code(const void *code, size_t size);
void kiln_unmap(kiln_mapping mapping);
/* Before free(), which might keep the pages. */
void kiln_discard(void *start, size_t size);
/* The physical performance cores that the process may use. */
int kiln_core_count(void);
#ifdef __APPLE__
int kiln_system_number(const char *name); /* By sysctl; 0 if there is none. */
#endif
int64_t kiln_nanoseconds(void);

/* A mutex and a condition variable, with room for any system's. */
typedef struct kiln_monitor {
    _Alignas(16) char storage[128];
} kiln_monitor;

void kiln_monitor_init(kiln_monitor *monitor);
void kiln_lock(kiln_monitor *monitor);
void kiln_unlock(kiln_monitor *monitor);
void kiln_wait(kiln_monitor *monitor);
void kiln_signal(kiln_monitor *monitor);
void kiln_yield(void);
/* The thread is detached, and takes no signals: they belong to the application's threads. */
bool kiln_start_thread(void *(*function)(void *), void *argument);
void kiln_after_fork(void (*in_child)(void));

/* cores.c. Paths start at `root`. The first is how many CPUs' time the process's control groups allow, or INT_MAX. */
int kiln_cpu_quota(const char *root);
int kiln_performance_cores(const char *root, const bool is_allowed[KILN_MAX_CPUS]);

/* cpu.c. An image's `cpu` is the instruction set that it needs, plus 65536 times the Arm core that it is tuned for. */
bool kiln_cpu_runs(uint32_t cpu);
bool kiln_cpu_is_tuned_for(uint32_t cpu);
uint32_t kiln_this_cpu(void);
const char *kiln_cpu_name(uint32_t cpu);
/* Selects IEEE arithmetic (round to nearest, subnormals kept, no traps) and returns the former mode. */
uint64_t kiln_enter_float_mode(void);
void kiln_restore_float_mode(uint64_t mode);

KILN_END_INTERNAL
#endif
