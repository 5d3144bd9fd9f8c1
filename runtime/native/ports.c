/* A model's inputs and outputs: what it declares, and what a caller passes. ../signature.py writes the section. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/* `name`, `dims` and `labels` are offsets into the section. */
typedef struct stored_port {
    int64_t kind, dtype, rank, name, dims, labels, key_dtype, is_optional;
} stored_port;

typedef struct span {
    const char *start;
    uint64_t size;
} span;

/* Null unless they all lie in the section: the checksum may have been skipped. */
static const int64_t *words_at(span whole, uint64_t offset, uint64_t count) {
    bool fits = offset % 8 == 0 && offset <= whole.size && count <= (whole.size - offset) / 8;
    return fits ? (const int64_t *)(whole.start + offset) : NULL;
}

static const char *text_at(span whole, uint64_t offset) {
    const int64_t *length = words_at(whole, offset, 1);
    if (!length || (uint64_t)*length >= whole.size - offset - 8) return NULL;
    const char *text = (const char *)(length + 1);
    return text[*length] ? NULL : text;
}

static uint64_t axes_of(const stored_port *port) { return port->rank == -1 ? 0 : (uint64_t)port->rank; }

/* An element type is only a number here, so one that a later ONNX adds may pass. */
static bool has_a_type(const stored_port *port) {
    enum { LAST_DTYPE = 255 };
    if (port->kind < KILN_TENSOR || port->kind > KILN_MAP || (uint64_t)port->is_optional > 1) return false;
    if (!port->dtype || (uint64_t)port->dtype > LAST_DTYPE || (uint64_t)port->key_dtype > LAST_DTYPE) return false;
    return port->kind == KILN_SEQUENCE || (port->kind == KILN_MAP) == (port->key_dtype != 0);
}

static bool read_port(span whole, const stored_port *stored, const char **names, kiln_port *port) {
    *port = (kiln_port){
        .name = text_at(whole, stored->name),
        .kind = (int)stored->kind,
        .dtype = (int)stored->dtype,
        .rank = (int)stored->rank,
        .dims = words_at(whole, stored->dims, axes_of(stored)),
        .dim_names = names,
        .key_dtype = (int)stored->key_dtype,
        .is_optional = (int)stored->is_optional,
    };
    const int64_t *labels = words_at(whole, stored->labels, axes_of(stored));
    if (!has_a_type(stored) || !port->name || !port->dims || !labels) return false;
    for (int axis = 0; axis < port->rank; axis++) {
        if ((labels[axis] != 0) != (port->dims[axis] == -1)) return false;
        if (labels[axis] && !(names[axis] = text_at(whole, labels[axis]))) return false;
    }
    return true;
}

kiln_status kiln_read_ports(kiln_model *model, const void *section, size_t size) {
    if (size > INT_MAX / 16) return KILN_BAD_FILE; /* So that no count or size below can overflow. */
    if (!(model->signature = malloc(size + 1))) return KILN_OUT_OF_MEMORY;
    span whole = {memcpy(model->signature, section, size), size};
    const int64_t *counts = words_at(whole, 0, 2);
    if (!counts || (uint64_t)counts[0] > size || (uint64_t)counts[1] > size) return KILN_BAD_FILE;
    uint64_t count = (uint64_t)(counts[0] + counts[1]), axes = 0;
    const stored_port *stored = (const stored_port *)words_at(whole, 16, count * sizeof *stored / 8);
    if (!stored) return KILN_BAD_FILE;
    for (uint64_t i = 0; i < count; i++)
        if (axes_of(&stored[i]) > size || (axes += axes_of(&stored[i])) > size / 8) return KILN_BAD_FILE;

    model->ports = calloc(1, (size_t)(count * sizeof(kiln_port) + (axes + 1) * sizeof(char *)));
    if (!model->ports) return KILN_OUT_OF_MEMORY;
    const char **names = (const char **)(model->ports + count);
    for (uint64_t i = 0; i < count; names += axes_of(&stored[i++]))
        if (!read_port(whole, &stored[i], names, &model->ports[i])) return KILN_BAD_FILE;
    model->inputs = (int)counts[0];
    model->outputs = (int)counts[1];
    return KILN_OK;
}

int kiln_input_count(const kiln_model *model) { return model->inputs; }
int kiln_output_count(const kiln_model *model) { return model->outputs; }

const kiln_port *kiln_input_port(const kiln_model *model, int index) {
    return 0 <= index && index < model->inputs ? &model->ports[index] : NULL;
}

const kiln_port *kiln_output_port(const kiln_model *model, int index) {
    return 0 <= index && index < model->outputs ? &model->ports[model->inputs + index] : NULL;
}

kiln_value kiln_tensor(int dtype, int rank, const int64_t *dims, const void *data) {
    return (kiln_value){
        .kind = KILN_TENSOR, .dtype = dtype, .rank = rank, .dims_word = KILN_WORD(dims), .data_word = KILN_WORD(data)};
}

kiln_value kiln_buffer(void *data, size_t bytes) {
    return (kiln_value){.data_word = KILN_WORD(data), .capacity = (int64_t)bytes};
}

/* What generated code takes for granted, and a caller in C can get wrong. */
static const char *flaw_of(const kiln_value *value) {
    if (value->kind == KILN_ABSENT) return NULL;
    if (value->count < 0) return "has a negative rank or count";
    if (value->kind == KILN_SEQUENCE || value->kind == KILN_MAP) {
        const char *flaw = value->count && !value->items ? "has no items" : NULL;
        for (int64_t i = 0; !flaw && i < value->count; i++) flaw = flaw_of(&value->items[i]);
        return flaw;
    }
    if (value->rank && !value->dims) return "has no dims";
    bool is_empty = false;
    for (int64_t axis = 0; axis < value->rank; axis++) {
        if ((uint64_t)value->dims[axis] > KILN_MAX_EXTENT) return "has a dim that is negative or too large";
        is_empty |= !value->dims[axis];
    }
    return value->data || is_empty ? NULL : "has no data";
}

kiln_status kiln_check_inputs(const kiln_model *model, const kiln_value *inputs, kiln_error *error) {
    for (int i = 0; i < model->inputs; i++) {
        const char *flaw = inputs ? flaw_of(&inputs[i]) : "is missing";
        if (flaw) return kiln_refuse(error, KILN_BAD_INPUT, "input '%s' %s", model->ports[i].name, flaw);
    }
    return KILN_OK;
}
