/* The runtime: opens a .kiln and runs it. A model is immutable and may be shared between
 * threads; a context holds everything that a run changes and serves one thread at a time. */
#ifndef KILN_H
#define KILN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum kiln_status {
    KILN_OK = 0,
    KILN_BAD_INPUT = 1, /* Inputs that the model does not take, or data that an operator refuses. */
    KILN_OUT_OF_MEMORY = 2,
    KILN_CANCELLED = 3,
    KILN_BUFFER_TOO_SMALL = 4,
    KILN_BAD_FILE = 5,
    KILN_NEWER_FILE = 6,
    KILN_WRONG_CPU = 7,
    KILN_SYSTEM_ERROR = 8,
} kiln_status;

typedef struct kiln_error {
    char message[1024];
} kiln_error;

typedef enum kiln_kind {
    KILN_ABSENT = 0, /* An optional that holds nothing. One that holds a value is passed as that value. */
    KILN_TENSOR = 1,
    KILN_SEQUENCE = 2,
    KILN_MAP = 3, /* Two items: the keys and the values. */
} kiln_kind;

/* An input or an output. Every field is one 64-bit word on every CPU. Zero what you do not set. */
typedef struct kiln_value {
    int64_t kind;
    int64_t dtype;  /* ONNX's TensorProto.DataType. A string is two words: its address and its length. */
    int64_t device; /* 0 for the host's memory. */
    union { int64_t rank, count; };
    union { const int64_t *dims; int64_t dims_word; };
    union { void *data; const struct kiln_value *items; int64_t data_word; }; /* Dense, row-major. */
    int64_t capacity; /* Of an output: the bytes that the caller offers at `data`. */
    int64_t owner;    /* The runtime's. */
} kiln_value;

typedef struct kiln_model kiln_model;
typedef struct kiln_context kiln_context;

enum { KILN_SKIP_CHECKSUM = 1 };

/* `bytes` must be aligned to 64 and outlive the model. */
kiln_status kiln_open_memory(const void *bytes, size_t size, int flags, kiln_model **model, kiln_error *error);
kiln_status kiln_open(const char *path, int flags, kiln_model **model, kiln_error *error);
void kiln_close(kiln_model *model);
int kiln_input_count(const kiln_model *model);
int kiln_output_count(const kiln_model *model);

/* `threads` below 1 means one for each CPU that the process may use. Null when memory runs out. */
kiln_context *kiln_context_new(const kiln_model *model, int threads);
void kiln_context_free(kiln_context *context);

/* An output whose `data` is null is allocated by the context, and lives until its next run. */
kiln_status kiln_run(kiln_context *context, const kiln_value *inputs, kiln_value *outputs, kiln_error *error);

#ifdef __cplusplus
}
#endif
#endif
