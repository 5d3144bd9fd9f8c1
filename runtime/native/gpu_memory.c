/* A context's memory on the GPU: the arena, and a pool for what cannot be planned on entry.
 * The stream orders every use, so a buffer may be handed out again while its last reader still waits to run. */
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

struct kiln_gpu_buffer {
    kiln_gpu_buffer *older, *next_idle;
    cu_address address;
    int size_class;
    bool is_idle;
};

typedef struct gpu_block {
    cu_address address;
    kiln_gpu_buffer *buffer;        /* It is in the pool, */
    kiln_gpu_output_memory *apart; /* or the caller may keep it. */
} gpu_block;

/* Four sizes for each power of two, from 256 bytes. */
int64_t kiln_gpu_class_bytes(int size_class) { return (int64_t)(4 + size_class % 4) << (6 + size_class / 4); }

int kiln_gpu_size_class(int64_t bytes) {
    enum { LARGEST_CLASS = 4 * 54 }; /* 2**62 bytes, which the driver will refuse. */
    int size_class = 0;
    while (size_class < LARGEST_CLASS && kiln_gpu_class_bytes(size_class) < bytes) size_class++;
    return size_class;
}

static void make_idle(kiln_gpu *gpu, kiln_gpu_buffer *buffer) {
    buffer->is_idle = true;
    buffer->next_idle = gpu->idle[buffer->size_class];
    gpu->idle[buffer->size_class] = buffer;
}

/* Puts the oldest first, so that a run like the last gets the same addresses, and can replay its graphs. */
void kiln_gpu_rewind_pool(kiln_gpu *gpu) {
    for (kiln_gpu_buffer *buffer = gpu->buffers; buffer; buffer = buffer->older) gpu->idle[buffer->size_class] = NULL;
    for (kiln_gpu_buffer *buffer = gpu->buffers; buffer; buffer = buffer->older)
        if (buffer->is_idle) make_idle(gpu, buffer);
}

static void free_idle_buffers(kiln_gpu *gpu) {
    memset(gpu->idle, 0, sizeof gpu->idle);
    for (kiln_gpu_buffer **link = &gpu->buffers, *buffer; (buffer = *link);) {
        if (!buffer->is_idle) {
            link = &buffer->older;
            continue;
        }
        *link = buffer->older;
        kiln_cuda.cuMemFree_v2(buffer->address);
        gpu->held_bytes -= kiln_gpu_class_bytes(buffer->size_class);
        free(buffer);
    }
}

static int ask_driver_for(kiln_gpu *gpu, cu_address *address, int64_t bytes) {
    kiln_word limit = gpu->call->memory_limit;
    if (limit && bytes > limit - gpu->held_bytes) return CU_OUT_OF_MEMORY;
    return kiln_cuda.cuMemAlloc_v2(address, bytes ? (size_t)bytes : 1);
}

cu_address kiln_gpu_fresh_memory(kiln_gpu *gpu, int64_t bytes) {
    cu_address address;
    int result = ask_driver_for(gpu, &address, bytes);
    if (result == CU_OUT_OF_MEMORY && kiln_gpu_wait(gpu)) {
        free_idle_buffers(gpu);
        kiln_gpu_trim_outputs();
        result = ask_driver_for(gpu, &address, bytes);
    }
    if (result == CU_OUT_OF_MEMORY)
        return kiln_gpu_fail(gpu->call, KILN_OUT_OF_MEMORY,
                             "out of GPU memory: the run needs %lld more bytes; try smaller inputs", (long long)bytes);
    return kiln_driver_did(gpu->call, result, "allocate memory") ? address : 0;
}

/* It is asked for on entry, when nothing is using the last one. It grows by classes, as a KV cache grows by a step. */
cu_address kiln_gpu_arena(kiln_gpu *gpu, int64_t bytes) {
    if (gpu->arena && bytes <= gpu->arena_bytes) return gpu->arena;
    if (gpu->arena) kiln_cuda.cuMemFree_v2(gpu->arena);
    gpu->held_bytes -= gpu->arena_bytes;
    int64_t ample = kiln_gpu_class_bytes(kiln_gpu_size_class(bytes));
    if (ask_driver_for(gpu, &gpu->arena, ample)) gpu->arena = kiln_gpu_fresh_memory(gpu, ample = bytes);
    gpu->arena_bytes = gpu->arena ? ample : 0;
    gpu->held_bytes += gpu->arena_bytes;
    return gpu->arena;
}

static void finalise_gpu_block(kiln_call *call, kiln_word handle) {
    const gpu_block *block = KILN_POINTER(handle);
    if (block->buffer) make_idle(KILN_POINTER(call->device), block->buffer);
    if (block->apart) kiln_gpu_let_go(block->apart);
}

static gpu_block *new_gpu_block(kiln_gpu *gpu) {
    gpu_block *block = KILN_POINTER(kiln_allocate(gpu->call, sizeof *block));
    if (!block) return NULL;
    *block = (gpu_block){0};
    kiln_finalise_with(KILN_WORD(block), finalise_gpu_block);
    return block;
}

static kiln_gpu_buffer *take_buffer(kiln_gpu *gpu, int size_class) {
    kiln_gpu_buffer *buffer = gpu->idle[size_class];
    if (buffer) {
        gpu->idle[size_class] = buffer->next_idle;
        buffer->is_idle = false;
        return buffer;
    }
    if (!(buffer = malloc(sizeof *buffer))) return kiln_gpu_fail(gpu->call, KILN_OUT_OF_MEMORY, "out of memory"), NULL;
    cu_address address = kiln_gpu_fresh_memory(gpu, kiln_gpu_class_bytes(size_class));
    if (!address) return free(buffer), NULL;
    gpu->held_bytes += kiln_gpu_class_bytes(size_class);
    *buffer = (kiln_gpu_buffer){.older = gpu->buffers, .address = address, .size_class = size_class};
    return gpu->buffers = buffer;
}

kiln_word kiln_gpu_allocate(kiln_gpu *gpu, int64_t bytes) {
    gpu_block *block = new_gpu_block(gpu);
    if (!block || !(block->buffer = take_buffer(gpu, kiln_gpu_size_class(bytes)))) return 0;
    block->address = block->buffer->address;
    return KILN_WORD(block);
}

kiln_word kiln_gpu_allocate_apart(kiln_gpu *gpu, int64_t bytes) {
    gpu_block *block = new_gpu_block(gpu);
    if (!block || !(block->apart = kiln_gpu_take_output(gpu, bytes))) return 0;
    block->address = block->apart->address;
    return KILN_WORD(block);
}

kiln_gpu_output_memory *kiln_gpu_keep(kiln_word handle) {
    gpu_block *block = KILN_POINTER(handle);
    kiln_gpu_output_memory *memory = block->apart;
    block->apart = NULL;
    return memory;
}

void kiln_gpu_free_memory(kiln_gpu *gpu) {
    free_idle_buffers(gpu);
    if (gpu->arena) kiln_cuda.cuMemFree_v2(gpu->arena);
}
