/* Checks kiln.h on the model of test_c_api.py: from x[n, 256], it gives y = x + 1 and the places where x is not 0.
 * The second model counts to its input in a loop.
 * The linker's --wrap routes the runtime's allocations through here, to be counted or denied. */
#define _POSIX_C_SOURCE 200809L
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

#include "check.h"
#include "kiln.h"

enum { WIDTH = 256, ROWS = 300, THREADS = 4 };

static atomic_long allocations, denied_from = -1;

static int is_denied(void) { return allocations++ >= denied_from && denied_from >= 0; }

void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_mmap(void *, size_t, int, int, int, off_t);
void *__wrap_malloc(size_t size) { return is_denied() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return is_denied() ? NULL : __real_calloc(count, size); }
void *__wrap_mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
    return is_denied() ? MAP_FAILED : __real_mmap(at, size, protection, flags, file, offset);
}

static float x[ROWS * WIDTH];
static kiln_model *model;

static kiln_status run(kiln_context *context, int rows, kiln_value outputs[2], kiln_error *error) {
    int64_t dims[] = {rows, WIDTH};
    kiln_value input = kiln_tensor(KILN_FLOAT32, 2, dims, x);
    kiln_status status = kiln_run(context, &input, outputs, error);
    if (status) return status;
    CHECK(outputs[0].kind == KILN_TENSOR && outputs[0].dtype == KILN_FLOAT32 && outputs[0].rank == 2);
    CHECK(outputs[0].dims[0] == rows && outputs[0].dims[1] == WIDTH && outputs[1].dims[1] == rows * WIDTH / 2);
    for (int i = 0; i < rows * WIDTH; i++) CHECK(((float *)outputs[0].data)[i] == (float)(i % 2 * i + 1));
    return KILN_OK;
}

static void check_ports(void) {
    const kiln_port *port = kiln_input_port(model, 0);
    CHECK(kiln_input_count(model) == 1 && kiln_output_count(model) == 2);
    CHECK(!strcmp(port->name, "x") && port->kind == KILN_TENSOR && port->dtype == KILN_FLOAT32 && port->rank == 2);
    CHECK(port->dims[0] == -1 && !strcmp(port->dim_names[0], "n") && port->dims[1] == WIDTH && !port->dim_names[1]);
    CHECK(kiln_output_port(model, 1)->dtype == KILN_INT64);
    CHECK(!kiln_input_port(model, 1) && !kiln_input_port(model, -1) && !kiln_output_port(model, 2));
}

static void check_buffers_and_refusals(void) {
    kiln_context *context = kiln_context_new(model, 2);
    kiln_error error;
    float *y = malloc(3 * WIDTH * sizeof *y);
    kiln_value outputs[2] = {kiln_buffer(y, 3 * WIDTH * sizeof *y)};
    CHECK(!run(context, 3, outputs, &error) && outputs[0].data == y);
    REFUSED(run(context, 4, outputs, &error), KILN_BUFFER_TOO_SMALL, "needs 4096 bytes, but its buffer holds 3072");
    CHECK(run(context, 4, outputs, NULL) == KILN_BUFFER_TOO_SMALL);

    const int64_t good[] = {1, WIDTH}, narrow[] = {1, 5}, negative[] = {-1, WIDTH};
    const struct { kiln_value input; const char *words; } mistakes[] = {
        {kiln_tensor(KILN_FLOAT32, 2, narrow, x), "extent of 5"}, {kiln_tensor(KILN_FLOAT32, 1, good, x), "rank of 1"},
        {kiln_tensor(KILN_FLOAT32, 2, negative, x), "negative"},  {kiln_tensor(KILN_FLOAT32, 2, NULL, x), "no dims"},
        {kiln_tensor(KILN_FLOAT32, 2, good, NULL), "no data"},    {kiln_tensor(KILN_INT8, 2, good, x), "float32"},
    };
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++)
        REFUSED(kiln_run(context, &mistakes[i].input, outputs, &error), KILN_BAD_INPUT, mistakes[i].words);
    CHECK(!run(context, 2, outputs, &error) && !run(context, 0, outputs, &error) && outputs[0].data == y);

    /* The caller's rounding is kept, and not used. */
    const int64_t one_row[] = {1, WIDTH};
    float tiny[WIDTH] = {1e-20f};
    kiln_value input = kiln_tensor(KILN_FLOAT32, 2, one_row, tiny);
    fesetround(FE_UPWARD);
    CHECK(!kiln_run(context, &input, outputs, &error) && y[0] == 1 && fegetround() == FE_UPWARD);
    fesetround(FE_TONEAREST);
    kiln_context_free(context);
    free(y);
}

static void check_that_a_second_run_allocates_nothing(void) {
    kiln_context *context = kiln_context_new(model, 2);
    kiln_value outputs[2] = {{0}};
    for (int round = 0; round < 3; round++) {
        long before = allocations;
        for (int rows = 1; rows < ROWS; rows *= 4) CHECK(!run(context, rows, outputs, NULL));
        CHECK((allocations > before) == (round == 0));
    }
    kiln_context_free(context);
}

