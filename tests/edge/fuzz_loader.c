/* libFuzzer's way into the loader. A file's code is trusted, so it is mapped and never run. */
#define _POSIX_C_SOURCE 200809L
#include "check.h"
#include "kiln.h"

uint64_t kiln_checksum(const void *file, size_t size);

enum { CHECKSUM_AT = 16, SIZE_AT = 24, HEADER_BYTES = 40 };

/* Reads all that kiln.h promises of a port. */
static void check_port(const kiln_port *port, size_t size) {
    CHECK(strlen(port->name) < size && port->rank >= -1);
    CHECK(port->kind >= KILN_TENSOR && port->kind <= KILN_MAP && port->dtype > 0 && port->key_dtype >= 0);
    CHECK(port->kind != KILN_MAP || port->key_dtype);
    for (int axis = 0; axis < port->rank; axis++) {
        const char *name = port->dim_names[axis];
        CHECK(name ? port->dims[axis] == -1 && strlen(name) < size : port->dims[axis] != -1);
    }
}

static kiln_status try_to_open(const void *bytes, size_t size, int flags) {
    kiln_model *model;
    kiln_error error = {""};
    kiln_status status = kiln_open_memory(bytes, size, flags, &model, &error);
    CHECK(status ? !model && *error.message : model != NULL);
    if (status) return status;
    for (int i = 0; i < kiln_input_count(model); i++) check_port(kiln_input_port(model, i), size);
    for (int i = 0; i < kiln_output_count(model); i++) check_port(kiln_output_port(model, i), size);
    kiln_close(model);
    return KILN_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    /* Aligned, so that it is read in place, where the sanitizer knows its end. */
    void *bytes;
    CHECK(!posix_memalign(&bytes, 64, size));
    memcpy(bytes, data, size);
    try_to_open(bytes, size, 0);
    if (size >= HEADER_BYTES) {
        uint64_t *words = bytes;
        words[SIZE_AT / 8] = size;
        words[CHECKSUM_AT / 8] = kiln_checksum(bytes, size);
        try_to_open(bytes, size, size % 2 ? KILN_SKIP_CHECKSUM : 0);
    }
    free(bytes);
    return 0;
}
