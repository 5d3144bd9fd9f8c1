/* The GPU's side of a run. Saved models depend on the operations and the package, whose other half is
 * targets/cuda/package.py: they may grow, never change. */
#ifndef KILN_GPU_H
#define KILN_GPU_H

#include "gpu_driver.h"

KILN_BEGIN_INTERNAL

/* The device table, which generated code reaches through `kiln_table.device`. Each gives 0 when it fails. */
enum {
    KILN_GPU_BEGIN,    /* (package, inputs, outputs): copies of those values, in one array, with GPU addresses. */
    KILN_GPU_END,      /* (outputs): waits for the GPU, and delivers. It follows every BEGIN, even a failed one. */
    KILN_GPU_WEIGHTS,  /* Their address on the GPU. */
    KILN_GPU_FAULT,    /* The address on the GPU of the run's kiln_gpu_fault. */
    KILN_GPU_ARENA,    /* (bytes) */
    KILN_GPU_ALLOCATE, /* (bytes): a counted block of the host, which starts with an address on the GPU. */
    KILN_GPU_OUTPUT,   /* (output, like, bytes), as in kiln_table. */
    KILN_GPU_LAUNCH,   /* (kernel, blocks, arguments) */
    KILN_GPU_READ,     /* (to, from, bytes): waits for the launches so far, and reports their faults. */
    KILN_GPU_IMAGE,    /* The architecture that the loaded kernels were written for: 80 for sm_80. */
    KILN_GPU_CLOCK,    /* Runs the launches so far. Gives the nanoseconds that all those have taken which it ran. */
    KILN_GPU_WRITE,    /* (to, from, bytes): copies from the host, after the launches so far. */
    KILN_GPU_STATE,    /* (number, bytes), as in kiln_table. */
};

enum { KILN_GPU_MAX_ARGUMENTS = 512, KILN_GPU_DTYPES = 64 };

/* A model's GPU code. It lies just after the weights, and its offsets count from its own start. */
typedef struct kiln_gpu_package {
    int64_t weight_bytes;
    int64_t image_count, images;
    int64_t kernel_count, kernels;
    int64_t message_count, messages;
    uint8_t element_bytes[KILN_GPU_DTYPES];
} kiln_gpu_package;

/* The best come first. */
typedef struct kiln_gpu_image {
    int64_t architecture, is_ptx, driver_version, bytes;
} kiln_gpu_image;

typedef struct kiln_gpu_kernel {
    int64_t name, threads, argument_count;
} kiln_gpu_kernel;

/* The first thread to fail leaves the number of its message here, counting from 1. */
typedef struct kiln_gpu_fault {
    int64_t message, numbers[4];
} kiln_gpu_fault;

static inline const void *kiln_gpu_part(const kiln_gpu_package *package, int64_t offset) {
    return (const char *)package + offset;
}

/* A package that is on the GPU, shared by the contexts of its model. */
typedef struct kiln_gpu_program {
    struct kiln_gpu_program *next;
    const kiln_gpu_package *package;
    int users, architecture;
    cu_handle module;
    cu_address weights;
    cu_handle functions[];
} kiln_gpu_program;

typedef struct kiln_gpu_buffer kiln_gpu_buffer;

/* An output or a state that stays on the GPU. Whoever borrows it may let go on any thread. */
typedef struct kiln_gpu_output_memory {
    struct kiln_gpu_output_memory *next_free;
    cu_address address;
    int size_class;
    atomic_int holders;
    atomic_int borrowers; /* Where their work may still be waiting to run: a set of the following. */
} kiln_gpu_output_memory;

enum { KILN_GPU_ON_DEFAULT_STREAM = 1, KILN_GPU_ON_OTHER_STREAMS = 2 };

/* `count` launches in `length` words. Each has a head, of its kernel's number and its blocks, and its arguments. */
typedef struct kiln_gpu_launches {
    int64_t *words, length, count;
} kiln_gpu_launches;

/* Launches that have been seen, and from the second time on their graph, with a node for each. */
typedef struct kiln_gpu_graph {
    kiln_gpu_launches launches;
    cu_handle graph, executable, *nodes;
    int64_t last_use;
} kiln_gpu_graph;

enum { KILN_GPU_LAUNCH_HEAD = 2, KILN_GPU_SIZE_CLASSES = 256, KILN_GPU_REMEMBERED = 16 };

