/* libFuzzer's way into kiln-run's reader of .npy files. The first byte is the dtype that the model wants. */
#define _POSIX_C_SOURCE 200809L
#include "check.h"
#include "npy.h"

static const char *read_from(const void *bytes, size_t size, int dtype, npy_array *array) {
    FILE *file = fmemopen((void *)bytes, size, "rb");
    CHECK(file);
    const char *why = npy_read(file, dtype, array);
    fclose(file);
    return why;
}

static void check_equal(const kiln_value *a, const kiln_value *b) {
    CHECK(a->rank == b->rank && !memcmp(a->dims, b->dims, (size_t)a->rank * sizeof *a->dims));
    if (a->dtype != KILN_STRING) CHECK(!memcmp(a->data, b->data, npy_count(a) * npy_type_of(a->dtype).bytes));
    for (size_t i = 0; a->dtype == KILN_STRING && i < npy_count(a); i++) {
        npy_string x = ((npy_string *)a->data)[i], y = ((npy_string *)b->data)[i];
        CHECK(x.length == y.length && !memcmp((void *)x.address, (void *)y.address, (size_t)x.length));
    }
}

/* What has been read must survive being written and read again. */
static void check_round_trip(const kiln_value *tensor) {
    char *bytes;
    size_t size;
    FILE *file = open_memstream(&bytes, &size);
    npy_write(file, tensor);
    fclose(file);
    npy_array again = {0};
    CHECK(!read_from(bytes, size, (int)tensor->dtype, &again));
    check_equal(tensor, &again.value);
    free(again.data);
    free(bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    npy_array array = {0};
    if (!read_from(data + 1, size - 1, data[0], &array)) check_round_trip(&array.value);
    free(array.data);
    return 0;
}
