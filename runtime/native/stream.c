/* Streams. The model's own code lays out its state (../../compiler/lowering/state.py); a stream only lends it
 * buffers, and counts the runs that succeeded. */
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

typedef struct state_buffer {
    char *allocation;
    size_t room, used; /* In bytes from its aligned start. A reset keeps the room. */
    kiln_gpu_output_memory *on_gpu; /* In place of the allocation. A stream shares it with its copies until one runs. */
} state_buffer;

struct kiln_stream {
    const kiln_model *model;
    atomic_bool is_busy;
    kiln_stream_header header;
    state_buffer *buffers; /* By number. The header stands in for the first. */
    size_t count;
    int64_t bytes; /* What they all use. */
};

static char *start_of(const state_buffer *buffer) {
    return buffer->allocation + -(uintptr_t)buffer->allocation % KILN_ALIGNMENT;
}

/* realloc can move a large buffer's pages rather than copy them, but it may change the alignment. */
static bool make_room(state_buffer *buffer, size_t bytes) {
    if (buffer->allocation && bytes <= buffer->room) return true;
    size_t padding = -(uintptr_t)buffer->allocation % KILN_ALIGNMENT;
    char *moved = realloc(buffer->allocation, bytes + KILN_ALIGNMENT);
    if (!moved) return false;
    buffer->allocation = moved;
    buffer->room = bytes;
    if (start_of(buffer) != moved + padding) memmove(start_of(buffer), moved + padding, buffer->used);
    return true;
}

static bool make_buffers(kiln_stream *stream, size_t count) {
    if (count <= stream->count) return true;
    state_buffer *buffers = realloc(stream->buffers, count * sizeof *buffers);
    if (!buffers) return false;
    memset(buffers + stream->count, 0, (count - stream->count) * sizeof *buffers);
    stream->buffers = buffers;
    stream->count = count;
    return true;
}

static kiln_word no_room_for_state(kiln_call *call, kiln_word bytes) {
    const char *message = "out of memory: the stream's state needs \1 more bytes; truncate or reset it";
    return kiln_fail(call, KILN_OUT_OF_MEMORY, KILN_WORD(message), bytes, 0, 0, 0);
}

static kiln_word lend_state(kiln_call *call, kiln_gpu *gpu, kiln_word number, kiln_word bytes) {
    kiln_context *context = kiln_context_of(call);
    kiln_stream *stream = context->stream;
    if (!stream) {
        const char *message = "the model keeps state, so it runs only as a stream; make one with model.stream(), "
                              "or with kiln_stream_new in C";
        return kiln_fail(call, KILN_BAD_INPUT, KILN_WORD(message), 0, 0, 0, 0);
    }
    if (!number) return KILN_WORD(&stream->header);
    if ((uint64_t)bytes >= SIZE_MAX / 2 || !make_buffers(stream, (size_t)number + 1))
        return no_room_for_state(call, bytes);
    state_buffer *buffer = &stream->buffers[number];
    kiln_word more = bytes - (kiln_word)buffer->used;
    if (more > 0 && !kiln_may_take(call, more)) return 0;
    if (gpu && !kiln_gpu_own(gpu, &buffer->on_gpu, (int64_t)buffer->used, bytes)) return 0;
    if (!gpu && !make_room(buffer, (size_t)bytes)) return no_room_for_state(call, more);
    if (more > 0) {
        buffer->used = (size_t)bytes;
        stream->bytes += more;
        context->heap_bytes += more;
    }
    return gpu ? (kiln_word)buffer->on_gpu->address : KILN_WORD(start_of(buffer));
}

KILN_ABI kiln_word kiln_state(kiln_call *call, kiln_word number, kiln_word bytes) {
    return lend_state(call, NULL, number, bytes);
}

kiln_word kiln_gpu_state(kiln_gpu *gpu, kiln_word number, kiln_word bytes) {
    return lend_state(gpu->call, gpu, number, bytes);
}

kiln_stream *kiln_stream_new(const kiln_model *model) {
    kiln_stream *stream = calloc(1, sizeof *stream);
    if (stream) stream->model = model;
    return stream;
}

void kiln_stream_free(kiln_stream *stream) {
    if (!stream) return;
    for (size_t i = 0; i < stream->count; i++) {
        free(stream->buffers[i].allocation);
        if (stream->buffers[i].on_gpu) kiln_gpu_let_go(stream->buffers[i].on_gpu);
    }
    free(stream->buffers);
    free(stream);
}

