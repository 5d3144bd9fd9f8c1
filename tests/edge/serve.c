/* Runs the models that ../devices.py sends it, so that one emulated process serves many tests.
 * Everything on the wire is a 64-bit word, or a word and that many bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kiln.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

typedef struct string {
    int64_t address, length;
} string;

static void **held;
static size_t held_count;

/* Exactly as large as asked, so that a sanitizer sees any access past the end. It lasts for one request. */
static void *hold(size_t count, size_t size) {
    held = realloc(held, (held_count + 1) * sizeof *held);
    return held[held_count++] = calloc(count ? count : 1, size);
}

static int64_t get_word(void) {
    int64_t word;
    if (fread(&word, sizeof word, 1, stdin) != 1) exit(!feof(stdin));
    return word;
}

static void *get_bytes(int64_t *size) {
    void *bytes = hold((size_t)(*size = get_word()), 1);
    if (fread(bytes, 1, (size_t)*size, stdin) != (size_t)*size) exit(1);
    return bytes;
}

static void put_word(int64_t word) { fwrite(&word, sizeof word, 1, stdout); }

static void put_bytes(const void *bytes, int64_t size) {
    put_word(size);
    if (size) fwrite(bytes, 1, (size_t)size, stdout);
}

static kiln_value *get_values(int64_t count) {
    kiln_value *values = hold((size_t)count, sizeof *values);
    for (kiln_value *value = values; value < values + count; value++) {
        value->kind = get_word(), value->dtype = get_word(), value->count = get_word();
        if (value->kind != KILN_TENSOR) {
            value->items = get_values(value->count);
            continue;
        }
        int64_t *dims = hold((size_t)value->rank, sizeof *dims), elements = 1, size;
        for (int axis = 0; axis < value->rank; axis++) elements *= dims[axis] = get_word();
        string *strings = value->dtype == KILN_STRING ? hold((size_t)elements, sizeof *strings) : NULL;
        for (int64_t i = 0; strings && i < elements; i++) strings[i].address = (uintptr_t)get_bytes(&strings[i].length);
        *value = kiln_tensor((int)value->dtype, (int)value->rank, dims, strings ? strings : get_bytes(&size));
    }
    return values;
}

static int element_bytes(int64_t dtype) {
    switch (dtype) {
    case KILN_INT16: case KILN_UINT16: case KILN_FLOAT16: case KILN_BFLOAT16: return 2;
    case KILN_INT32: case KILN_UINT32: case KILN_FLOAT32: return 4;
    case KILN_INT64: case KILN_UINT64: case KILN_FLOAT64: return 8;
    default: return 1;
    }
}

static void put_values(const kiln_value *values, int64_t count) {
    put_word(count);
    for (const kiln_value *value = values; value < values + count; value++) {
        put_word(value->kind), put_word(value->dtype);
        if (value->kind != KILN_TENSOR) {
            put_values(value->items, value->kind == KILN_ABSENT ? 0 : value->count);
            continue;
        }
        int64_t elements = 1;
        put_word(value->rank);
        for (int axis = 0; axis < value->rank; axis++) put_word(value->dims[axis]), elements *= value->dims[axis];
        const string *strings = value->data;
        if (value->dtype != KILN_STRING) put_bytes(value->data, elements * element_bytes(value->dtype));
        else for (int64_t i = 0; i < elements; i++) put_bytes((void *)(uintptr_t)strings[i].address, strings[i].length);
    }
}

int main(void) {
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    for (;;) {
        int64_t threads = get_word(), size;
        const void *file = get_bytes(&size);
        kiln_value *inputs = get_values(get_word()), *outputs = NULL;
        kiln_model *model;
        kiln_context *context = NULL;
        kiln_error error;
        kiln_status status = kiln_open_memory(file, (size_t)size, 0, &model, &error);
        if (!status) {
            context = kiln_context_new(model, (int)threads);
            outputs = hold((size_t)kiln_output_count(model), sizeof *outputs);
            status = kiln_run(context, inputs, outputs, &error);
        }
        put_word(status);
        if (status) put_bytes(error.message, (int64_t)strlen(error.message));
        else put_values(outputs, kiln_output_count(model));
        fflush(stdout);
        kiln_context_free(context);
        kiln_close(model);
        while (held_count) free(held[--held_count]);
    }
}
