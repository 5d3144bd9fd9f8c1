/* Launches wait in a queue until the host needs a result. */
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

enum { QUEUE_WORDS = 1 << 16 };

bool kiln_gpu_launch(kiln_gpu *gpu, int64_t kernel, int64_t blocks, const int64_t *arguments) {
    if (blocks <= 0 || gpu->call->status) return !gpu->call->status;
    if (blocks > INT32_MAX)
        return kiln_gpu_fail(gpu->call, KILN_BAD_INPUT, "a tensor is too large for one launch; try smaller inputs");
    kiln_gpu_launches *queue = &gpu->queue;
    int64_t count = kiln_gpu_kernel_at(gpu, kernel)->argument_count;
    if (queue->length + KILN_GPU_LAUNCH_HEAD + count > QUEUE_WORDS && !kiln_gpu_flush(gpu)) return false;
    if (!queue->words && !(queue->words = malloc(QUEUE_WORDS * sizeof *queue->words)))
        return kiln_gpu_fail(gpu->call, KILN_OUT_OF_MEMORY, "out of memory");
    queue->words[queue->length++] = kernel;
    queue->words[queue->length++] = blocks;
    memcpy(queue->words + queue->length, arguments, (size_t)count * sizeof *arguments);
    queue->length += count;
    queue->count++;
    return true;
}

bool kiln_gpu_flush(kiln_gpu *gpu) {
    int result = gpu->call->status ? 0 : kiln_gpu_submit(gpu);
    gpu->queue.length = gpu->queue.count = 0;
    return kiln_driver_did(gpu->call, result, "launch a kernel");
}

/* It waits even after a failure, since memory may be freed next. */
bool kiln_gpu_wait(kiln_gpu *gpu) {
    const kiln_gpu_package *package = gpu->program->package;
    kiln_gpu_flush(gpu);
    kiln_gpu_fault fault = {0};
    int copied = 0;
    if (package->message_count) copied = kiln_cuda.cuMemcpyDtoHAsync_v2(&fault, gpu->fault, sizeof fault, gpu->stream);
    int waited = kiln_cuda.cuStreamSynchronize(gpu->stream);
    if (!kiln_driver_did(gpu->call, copied ? copied : waited, "run the model")) return false;
    if (!fault.message) return !gpu->call->status;
    const int64_t *messages = kiln_gpu_part(package, package->messages), *numbers = fault.numbers;
    kiln_word message = KILN_WORD(kiln_gpu_part(package, messages[fault.message - 1]));
    kiln_fail(gpu->call, KILN_BAD_INPUT, message, numbers[0], numbers[1], numbers[2], numbers[3]);
    return false;
}

bool kiln_gpu_await_default_stream(kiln_gpu *gpu) {
    const cu_handle legacy_stream = (cu_handle)1;
    int result = kiln_cuda.cuEventRecord(gpu->event, legacy_stream);
    if (!result) result = kiln_cuda.cuStreamWaitEvent(gpu->stream, gpu->event, 0);
    return kiln_driver_did(gpu->call, result, "wait for the default stream");
}

/* Only the queue lies between the two events, so the host's own work does not count. */
int64_t kiln_gpu_clock(kiln_gpu *gpu) {
    if (!gpu->queue.count) return gpu->nanoseconds;
    int result = 0;
    for (int i = 0; !result && i < 2; i++)
        if (!gpu->timers[i]) result = kiln_cuda.cuEventCreate(&gpu->timers[i], 0);
    if (!result) result = kiln_cuda.cuEventRecord(gpu->timers[0], gpu->stream);
    if (!result && !kiln_gpu_flush(gpu)) return 0;
    if (!result) result = kiln_cuda.cuEventRecord(gpu->timers[1], gpu->stream);
    if (!result) result = kiln_cuda.cuStreamSynchronize(gpu->stream);
    float milliseconds = 0;
    if (!result) result = kiln_cuda.cuEventElapsedTime(&milliseconds, gpu->timers[0], gpu->timers[1]);
    return kiln_driver_did(gpu->call, result, "time a kernel") ? gpu->nanoseconds += (int64_t)(milliseconds * 1e6f) : 0;
}
