/* The Tensorkiln runtime: opens a .kiln and runs it.
 *
 * A model is immutable and may be shared between threads. A context holds everything that a run changes, and
 * serves one thread at a time. A function that returns a status other than KILN_OK has written why to `error`,
 * unless that is null. */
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

/* ONNX's TensorProto.DataType. The narrower types, which have no name here, go by their numbers there too. */
typedef enum kiln_dtype {
    KILN_FLOAT32 = 1,
    KILN_UINT8 = 2,
    KILN_INT8 = 3,
    KILN_UINT16 = 4,
    KILN_INT16 = 5,
    KILN_INT32 = 6,
    KILN_INT64 = 7,
    KILN_STRING = 8, /* Two 64-bit words: the address of its UTF-8 bytes, and how many they are. */
    KILN_BOOL = 9,
    KILN_FLOAT16 = 10,
    KILN_FLOAT64 = 11,
    KILN_UINT32 = 12,
    KILN_UINT64 = 13,
    KILN_BFLOAT16 = 16,
} kiln_dtype;

/* An input or an output of a run. Every field is one 64-bit word on every CPU. Zero what you do not set. */
typedef struct kiln_value {
    int64_t kind;
    int64_t dtype;
    int64_t device; /* 0 for the host's memory. */
    union { int64_t rank, count; };
    union { const int64_t *dims; int64_t dims_word; };
    union { void *data; const struct kiln_value *items; int64_t data_word; }; /* Dense, row-major. */
    int64_t capacity; /* Of an output: the bytes that the caller offers at `data`. */
    int64_t owner;    /* The runtime's. */
} kiln_value;

/* What a model declares of an input or an output. A sequence has the dtype and the dims of its items. */
typedef struct kiln_port {
    const char *name;
    int kind, dtype;
    int rank;                     /* -1 if it is not known. */
    const int64_t *dims;          /* -1 where any size may come. */
    const char *const *dim_names; /* Null where the size is fixed. */
    int key_dtype;                /* Of a map, or of the maps in a sequence; otherwise 0. */
    int is_optional;
} kiln_port;

typedef struct kiln_model kiln_model;
typedef struct kiln_context kiln_context;
typedef struct kiln_stream kiln_stream;

enum { KILN_SKIP_CHECKSUM = 1 };

/* A .kiln is native code: trust it as you would a shared library. */
kiln_status kiln_open(const char *path, int flags, kiln_model **model, kiln_error *error);
/* `bytes` must outlive the model. They are used in place if they are aligned to 64, and copied otherwise. */
kiln_status kiln_open_memory(const void *bytes, size_t size, int flags, kiln_model **model, kiln_error *error);
/* After its contexts and its streams have been freed. */
void kiln_close(kiln_model *model);

/* A port lives as long as its model. It is null if `index` is out of range. */
int kiln_input_count(const kiln_model *model);
int kiln_output_count(const kiln_model *model);
const kiln_port *kiln_input_port(const kiln_model *model, int index);
const kiln_port *kiln_output_port(const kiln_model *model, int index);

/* `threads` below 1 means one for each performance core that the process may use. Null when memory runs out. */
kiln_context *kiln_context_new(const kiln_model *model, int threads);
void kiln_context_free(kiln_context *context);

/* A run that needs more than `bytes` for its tensors ends with KILN_OUT_OF_MEMORY. Weights, inputs and the caller's
 * buffers do not count, and 0 is no limit. Call it between runs: it frees what the context holds, outputs included. */
void kiln_context_limit_memory(kiln_context *context, size_t bytes);

/* From any thread, or a signal handler. Until the context is resumed, a run ends with KILN_CANCELLED when it starts,
 * or at the next trip of a Loop or a Scan. */
void kiln_context_cancel(kiln_context *context);
void kiln_context_resume(kiln_context *context);

/* An input that refers to `dims` and `data`, and copies neither. */
kiln_value kiln_tensor(int dtype, int rank, const int64_t *dims, const void *data);
/* An output that goes to the caller's memory, which must not overlap another input's or output's. But the present
 * of a GroupQueryAttention may be its past, where the model lists that under `shared_caches` in its metadata. */
kiln_value kiln_buffer(void *data, size_t bytes);

/* Takes a value for each input port and each output port, in their order. A zeroed output goes to the context's
 * memory. That memory, and the dims of every output, last until the context's next run, which may be given the
 * same `outputs` again. After the first run at a shape, a run allocates only if its data make a tensor larger. */
kiln_status kiln_run(kiln_context *context, const kiln_value *inputs, kiln_value *outputs, kiln_error *error);

/* A stream holds the state of one conversation or signal, for a model that was compiled with state. Such a model's
 * ports leave the state out. A stream may go from context to context; while one call uses it, another is refused with
 * KILN_BAD_INPUT. A call that fails leaves it as it was. kiln_stream_new gives null when memory runs out. */
kiln_stream *kiln_stream_new(const kiln_model *model);
void kiln_stream_free(kiln_stream *stream);

/* Like kiln_run. The state counts towards the context's limit of memory. */
kiln_status kiln_stream_run(kiln_stream *stream, kiln_context *context, const kiln_value *inputs, kiln_value *outputs,
                            kiln_error *error);

/* How many positions its caches hold, between calls. It is 0 if no state grows. */
int64_t kiln_stream_length(const kiln_stream *stream);
/* Starts again, and keeps its memory. */
kiln_status kiln_stream_reset(kiln_stream *stream, kiln_error *error);
/* Keeps the first `length` positions. It is refused if the model has state that each run replaces. */
kiln_status kiln_stream_truncate(kiln_stream *stream, int64_t length, kiln_error *error);
kiln_status kiln_stream_copy(kiln_stream *stream, kiln_stream **copy, kiln_error *error);

#ifdef __cplusplus
}
#endif
#endif
