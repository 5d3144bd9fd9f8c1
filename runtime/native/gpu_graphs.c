/* Hands a queue of launches to the driver. Kernels that have come in the same order before go as one CUDA graph, in
 * which the nodes whose sizes or addresses differ are set anew. So shapes and control flow need no analysis here, and
 * a replay cannot be stale. Graphs are built node by node: any thread's cuCtxSynchronize would spoil a capture. */
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

enum { FEWEST_LAUNCHES_FOR_A_GRAPH = 3 };

static int64_t words_of_launch(const kiln_gpu *gpu, const int64_t *launch) {
    return KILN_GPU_LAUNCH_HEAD + kiln_gpu_kernel_at(gpu, launch[0])->argument_count;
}

/* `arguments` has room for the most that a kernel takes. */
static cu_kernel_node describe_launch(const kiln_gpu *gpu, int64_t *launch, void **arguments) {
    const kiln_gpu_kernel *kernel = kiln_gpu_kernel_at(gpu, launch[0]);
    for (int64_t i = 0; i < kernel->argument_count; i++) arguments[i] = &launch[KILN_GPU_LAUNCH_HEAD + i];
    return (cu_kernel_node){
        .function = gpu->program->functions[launch[0]],
        .blocks = {(unsigned)launch[1], 1, 1},
        .threads = {(unsigned)kernel->threads, 1, 1},
        .arguments = arguments,
    };
}

static int launch_each(kiln_gpu *gpu) {
    void *arguments[KILN_GPU_MAX_ARGUMENTS];
    int result = 0;
    int64_t *launch = gpu->queue.words;
    for (int64_t i = 0; !result && i < gpu->queue.count; i++, launch += words_of_launch(gpu, launch)) {
        cu_kernel_node node = describe_launch(gpu, launch, arguments);
        result = kiln_cuda.cuLaunchKernel(node.function, node.blocks[0], 1, 1, node.threads[0], 1, 1, 0, gpu->stream,
                                          arguments, NULL);
    }
    return result;
}

/* A chain of the known launches. */
static int build_graph(kiln_gpu *gpu, kiln_gpu_graph *known) {
    void *arguments[KILN_GPU_MAX_ARGUMENTS];
    int result = kiln_cuda.cuGraphCreate(&known->graph, 0);
    int64_t *launch = known->launches.words;
    for (int64_t i = 0; !result && i < known->launches.count; i++, launch += words_of_launch(gpu, launch)) {
        cu_kernel_node node = describe_launch(gpu, launch, arguments);
        const cu_handle *before = i ? &known->nodes[i - 1] : NULL;
        result = kiln_cuda.cuGraphAddKernelNode_v2(&known->nodes[i], known->graph, before, before ? 1 : 0, &node);
    }
    return result ? result : kiln_cuda.cuGraphInstantiateWithFlags(&known->executable, known->graph, 0);
}

/* Replays that are still under way keep what they were launched with. */
static int update_graph(kiln_gpu *gpu, kiln_gpu_graph *known) {
    void *arguments[KILN_GPU_MAX_ARGUMENTS];
    int result = 0;
    for (int64_t i = 0, at = 0; !result && i < gpu->queue.count; i++) {
        int64_t *launch = gpu->queue.words + at, words = words_of_launch(gpu, launch);
        if (memcmp(launch, known->launches.words + at, (size_t)words * sizeof *launch)) {
            cu_kernel_node node = describe_launch(gpu, launch, arguments);
            result = kiln_cuda.cuGraphExecKernelNodeSetParams_v2(known->executable, known->nodes[i], &node);
        }
        at += words;
    }
    return result;
}

static void forget_graph(kiln_gpu_graph *known) {
    if (known->executable) kiln_cuda.cuGraphExecDestroy(known->executable);
    if (known->graph) kiln_cuda.cuGraphDestroy(known->graph);
    free(known->launches.words);
    free(known->nodes);
    *known = (kiln_gpu_graph){0};
}

static bool has_the_kernels_of_the_queue(const kiln_gpu *gpu, const kiln_gpu_launches *launches) {
    if (launches->length != gpu->queue.length) return false;
    for (int64_t at = 0; at < launches->length; at += words_of_launch(gpu, launches->words + at))
        if (launches->words[at] != gpu->queue.words[at]) return false;
    return true;
}

/* The earlier queue that had the same kernels. If there is none, this one takes the place of the stalest. */
static kiln_gpu_graph *recall_graph(kiln_gpu *gpu) {
    kiln_gpu_graph *stalest = gpu->remembered;
    for (kiln_gpu_graph *known = gpu->remembered; known < gpu->remembered + KILN_GPU_REMEMBERED; known++) {
        if (has_the_kernels_of_the_queue(gpu, &known->launches)) {
            known->last_use = ++gpu->flushes;
            return known;
        }
        if (known->last_use < stalest->last_use) stalest = known;
    }
    forget_graph(stalest);
    size_t bytes = (size_t)gpu->queue.length * sizeof(int64_t);
    stalest->launches = gpu->queue;
    stalest->launches.words = malloc(bytes);
    stalest->nodes = malloc((size_t)gpu->queue.count * sizeof(cu_handle));
    stalest->last_use = ++gpu->flushes;
    if (stalest->launches.words && stalest->nodes) memcpy(stalest->launches.words, gpu->queue.words, bytes);
    else forget_graph(stalest);
    return NULL;
}

int kiln_gpu_submit(kiln_gpu *gpu) {
    kiln_gpu_graph *known = gpu->queue.count < FEWEST_LAUNCHES_FOR_A_GRAPH ? NULL : recall_graph(gpu);
    if (!known) return launch_each(gpu);
    int result = known->executable ? update_graph(gpu, known) : 0;
    memcpy(known->launches.words, gpu->queue.words, (size_t)gpu->queue.length * sizeof(int64_t));
    if (!known->executable) result = build_graph(gpu, known);
    if (!result) return kiln_cuda.cuGraphLaunch(known->executable, gpu->stream);
    forget_graph(known); /* A graph only saves time, and takes memory that may not be there. */
    return launch_each(gpu);
}

void kiln_gpu_forget_graphs(kiln_gpu *gpu) {
    for (int i = 0; i < KILN_GPU_REMEMBERED; i++) forget_graph(&gpu->remembered[i]);
}
