/* What the runtime's files share. */
#ifndef KILN_INTERNAL_H
#define KILN_INTERNAL_H

#include <stdbool.h>

#include "abi.h"

enum { KILN_ALIGNMENT = 64, KILN_MAX_THREADS = 256 };

typedef struct kiln_mapping {
    void *start;
    size_t size;
} kiln_mapping;

struct kiln_model {
    kiln_mapping file; /* Empty when the caller owns the bytes. */
    kiln_mapping code;
    kiln_entry *entry;
    const void *weights;
    int inputs, outputs;
};

typedef struct kiln_block kiln_block;

struct kiln_context {
    kiln_call call; /* First, so that the table's functions can find the rest. */
    const kiln_model *model;
    kiln_error *error;
    kiln_mapping arena;
    kiln_block *blocks;
    int64_t heap_bytes;
};

static inline kiln_context *kiln_context_of(kiln_call *call) { return (kiln_context *)call; }

/* model.c */
uint64_t kiln_checksum(const void *file, size_t size);
kiln_status kiln_verify(const void *file, size_t size, int flags, kiln_error *error);

/* context.c */
KILN_ABI kiln_word kiln_fail(kiln_call *, kiln_word, kiln_word, kiln_word, kiln_word, kiln_word, kiln_word);

/* memory.c */
KILN_ABI kiln_word kiln_arena(kiln_call *, kiln_word bytes);
KILN_ABI kiln_word kiln_allocate(kiln_call *, kiln_word bytes);
KILN_ABI kiln_word kiln_retain(kiln_call *, kiln_word block);
KILN_ABI kiln_word kiln_release(kiln_call *, kiln_word block);
KILN_ABI kiln_word kiln_output(kiln_call *, kiln_word output, kiln_word like, kiln_word bytes);
KILN_ABI kiln_word kiln_splice(kiln_call *, kiln_word, kiln_word, kiln_word, kiln_word, kiln_word);
void kiln_free_blocks(kiln_context *context);
/* Takes a block out of the context's care, and returns the pointer to free(). */
void *kiln_detach(kiln_context *context, kiln_word block);

/* pool.c */
KILN_ABI kiln_word kiln_parallel(kiln_call *, kiln_word task, kiln_word closure, kiln_word count, kiln_word cost);

/* system.c. The mappers return an empty mapping and set errno when they fail. */
kiln_mapping kiln_map_file(const char *path);
kiln_mapping kiln_map_memory(size_t size);
kiln_mapping kiln_map_code(const void *code, size_t size);
void kiln_unmap(kiln_mapping mapping);
int kiln_cpu_count(void);
int64_t kiln_nanoseconds(void);
bool kiln_cpu_runs(kiln_cpu cpu);
/* Selects IEEE arithmetic (round to nearest, subnormals kept, no traps) and returns the former mode. */
uint64_t kiln_enter_float_mode(void);
void kiln_restore_float_mode(uint64_t mode);

#endif