static kiln_status claim(kiln_stream *stream, kiln_error *error) {
    if (!atomic_exchange(&stream->is_busy, true)) return KILN_OK;
    return kiln_refuse(error, KILN_BAD_INPUT, "the stream is in use by another thread; give each thread its own");
}

static kiln_status let_go(kiln_stream *stream, kiln_status status) {
    atomic_store(&stream->is_busy, false);
    return status;
}

kiln_status kiln_stream_enter(kiln_stream *stream, kiln_context *context, kiln_error *error) {
    if (stream->model != context->model)
        return kiln_refuse(error, KILN_BAD_INPUT, "the stream and the context belong to different models");
    if (claim(stream, error)) return KILN_BAD_INPUT;
    context->stream = stream;
    context->heap_bytes += stream->bytes; /* So that the state counts towards the run's limit. */
    return KILN_OK;
}

static void forget(kiln_stream *stream) {
    stream->header = (kiln_stream_header){0};
    for (size_t i = 0; i < stream->count; i++) stream->buffers[i].used = 0;
    stream->bytes = 0;
}

void kiln_stream_leave(kiln_context *context, bool has_succeeded) {
    kiln_stream *stream = context->stream;
    context->stream = NULL;
    context->heap_bytes -= stream->bytes;
    if (has_succeeded) stream->header.runs++;
    if (!stream->header.runs) forget(stream);
    let_go(stream, KILN_OK);
}

kiln_status kiln_stream_run(kiln_stream *stream, kiln_context *context, const kiln_value *inputs, kiln_value *outputs,
                            kiln_error *error) {
    kiln_status status = kiln_stream_enter(stream, context, error);
    if (status) return status;
    status = kiln_run(context, inputs, outputs, error);
    kiln_stream_leave(context, status == KILN_OK);
    return status;
}

int64_t kiln_stream_length(const kiln_stream *stream) { return stream->header.length[stream->header.runs & 1]; }

kiln_status kiln_stream_reset(kiln_stream *stream, kiln_error *error) {
    if (claim(stream, error)) return KILN_BAD_INPUT;
    forget(stream);
    return let_go(stream, KILN_OK);
}

static kiln_status shorten(kiln_stream_header *header, int64_t length, kiln_error *error) {
    int half = header->runs & 1;
    if (header->runs && !header->can_truncate[half])
        return kiln_refuse(error, KILN_BAD_INPUT, "the stream cannot be truncated: that takes caches of one length, and "
                                                  "no state that each run replaces; go back to a copy, or reset it");
    if (length < 0 || length > header->length[half])
        return kiln_refuse(error, KILN_BAD_INPUT, "cannot truncate the stream to %lld positions; it has %lld",
                           (long long)length, (long long)header->length[half]);
    header->length[half] = length;
    return KILN_OK;
}

kiln_status kiln_stream_truncate(kiln_stream *stream, int64_t length, kiln_error *error) {
    if (claim(stream, error)) return KILN_BAD_INPUT;
    return let_go(stream, shorten(&stream->header, length, error));
}

static bool copy_state(const kiln_stream *stream, kiln_stream *copy) {
    if (!make_buffers(copy, stream->count)) return false;
    for (size_t i = 0; i < stream->count; i++) {
        const state_buffer *buffer = &stream->buffers[i];
        if (!buffer->used) continue;
        if (buffer->on_gpu) {
            buffer->on_gpu->holders++;
            copy->buffers[i] = *buffer;
            continue;
        }
        if (!make_room(&copy->buffers[i], buffer->used)) return false;
        memcpy(start_of(&copy->buffers[i]), start_of(buffer), buffer->used);
        copy->buffers[i].used = buffer->used;
    }
    copy->header = stream->header;
    copy->bytes = stream->bytes;
    return true;
}

kiln_status kiln_stream_copy(kiln_stream *stream, kiln_stream **copy, kiln_error *error) {
    *copy = NULL;
    if (claim(stream, error)) return KILN_BAD_INPUT;
    kiln_stream *made = kiln_stream_new(stream->model);
    if (!made || !copy_state(stream, made)) {
        kiln_stream_free(made);
        return let_go(stream, kiln_refuse(error, KILN_OUT_OF_MEMORY, "out of memory for a copy of the stream"));
    }
    *copy = made;
    return let_go(stream, KILN_OK);
}