static void check_running_out_of_memory(const char *path) {
    kiln_status status;
    long granted = 0;
    do {
        kiln_model *other;
        kiln_error error = {""};
        kiln_value outputs[2] = {{0}};
        denied_from = allocations + granted++;
        status = kiln_open(path, 0, &other, &error);
        kiln_context *context = status ? NULL : kiln_context_new(other, 1);
        if (context) status = run(context, 5, outputs, &error);
        CHECK(!status || (*error.message && (status == KILN_OUT_OF_MEMORY || status == KILN_SYSTEM_ERROR)));
        denied_from = -1;
        if (context) CHECK(!run(context, 5, outputs, &error));
        else status = KILN_OUT_OF_MEMORY;
        kiln_context_free(context);
        kiln_close(other);
    } while (status);
    CHECK(granted > 5);
}

static void check_the_memory_limit(void) {
    kiln_context *context = kiln_context_new(model, 2);
    kiln_error error;
    kiln_value outputs[2] = {{0}};
    CHECK(!run(context, ROWS, outputs, &error));
    kiln_context_limit_memory(context, 500000);
    REFUSED(run(context, ROWS, outputs, &error), KILN_OUT_OF_MEMORY, "limit is 500000");
    CHECK(run(context, ROWS, outputs, NULL) == KILN_OUT_OF_MEMORY && !run(context, 2, outputs, &error));
    kiln_context_limit_memory(context, 0);
    CHECK(!run(context, ROWS, outputs, &error));
    kiln_context_free(context);
}

static void *cancel_soon(void *context) {
    nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    kiln_context_cancel(context);
    return NULL;
}

static void check_cancelling(const char *path) {
    kiln_model *counter;
    kiln_error error;
    CHECK(!kiln_open(path, 0, &counter, &error));
    kiln_context *context = kiln_context_new(counter, 1);
    int64_t trips = INT64_MAX;
    kiln_value input = kiln_tensor(KILN_INT64, 0, NULL, &trips), output = {0};
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, cancel_soon, context));
    REFUSED(kiln_run(context, &input, &output, &error), KILN_CANCELLED, "cancelled");
    CHECK(!pthread_join(other, NULL));
    trips = 0;
    CHECK(kiln_run(context, &input, &output, NULL) == KILN_CANCELLED);
    kiln_context_resume(context);
    trips = 5;
    CHECK(!kiln_run(context, &input, &output, &error) && *(int64_t *)output.data == 5);
    kiln_context_free(context);
    kiln_close(counter);
}

static void *run_often(void *unused) {
    kiln_context *context = kiln_context_new(model, 3);
    kiln_value outputs[2] = {{0}};
    for (int i = 0; i < 10; i++) CHECK(!run(context, ROWS - i, outputs, NULL));
    kiln_context_free(context);
    return unused;
}

static void check_threads(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, run_often, NULL));
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
}

static void check_files(const char *path) {
    enum { MOST = 1 << 20, DESCRIPTION = 1024 };
    unsigned char *bytes = aligned_alloc(64, MOST);
    FILE *file = fopen(path, "rb");
    size_t size = fread(bytes, 1, MOST - 1, file);
    fclose(file);

    kiln_model *other;
    kiln_error error;
    REFUSED(kiln_open("/no/such/file", 0, &other, &error), KILN_SYSTEM_ERROR, "/no/such/file");
    REFUSED(kiln_open("/", 0, &other, &error), KILN_BAD_FILE, "not a .kiln");
    REFUSED(kiln_open_memory(bytes, size - 1, KILN_SKIP_CHECKSUM, &other, &error), KILN_BAD_FILE, "truncated");
    CHECK(kiln_open_memory(bytes, 0, 0, &other, NULL) == KILN_BAD_FILE && !other);
    bytes[8]++;
    REFUSED(kiln_open_memory(bytes, size, 0, &other, &error), KILN_NEWER_FILE, "newer");
    bytes[8]--;

    /* Without the checksum, a damaged table or signature may open, but nothing is read out of bounds. */
    for (size_t i = 0; i < DESCRIPTION; bytes[i++] ^= 0x88) {
        bytes[i] ^= 0x88;
        CHECK(kiln_open_memory(bytes, size, 0, &other, &error));
        if (kiln_open_memory(bytes, size, KILN_SKIP_CHECKSUM, &other, &error)) continue;
        for (int n = 0; n < kiln_input_count(other); n++) CHECK(strlen(kiln_input_port(other, n)->name) < size);
        kiln_close(other);
    }

    CHECK(!kiln_open_memory(memmove(bytes + 1, bytes, size), size, 0, &other, &error));
    kiln_context *context = kiln_context_new(other, 0);
    kiln_value outputs[2] = {{0}};
    CHECK(!run(context, 2, outputs, &error));
    kiln_context_free(context);
    kiln_close(other);
    free(bytes);
}

int main(int count, char **arguments) {
    for (int i = 0; i < ROWS * WIDTH; i++) x[i] = (float)(i % 2 * i);
    CHECK(count == 3 && !kiln_open(arguments[1], 0, &model, NULL));
    check_ports();
    check_buffers_and_refusals();
    check_that_a_second_run_allocates_nothing();
    check_running_out_of_memory(arguments[1]);
    check_the_memory_limit();
    check_cancelling(arguments[2]);
    check_threads();
    check_files(arguments[1]);
    kiln_close(model);
    return puts("passed") < 0;
}
