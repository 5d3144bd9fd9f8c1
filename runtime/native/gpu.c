/* The device table: what a host program asks of the GPU, between the beginning and the end of a run. */
#include "gpu.h"

#include <stdlib.h>

static void leave_driver(void) { kiln_cuda.cuCtxPopCurrent_v2(&(cu_handle){0}); }

static void close_gpu(kiln_gpu *gpu) {
    kiln_gpu_forget_graphs(gpu);
    kiln_gpu_free_memory(gpu);
    kiln_gpu_count_output_makers(-1);
    if (gpu->fault) kiln_cuda.cuMemFree_v2(gpu->fault);
    if (gpu->event) kiln_cuda.cuEventDestroy_v2(gpu->event);
    for (int i = 0; i < 2; i++)
        if (gpu->timers[i]) kiln_cuda.cuEventDestroy_v2(gpu->timers[i]);
    if (gpu->stream) kiln_cuda.cuStreamDestroy_v2(gpu->stream);
    kiln_gpu_release(gpu->program);
    free(gpu->queue.words);
    free(gpu->values);
    free(gpu);
}

/* Leaves the driver's context current if it succeeds. */
static kiln_gpu *open_gpu(kiln_call *call, const kiln_gpu_package *package) {
    enum { NON_BLOCKING = 1, WITHOUT_TIMING = 2 };
    const kiln_model *model = kiln_context_of(call)->model;
    kiln_gpu *gpu = calloc(1, sizeof *gpu);
    kiln_value *values = calloc((size_t)(model->inputs + model->outputs) + 1, sizeof *values);
    if (!gpu || !values) kiln_gpu_fail(call, KILN_OUT_OF_MEMORY, "out of memory");
    if (call->status || !(gpu->program = kiln_gpu_acquire(call, package))) return free(values), free(gpu), NULL;
    gpu->call = call;
    gpu->values = values;
    gpu->may_have_fault = true;
    gpu->nanoseconds = 1; /* 0 stands for a failure. */
    kiln_gpu_count_output_makers(1);
    int result = kiln_cuda.cuStreamCreate(&gpu->stream, NON_BLOCKING);
    if (!result) result = kiln_cuda.cuEventCreate(&gpu->event, WITHOUT_TIMING);
    if (!result) result = kiln_cuda.cuMemAlloc_v2(&gpu->fault, sizeof(kiln_gpu_fault));
    if (kiln_driver_did(call, result, "start")) return gpu;
    close_gpu(gpu);
    leave_driver();
    return NULL;
}

void kiln_gpu_free(kiln_call *call) {
    if (!call->device) return;
    bool entered = !kiln_cuda.cuCtxPushCurrent_v2(kiln_cuda.context); /* Not so while the process exits. */
    close_gpu(KILN_POINTER(call->device));
    if (entered) leave_driver();
    call->device = 0;
}

static kiln_value *begin_on_gpu(kiln_call *call, const kiln_gpu_package *package, const kiln_value *inputs,
                                const kiln_value *outputs) {
    if (call->device) kiln_driver_did(call, kiln_cuda.cuCtxPushCurrent_v2(kiln_cuda.context), "start");
    else call->device = KILN_WORD(open_gpu(call, package));
    if (call->status) return NULL;
    kiln_gpu *gpu = KILN_POINTER(call->device);
    gpu->is_running = true;
    gpu->has_awaited_inputs = false;
    gpu->inputs = inputs;
    kiln_gpu_rewind_pool(gpu);
    int result = 0;
    if (gpu->may_have_fault) result = kiln_cuda.cuMemsetD8Async(gpu->fault, 0, sizeof(kiln_gpu_fault), gpu->stream);
    if (!kiln_driver_did(call, result, "start")) return NULL;

    const kiln_model *model = kiln_context_of(call)->model;
    for (int i = 0; i < model->outputs; i++)
        gpu->values[model->inputs + i] = outputs[i].device ? outputs[i] : (kiln_value){0};
    for (int i = 0; i < model->inputs; i++)
        if (!kiln_gpu_upload(gpu, &inputs[i], &gpu->values[i])) return NULL;
    return gpu->values;
}

static bool end_on_gpu(kiln_gpu *gpu, kiln_value *outputs) {
    if (!gpu || !gpu->is_running) return false;
    const kiln_model *model = kiln_context_of(gpu->call)->model;
    bool is_well = !gpu->call->status && kiln_gpu_flush(gpu);
    for (int i = 0; is_well && i < model->outputs; i++)
        is_well = kiln_gpu_deliver(gpu, &gpu->values[model->inputs + i], &outputs[i]);
    /* Even a failed run waits, since the caller may then free its inputs. */
    is_well = kiln_gpu_wait(gpu) && is_well;
    gpu->may_have_fault = !is_well;
    gpu->is_running = false;
    leave_driver();
    return is_well;
}

KILN_ABI kiln_word kiln_device(kiln_call *call, kiln_word operation, kiln_word a, kiln_word b, kiln_word c) {
    kiln_gpu *gpu = KILN_POINTER(call->device);
    switch (operation) {
    case KILN_GPU_BEGIN: return KILN_WORD(begin_on_gpu(call, KILN_POINTER(a), KILN_POINTER(b), KILN_POINTER(c)));
    case KILN_GPU_END: return end_on_gpu(gpu, KILN_POINTER(a));
    case KILN_GPU_WEIGHTS: return (kiln_word)gpu->program->weights;
    case KILN_GPU_FAULT: return (kiln_word)gpu->fault;
    case KILN_GPU_ARENA: return (kiln_word)kiln_gpu_arena(gpu, a);
    case KILN_GPU_ALLOCATE: return kiln_gpu_allocate(gpu, a);
    case KILN_GPU_OUTPUT: return kiln_gpu_output(gpu, KILN_POINTER(a), KILN_POINTER(b), c);
    case KILN_GPU_LAUNCH: return kiln_gpu_launch(gpu, a, b, KILN_POINTER(c));
    case KILN_GPU_READ: return kiln_gpu_read(gpu, KILN_POINTER(a), (cu_address)b, c);
    case KILN_GPU_IMAGE: return gpu->program->architecture;
    case KILN_GPU_CLOCK: return kiln_gpu_clock(gpu);
    case KILN_GPU_WRITE: return kiln_gpu_write(gpu, (cu_address)a, KILN_POINTER(b), c);
    case KILN_GPU_STATE: return kiln_gpu_state(gpu, a, b);
    }
    return kiln_gpu_fail(call, KILN_NEWER_FILE, "the file is from a newer Tensorkiln; upgrade this one");
}
