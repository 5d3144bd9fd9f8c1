/* Memory for outputs and state on the GPU. It can outlive its context, so the process has one free list for it. */
#include <stdlib.h>

#include "gpu.h"

static atomic_flag outputs_lock = ATOMIC_FLAG_INIT;
static kiln_gpu_output_memory *free_outputs[KILN_GPU_SIZE_CLASSES];
static int output_makers;

static void lock_outputs(void) {
    while (atomic_flag_test_and_set(&outputs_lock)) kiln_yield();
}

/* cuMemFree does not promise to wait for a borrower's work. */
static void free_output(kiln_gpu_output_memory *memory) {
    if (!kiln_cuda.cuCtxPushCurrent_v2(kiln_cuda.context)) { /* Not so while the process exits. */
        if (memory->borrowers) kiln_cuda.cuCtxSynchronize();
        kiln_cuda.cuMemFree_v2(memory->address);
        kiln_cuda.cuCtxPopCurrent_v2(&(cu_handle){0});
    }
    free(memory);
}

static kiln_gpu_output_memory *pop_free_output(int size_class) {
    lock_outputs();
    kiln_gpu_output_memory *memory = free_outputs[size_class];
    if (memory) free_outputs[size_class] = memory->next_free;
    atomic_flag_clear(&outputs_lock);
    return memory;
}

void kiln_gpu_trim_outputs(void) {
    for (int size_class = 0; size_class < KILN_GPU_SIZE_CLASSES; size_class++)
        for (kiln_gpu_output_memory *memory; (memory = pop_free_output(size_class));) free_output(memory);
}

void kiln_gpu_count_output_makers(int change) {
    lock_outputs();
    output_makers += change;
    atomic_flag_clear(&outputs_lock);
    if (change < 0) kiln_gpu_trim_outputs();
}

/* A borrower lets go when it has queued its work, not when that is done. */
static bool await_borrowers(kiln_gpu *gpu, int borrowers) {
    if (borrowers & KILN_GPU_ON_OTHER_STREAMS)
        return kiln_driver_did(gpu->call, kiln_cuda.cuCtxSynchronize(), "wait for the readers of an output");
    return !borrowers || kiln_gpu_await_default_stream(gpu);
}

kiln_gpu_output_memory *kiln_gpu_take_output(kiln_gpu *gpu, int64_t bytes) {
    int size_class = kiln_gpu_size_class(bytes);
    kiln_gpu_output_memory *memory = pop_free_output(size_class);
    if (memory && !await_borrowers(gpu, memory->borrowers)) return free_output(memory), NULL;
    if (!memory) {
        if (!(memory = malloc(sizeof *memory)))
            return kiln_gpu_fail(gpu->call, KILN_OUT_OF_MEMORY, "out of memory"), NULL;
        if (!(memory->address = kiln_gpu_fresh_memory(gpu, kiln_gpu_class_bytes(size_class)))) return free(memory), NULL;
        memory->size_class = size_class;
    }
    memory->holders = 1;
    memory->borrowers = 0;
    return memory;
}

void kiln_gpu_let_go(kiln_gpu_output_memory *memory) {
    if (--memory->holders) return;
    lock_outputs();
    bool is_wanted = output_makers > 0;
    if (is_wanted) {
        memory->next_free = free_outputs[memory->size_class];
        free_outputs[memory->size_class] = memory;
    }
    atomic_flag_clear(&outputs_lock);
    if (!is_wanted) free_output(memory);
}

bool kiln_gpu_own(kiln_gpu *gpu, kiln_gpu_output_memory **memory, int64_t used, int64_t bytes) {
    kiln_gpu_output_memory *old = *memory;
    if (old && old->holders == 1 && bytes <= kiln_gpu_class_bytes(old->size_class)) return true;
    kiln_gpu_output_memory *fresh = kiln_gpu_take_output(gpu, bytes > used ? bytes : used);
    if (!fresh) return false;
    bool is_copied = true;
    if (old) {
        is_copied = kiln_gpu_flush(gpu);
        int result = used ? kiln_cuda.cuMemcpyDtoDAsync_v2(fresh->address, old->address, (size_t)used, gpu->stream) : 0;
        is_copied &= kiln_driver_did(gpu->call, result, "copy a stream's state");
        is_copied &= kiln_gpu_wait(gpu); /* Another context may take the old memory at once. */
        kiln_gpu_let_go(is_copied ? old : fresh);
    }
    if (is_copied) *memory = fresh;
    return is_copied;
}
