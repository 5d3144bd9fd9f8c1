/* Brings a run's inputs to the GPU, and its outputs back. Sequences and their dims stay in the host's memory. */
#include <string.h>

#include "gpu.h"

/* Kernels read their operands in pieces of this size. */
enum { WIDEST_LOAD = 16 };

/* Negative for what is no tensor at all. The model's own checks refuse that before anything reads it. */
static int64_t bytes_of_tensor(const kiln_gpu *gpu, const kiln_value *tensor) {
    if ((uint64_t)tensor->dtype >= KILN_GPU_DTYPES) return -1;
    int64_t bytes = gpu->program->package->element_bytes[tensor->dtype];
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->dims[axis] < 0 || __builtin_mul_overflow(bytes, tensor->dims[axis], &bytes)) return -1;
    return bytes;
}

/* An input on the GPU is complete in the order of the legacy default stream, as DLPack's stream 1 promises. */
static bool await_producer(kiln_gpu *gpu) {
    if (!gpu->has_awaited_inputs) gpu->has_awaited_inputs = kiln_gpu_await_default_stream(gpu);
    return gpu->has_awaited_inputs;
}

static bool upload_tensor(kiln_gpu *gpu, const kiln_value *input, kiln_value *copy) {
    int64_t bytes = bytes_of_tensor(gpu, input);
    if (bytes <= 0) return true;
    if (input->device && !await_producer(gpu)) return false;
    if (input->device && input->data_word % WIDEST_LOAD == 0) return true;
    cu_address address = kiln_gpu_address(kiln_gpu_allocate(gpu, bytes));
    if (!(copy->data_word = (int64_t)address)) return false;
    int result = input->device
                     ? kiln_cuda.cuMemcpyDtoDAsync_v2(address, (cu_address)input->data_word, (size_t)bytes, gpu->stream)
                     : kiln_cuda.cuMemcpyHtoDAsync_v2(address, input->data, (size_t)bytes, gpu->stream);
    return kiln_driver_did(gpu->call, result, "take an input");
}

static bool has_items(const kiln_value *value) { return value->kind == KILN_SEQUENCE || value->kind == KILN_MAP; }

/* Zeroed, in a block that lasts until the next run. */
static kiln_value *new_items(kiln_gpu *gpu, int64_t count) {
    kiln_word bytes = count * (kiln_word)sizeof(kiln_value), block = kiln_allocate(gpu->call, bytes);
    return block ? memset(KILN_POINTER(block), 0, (size_t)bytes) : NULL;
}

/* The host program sees one kind of memory, so no copy has a `device`. */
bool kiln_gpu_upload(kiln_gpu *gpu, const kiln_value *input, kiln_value *copy) {
    *copy = *input;
    copy->device = 0;
    if (!has_items(input)) return input->kind != KILN_TENSOR || upload_tensor(gpu, input, copy);
    kiln_value *items = new_items(gpu, input->count);
    copy->items = items;
    for (int64_t i = 0; items && i < input->count; i++)
        if (!kiln_gpu_upload(gpu, &input->items[i], &items[i])) return false;
    return items;
}

/* `output` starts as the caller's if that is to stay on the GPU, and else empty. */
kiln_word kiln_gpu_output(kiln_gpu *gpu, kiln_value *output, const kiln_value *like, int64_t bytes) {
    int64_t device = output->device;
    kiln_word block = 0;
    if (output->data_word % WIDEST_LOAD)
        return kiln_gpu_fail(gpu->call, KILN_BAD_INPUT, "an output's buffer on the GPU must be aligned to 16 bytes");
    if (!output->data) {
        if (!(block = device ? kiln_gpu_allocate_apart(gpu, bytes) : kiln_gpu_allocate(gpu, bytes))) return 0;
        *output = (kiln_value){.data_word = (int64_t)kiln_gpu_address(block), .capacity = bytes};
    }
    kiln_word address = kiln_output(gpu->call, KILN_WORD(output), KILN_WORD(like), bytes);
    output->device = device;
    output->owner = block;
    return address;
}

bool kiln_gpu_deliver(kiln_gpu *gpu, const kiln_value *result, kiln_value *output) {
    if (result->kind == KILN_TENSOR && !result->device) {
        kiln_value like = {.kind = KILN_TENSOR, .dtype = result->dtype, .rank = result->rank, .dims = result->dims};
        int64_t bytes = bytes_of_tensor(gpu, result);
        void *to = KILN_POINTER(kiln_output(gpu->call, KILN_WORD(output), KILN_WORD(&like), bytes));
        if (!to || !bytes) return to;
        int outcome = kiln_cuda.cuMemcpyDtoHAsync_v2(to, (cu_address)result->data_word, (size_t)bytes, gpu->stream);
        return kiln_driver_did(gpu->call, outcome, "run the model");
    }
    *output = *result;
    if (!has_items(result)) return true;
    kiln_value *items = new_items(gpu, result->count);
    output->items = items;
    output->owner = KILN_WORD(items);
    for (int64_t i = 0; items && i < result->count; i++)
        if (!kiln_gpu_deliver(gpu, &result->items[i], &items[i])) return false;
    return items;
}

/* Where the host already has what starts at `address`: among the weights, or as an input. */
static const void *original_on_host(const kiln_gpu *gpu, cu_address address) {
    const kiln_gpu_package *package = gpu->program->package;
    cu_address offset = address - gpu->program->weights;
    if (offset < (cu_address)package->weight_bytes)
        return kiln_gpu_part(package, (int64_t)offset - package->weight_bytes);
    for (int i = 0; i < kiln_context_of(gpu->call)->model->inputs; i++) {
        const kiln_value *input = &gpu->inputs[i];
        if (input->kind == KILN_TENSOR && !input->device && gpu->values[i].data_word == (int64_t)address)
            return input->data;
    }
    return NULL;
}

bool kiln_gpu_read(kiln_gpu *gpu, void *to, cu_address from, int64_t bytes) {
    if (!bytes) return kiln_gpu_wait(gpu);
    const void *original = original_on_host(gpu, from);
    if (original) return memcpy(to, original, (size_t)bytes);
    if (!kiln_gpu_flush(gpu)) return false;
    int result = kiln_cuda.cuMemcpyDtoHAsync_v2(to, from, (size_t)bytes, gpu->stream);
    return kiln_driver_did(gpu->call, result, "run the model") && kiln_gpu_wait(gpu);
}

bool kiln_gpu_write(kiln_gpu *gpu, cu_address to, const void *from, int64_t bytes) {
    if (!kiln_gpu_flush(gpu)) return false;
    int result = bytes ? kiln_cuda.cuMemcpyHtoDAsync_v2(to, from, (size_t)bytes, gpu->stream) : 0;
    return kiln_driver_did(gpu->call, result, "run the model");
}