/* What a context has on the GPU. All its work goes in order through one stream. */
typedef struct kiln_gpu {
    kiln_call *call;
    kiln_gpu_program *program;
    cu_handle stream, event, timers[2];
    cu_address fault, arena;
    bool is_running, may_have_fault, has_awaited_inputs;
    const kiln_value *inputs;
    kiln_value *values; /* What BEGIN gave. */
    int64_t arena_bytes, held_bytes;
    kiln_gpu_buffer *buffers, *idle[KILN_GPU_SIZE_CLASSES];
    kiln_gpu_launches queue;
    kiln_gpu_graph remembered[KILN_GPU_REMEMBERED];
    int64_t flushes, nanoseconds;
} kiln_gpu;

static inline const kiln_gpu_kernel *kiln_gpu_kernel_at(const kiln_gpu *gpu, int64_t number) {
    const kiln_gpu_package *package = gpu->program->package;
    return (const kiln_gpu_kernel *)kiln_gpu_part(package, package->kernels) + number;
}

/* gpu.c */
KILN_ABI kiln_word kiln_device(kiln_call *, kiln_word operation, kiln_word a, kiln_word b, kiln_word c);
void kiln_gpu_free(kiln_call *call);

/* gpu_program.c. The driver's context is current after `acquire` succeeds, and must be for `release`. */
kiln_gpu_program *kiln_gpu_acquire(kiln_call *call, const kiln_gpu_package *package);
void kiln_gpu_release(kiln_gpu_program *program);

/* gpu_memory.c */
int kiln_gpu_size_class(int64_t bytes);
int64_t kiln_gpu_class_bytes(int size_class);
cu_address kiln_gpu_fresh_memory(kiln_gpu *gpu, int64_t bytes);
cu_address kiln_gpu_arena(kiln_gpu *gpu, int64_t bytes);
kiln_word kiln_gpu_allocate(kiln_gpu *gpu, int64_t bytes);
/* A block like that, whose memory the caller of the run may keep: see kiln_gpu_keep. */
kiln_word kiln_gpu_allocate_apart(kiln_gpu *gpu, int64_t bytes);
/* Takes over such a block's hold on its memory. */
kiln_gpu_output_memory *kiln_gpu_keep(kiln_word block);
void kiln_gpu_rewind_pool(kiln_gpu *gpu);
void kiln_gpu_free_memory(kiln_gpu *gpu);

static inline cu_address kiln_gpu_address(kiln_word block) { return block ? *(cu_address *)KILN_POINTER(block) : 0; }

/* gpu_outputs.c. What is taken has one holder. After the last it is kept for reuse, while there is a context left. */
kiln_gpu_output_memory *kiln_gpu_take_output(kiln_gpu *gpu, int64_t bytes);
void kiln_gpu_let_go(kiln_gpu_output_memory *memory);
void kiln_gpu_count_output_makers(int change);
void kiln_gpu_trim_outputs(void);

/* Makes `*memory` the caller's alone and large enough, with its first `used` bytes kept. It may start as null. */
bool kiln_gpu_own(kiln_gpu *gpu, kiln_gpu_output_memory **memory, int64_t used, int64_t bytes);

/* stream.c */
kiln_word kiln_gpu_state(kiln_gpu *gpu, kiln_word number, kiln_word bytes);

/* gpu_graphs.c. The first gives a CUresult. */
int kiln_gpu_submit(kiln_gpu *gpu);
void kiln_gpu_forget_graphs(kiln_gpu *gpu);

/* gpu_queue.c */
bool kiln_gpu_launch(kiln_gpu *gpu, int64_t kernel, int64_t blocks, const int64_t *arguments);
bool kiln_gpu_flush(kiln_gpu *gpu);
bool kiln_gpu_wait(kiln_gpu *gpu);
/* Puts the context's later work after all that the legacy default stream has now. */
bool kiln_gpu_await_default_stream(kiln_gpu *gpu);
int64_t kiln_gpu_clock(kiln_gpu *gpu);

/* gpu_values.c */
bool kiln_gpu_upload(kiln_gpu *gpu, const kiln_value *input, kiln_value *copy);
kiln_word kiln_gpu_output(kiln_gpu *gpu, kiln_value *output, const kiln_value *like, int64_t bytes);
bool kiln_gpu_deliver(kiln_gpu *gpu, const kiln_value *result, kiln_value *output);
bool kiln_gpu_read(kiln_gpu *gpu, void *to, cu_address from, int64_t bytes);
bool kiln_gpu_write(kiln_gpu *gpu, cu_address to, const void *from, int64_t bytes);

KILN_END_INTERNAL
#endif
