/* Launches wait in a queue until the host needs a result. A queue that has been seen before, word for word, is
 * replayed as a CUDA graph; so shapes and control flow need no analysis here, and a replay cannot be stale. */
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

enum { QUEUE_WORDS = 1 << 15, LAUNCH_HEAD_WORDS = 2, FEWEST_WORDS_FOR_A_GRAPH = 12 };

static const kiln_gpu_kernel *gpu_kernel(const kiln_gpu *gpu, int64_t number) {
    const kiln_gpu_package *package = gpu->program->package;
    return (const kiln_gpu_kernel *)kiln_gpu_part(package, package->kernels) + number;
}

bool kiln_gpu_launch(kiln_gpu *gpu, int64_t kernel, int64_t blocks, const int64_t *arguments) {
    if (blocks <= 0 || gpu->call->status) return !gpu->call->status;
    if (blocks > INT32_MAX)
        return kiln_gpu_fail(gpu->call, KILN_BAD_INPUT, "a tensor is too large for one launch; try smaller inputs");
    kiln_gpu_launches *queue = &gpu->queue;
    int64_t count = gpu_kernel(gpu, kernel)->argument_count;
    if (queue->length + LAUNCH_HEAD_WORDS + count > QUEUE_WORDS && !kiln_gpu_flush(gpu)) return false;
    if (!queue->words && !(queue->words = malloc(QUEUE_WORDS * sizeof *queue->words)))
        return kiln_gpu_fail(gpu->call, KILN_OUT_OF_MEMORY, "out of memory");
    queue->words[queue->length++] = kernel;
    queue->words[queue->length++] = blocks;
    memcpy(queue->words + queue->length, arguments, (size_t)count * sizeof *arguments);
    queue->length += count;
    return true;
}

static int launch_each(kiln_gpu *gpu) {
    int result = 0;
    for (int64_t *at = gpu->queue.words, *end = at + gpu->queue.length; !result && at < end;) {
        int64_t number = *at++, blocks = *at++;
        const kiln_gpu_kernel *kernel = gpu_kernel(gpu, number);
        void *arguments[KILN_GPU_MAX_ARGUMENTS];
        for (int64_t i = 0; i < kernel->argument_count; i++) arguments[i] = at++;
        result = kiln_cuda.cuLaunchKernel(gpu->program->functions[number], (unsigned)blocks, 1, 1,
                                          (unsigned)kernel->threads, 1, 1, 0, gpu->stream, arguments, NULL);
    }
    return result;
}

static int capture_graph(kiln_gpu *gpu, cu_handle *replayable) {
    enum { THIS_THREAD_ONLY = 1 };
    int result = kiln_cuda.cuStreamBeginCapture_v2(gpu->stream, THIS_THREAD_ONLY);
    if (result) return result;
    cu_handle graph = NULL;
    int launched = launch_each(gpu), ended = kiln_cuda.cuStreamEndCapture(gpu->stream, &graph);
    result = launched ? launched : ended ? ended : kiln_cuda.cuGraphInstantiateWithFlags(replayable, graph, 0);
    if (graph) kiln_cuda.cuGraphDestroy(graph);
    if (result) *replayable = NULL;
    return result;
}

static void forget_launches(kiln_gpu_launches *launches) {
    if (launches->graph) kiln_cuda.cuGraphExecDestroy(launches->graph);
    free(launches->words);
    *launches = (kiln_gpu_launches){0};
}

/* The earlier queue that equals this one. If there is none, this one takes the place of the stalest. */
static kiln_gpu_launches *recall_launches(kiln_gpu *gpu) {
    kiln_gpu_launches *stalest = gpu->remembered;
    size_t bytes = (size_t)gpu->queue.length * sizeof(int64_t);
    for (kiln_gpu_launches *known = gpu->remembered; known < gpu->remembered + KILN_GPU_REMEMBERED; known++) {
        if (known->length == gpu->queue.length && !memcmp(known->words, gpu->queue.words, bytes)) {
            known->last_use = ++gpu->flushes;
            return known;
        }
        if (known->last_use < stalest->last_use) stalest = known;
    }
    forget_launches(stalest);
    if (!(stalest->words = malloc(bytes))) return NULL;
    memcpy(stalest->words, gpu->queue.words, bytes);
    stalest->length = gpu->queue.length;
    stalest->last_use = ++gpu->flushes;
    return NULL;
}

bool kiln_gpu_flush(kiln_gpu *gpu) {
    if (gpu->call->status) gpu->queue.length = 0;
    kiln_gpu_launches *known = gpu->queue.length < FEWEST_WORDS_FOR_A_GRAPH ? NULL : recall_launches(gpu);
    int result = known && !known->graph ? capture_graph(gpu, &known->graph) : 0;
    if (!result) result = known ? kiln_cuda.cuGraphLaunch(known->graph, gpu->stream) : launch_each(gpu);
    gpu->queue.length = 0;
    return kiln_driver_did(gpu->call, result, "launch a kernel");
}

bool kiln_gpu_wait(kiln_gpu *gpu) {
    const kiln_gpu_package *package = gpu->program->package;
    if (!kiln_gpu_flush(gpu)) return false;
    kiln_gpu_fault fault = {0};
    int result = 0;
    if (package->message_count) result = kiln_cuda.cuMemcpyDtoHAsync_v2(&fault, gpu->fault, sizeof fault, gpu->stream);
    if (!result) result = kiln_cuda.cuStreamSynchronize(gpu->stream);
    if (!kiln_driver_did(gpu->call, result, "run the model")) return false;
    if (!fault.message) return !gpu->call->status;
    const int64_t *messages = kiln_gpu_part(package, package->messages), *numbers = fault.numbers;
    kiln_word message = KILN_WORD(kiln_gpu_part(package, messages[fault.message - 1]));
    kiln_fail(gpu->call, KILN_BAD_INPUT, message, numbers[0], numbers[1], numbers[2], numbers[3]);
    return false;
}

void kiln_gpu_free_queue(kiln_gpu *gpu) {
    for (int i = 0; i < KILN_GPU_REMEMBERED; i++) forget_launches(&gpu->remembered[i]);
    free(gpu->queue.words);
}
