/* Contexts, and the run itself. */
#include <stdio.h>
#include <stdlib.h>

#include "gpu.h"

static const char CANCELLED[] = "the run was cancelled";

static KILN_ABI kiln_word read_clock(kiln_call *call) {
    (void)call;
    return kiln_nanoseconds();
}

static KILN_ABI kiln_word poll_run(kiln_call *call) {
    kiln_context *context = kiln_context_of(call);
    if (!call->cancelled && !(context->should_stop && context->should_stop(context->watcher))) return 0;
    kiln_fail(call, KILN_CANCELLED, KILN_WORD(CANCELLED), 0, 0, 0, 0);
    return 1;
}

static KILN_ABI kiln_word blame(kiln_call *call, kiln_word origin) {
    if (call->status == KILN_OUT_OF_MEMORY) kiln_preface(kiln_context_of(call)->error, KILN_POINTER(origin));
    return 0;
}

static const kiln_table TABLE = {
    kiln_parallel, kiln_fail, kiln_arena, kiln_allocate, kiln_retain, kiln_release, kiln_output, kiln_splice,
    read_clock, kiln_device, kiln_import_strings, kiln_export_strings, kiln_format_number, kiln_parse_number,
    poll_run, blame, kiln_state,
};

KILN_ABI kiln_word kiln_fail(kiln_call *call, kiln_word status, kiln_word message, kiln_word a, kiln_word b,
                             kiln_word c, kiln_word d) {
    kiln_word healthy = KILN_OK;
    if (!atomic_compare_exchange_strong(&call->status, &healthy, status)) return 0;
    enum { LONGEST_NUMBER = 21 };
    const long long numbers[4] = {a, b, c, d};
    kiln_error *error = kiln_context_of(call)->error;
    if (!error) return 0;
    size_t length = 0, used = 0;
    for (const char *at = KILN_POINTER(message); *at && length + LONGEST_NUMBER < sizeof error->message; at++) {
        if (*at == 1 && used < 4) length += snprintf(error->message + length, LONGEST_NUMBER, "%lld", numbers[used++]);
        else error->message[length++] = *at;
    }
    error->message[length] = 0;
    return 0;
}

void kiln_preface(kiln_error *error, const char *subject) {
    if (!error) return;
    kiln_error cause = *error;
    kiln_refuse(error, KILN_OK, "%.500s: %s", subject, cause.message);
}

kiln_context *kiln_context_new(const kiln_model *model, int threads) {
    kiln_context *context = calloc(1, sizeof *context);
    if (!context) return NULL;
    if (threads < 1) threads = kiln_core_count();
    context->model = model;
    context->call.table = KILN_WORD(&TABLE);
    context->call.weights = KILN_WORD(model->weights);
    context->call.threads = threads < KILN_MAX_THREADS ? threads : KILN_MAX_THREADS;
    return context;
}

void kiln_context_free(kiln_context *context) {
    if (!context) return;
    kiln_free_blocks(context);
    kiln_empty_free_lists(context);
    kiln_gpu_free(&context->call);
    kiln_free_arena(context);
    free(context);
}

void kiln_context_limit_memory(kiln_context *context, size_t bytes) {
    kiln_free_blocks(context);
    kiln_empty_free_lists(context);
    kiln_free_arena(context);
    context->call.memory_limit = (kiln_word)(bytes < SIZE_MAX / 2 ? bytes : SIZE_MAX / 2);
}

void kiln_context_cancel(kiln_context *context) { context->call.cancelled = 1; }
void kiln_context_resume(kiln_context *context) { context->call.cancelled = 0; }

kiln_status kiln_run(kiln_context *context, const kiln_value *inputs, kiln_value *outputs, kiln_error *error) {
    if (kiln_check_inputs(context->model, inputs, error)) return KILN_BAD_INPUT;
    if (kiln_check_stamp(context->model, error)) return KILN_BAD_FILE;
    if (context->call.cancelled) return kiln_refuse(error, KILN_CANCELLED, CANCELLED);
    kiln_free_blocks(context);
    context->error = error;
    context->outputs = outputs;
    context->run++;
    context->arena_bytes = 0;
    context->touched_bytes = 0;
    atomic_store_explicit(&context->call.status, KILN_OK, memory_order_relaxed);
    for (int i = 0; i < context->model->outputs; i++)
        if (outputs[i].owner) outputs[i] = (kiln_value){0}; /* The last run's block is no offer. */

    uint64_t mode = kiln_enter_float_mode();
    context->model->entry(&context->call, KILN_WORD(inputs), KILN_WORD(outputs));
    kiln_restore_float_mode(mode);
    if (context->claim) kiln_leave_pool(context);

    kiln_status status = kiln_check_stamp(context->model, error) ? KILN_BAD_FILE : (kiln_status)context->call.status;
    if (status) kiln_free_blocks(context); /* Generated code returns at once, and leaves its blocks. */
    kiln_trim_free_lists(context);
    return status;
}
