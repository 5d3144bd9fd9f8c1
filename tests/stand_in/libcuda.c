/* A stand-in for NVIDIA's driver. It includes the toolkit's cuda.h, so its functions have the real signatures.
 * Work is done at once, except that a copy to the host lands only when its stream is waited for. Memory that
 * is used or freed before the work on it is known to be complete is a violation. */
#include <cuda.h>
#include <pthread.h>
#include <unistd.h>

#include "machine.c"

/* Both are mirrored in driver.py. */
struct { s64 version, architecture, gpus, memory; } settings;
struct {
    s64 launches, replays, updated_nodes, waits, context_waits, uploaded, downloaded, allocations, bytes, modules;
    s64 awaited_producers;
    s64 starved_launches; /* In which a few threads read as much as a whole GPU should share. */
} counts;

/* In driver.py: a module's number, or the negative of an error; and a module's kernel, or null. */
int (*load_module)(const void *image);
int (*has_kernel)(int module, const char *name);
const kernel *(*translate)(int module, const char *name);
void (*note_grid)(const char *name, s64 threads);

struct CUfunc_st {
    int module;
    char name[128];
    const kernel *code;
};

typedef struct launch {
    CUfunction function;
    u32 blocks, threads;
    u64 parameters[];
} launch;

typedef struct download {
    struct download *next;
    void *to;
    size_t size;
    u8 bytes[];
} download;

/* Only chains are simulated. A node is known by its graph's serial number and its place in the chain. */
struct CUgraph_st { u32 serial, count; launch **nodes; };
struct CUstream_st { int is_open; order after; download *downloads; };
struct CUevent_st { int is_timed, is_on_legacy_stream, is_recorded; order after; u64 threads_run; };

enum { MOST_GRAPHS = 1 << 20 };
static u8 graph_is_alive[MOST_GRAPHS];
static u32 graph_count;
static struct CUstream_st streams[MOST_STREAMS] = {{1}}; /* The first is the legacy default stream. */
static order seen_by_host;
static u64 threads_run; /* The GPU's clock: a thread takes a nanosecond. */
static _Thread_local int context_depth;
static pthread_mutex_t machine = PTHREAD_MUTEX_INITIALIZER;
pid_t started_in;

static void unlock(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }

/* A child of a process that has called cuInit cannot use CUDA, nor start it again. */
#define NEEDS_INIT if (started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED
#define NEEDS_CONTEXT \
    NEEDS_INIT; \
    if (!context_depth) return violate("%s without a context", __func__), CUDA_ERROR_INVALID_CONTEXT
#define LOCKED pthread_mutex_t *held __attribute__((cleanup(unlock))) = (pthread_mutex_lock(&machine), &machine)

static CUstream named(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY ? streams : stream; }

static void join(order *into, const order *other) {
    for (int i = 0; i < MOST_STREAMS; i++)
        if (into->done[i] < other->done[i]) into->done[i] = other->done[i];
}

/* It follows its stream's earlier work, and whatever the host has waited for. */
static void begin_operation(CUstream stream) {
    stream = named(stream);
    join(&stream->after, &seen_by_host);
    operation.serial++;
    operation.stream = (int)(stream - streams);
    operation.after = &stream->after;
    stream->after.done[operation.stream]++;
}

int has_context(void) { return context_depth; }

CUresult cuInit(unsigned flags) {
    if (!started_in) started_in = getpid();
    NEEDS_INIT;
    return flags ? violate("cuInit's flags") : settings.gpus ? 0 : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) { return *version = (int)settings.version, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = *violation ? violation : "refused", 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { NEEDS_INIT; return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { NEEDS_INIT; return *context = (CUcontext)&machine, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { NEEDS_INIT; return context ? (context_depth++, 0) : violate("a null context"); }
CUresult cuCtxPopCurrent(CUcontext *context) { NEEDS_CONTEXT; return context_depth--, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = (int)settings.architecture / 10, 0;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = (int)settings.architecture % 10, 0;
    return violate("the attribute %d", attribute);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    NEEDS_CONTEXT;
    int number = load_module(image);
    if (number < 0) return -number;
    counts.modules++;
    return *module = (CUmodule)(intptr_t)(number + 1), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { NEEDS_CONTEXT; return counts.modules--, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    if (!has_kernel((int)(intptr_t)module - 1, name)) return CUDA_ERROR_NOT_FOUND;
    *function = calloc(1, sizeof **function);
    (*function)->module = (int)(intptr_t)module - 1;
    snprintf((*function)->name, sizeof(*function)->name, "%s", name);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    NEEDS_CONTEXT;
    if (!size) return violate("an allocation of no bytes");
    pthread_mutex_lock(&machine);
    u64 fresh = size > (u64)(settings.memory - counts.bytes) ? 0 : allocate(size);
    if (fresh) *address = fresh, counts.bytes += (s64)size, counts.allocations++;
    pthread_mutex_unlock(&machine);
    return fresh ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* cuda.h says only that it "may perform implicit synchronization". */
CUresult cuMemFree(CUdeviceptr address) {
    NEEDS_CONTEXT;
    LOCKED;
    allocation *memory = allocation_at(address, 1);
    if (!memory || address % (1ull << ALLOCATION_BITS)) return violate("a bad free");
    if (!is_after(&seen_by_host, memory->reads) || !is_after(&seen_by_host, memory->writes))
        violate("memory is freed before the work on it has been waited for");
    free(memory->bytes), free(memory->reads), free(memory->writes), free(memory->histories);
    memory->bytes = NULL;
    counts.bytes -= (s64)memory->size;
    return CUDA_SUCCESS;
}

#define SPAN(name, address, writes) \
    NEEDS_CONTEXT; \
    LOCKED; \
    begin_operation(stream); \
    u8 *name = global_bytes(address, size, writes); \
    if (!name) return violate("%s is out of bounds", __func__)

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    SPAN(bytes, to, 1);
    return memset(bytes, value, size), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    SPAN(bytes, to, 1);
    return counts.uploaded += (s64)size, memcpy(bytes, from, size), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    SPAN(destination, to, 1);
    u8 *source = global_bytes(from, size, 0);
    if (!source) return violate("%s is out of bounds", __func__);
    return memcpy(destination, source, size), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    SPAN(bytes, from, 0);
    counts.downloaded += (s64)size;
    download *pending = malloc(sizeof *pending + size);
    *pending = (download){named(stream)->downloads, memset(to, 0xff, size), size};
    memcpy(pending->bytes, bytes, size);
    return named(stream)->downloads = pending, CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_CONTEXT;
    LOCKED;
    if (flags != CU_STREAM_NON_BLOCKING) return violate("a blocking stream is not simulated");
    for (*stream = streams; *stream < streams + MOST_STREAMS; ++*stream)
        if (!(*stream)->is_open) return (*stream)->is_open = 1, CUDA_SUCCESS;
    return violate("more streams than are simulated");
}

static void wait_for(CUstream stream) {
    for (download *pending; (pending = stream->downloads); free(pending)) {
        memcpy(pending->to, pending->bytes, pending->size);
        stream->downloads = pending->next;
    }
    join(&seen_by_host, &stream->after);
}

CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_CONTEXT;
    LOCKED;
    return wait_for(named(stream)), counts.waits++, CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    NEEDS_CONTEXT;
    LOCKED;
    for (int i = 0; i < MOST_STREAMS; i++) wait_for(&streams[i]);
    return counts.context_waits++, CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return stream->downloads ? violate("a lost copy") : (stream->is_open = 0); }
CUresult cuEventDestroy(CUevent event) { return free(event), CUDA_SUCCESS; }

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEEDS_CONTEXT;
    *event = calloc(1, sizeof **event);
    return (*event)->is_timed = !(flags & CU_EVENT_DISABLE_TIMING), CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    NEEDS_CONTEXT;
    LOCKED;
    begin_operation(stream);
    *event = (struct CUevent_st){event->is_timed, named(stream) == streams, 1, named(stream)->after, threads_run};
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    LOCKED;
    join(&named(stream)->after, &event->after);
    return counts.awaited_producers += event->is_on_legacy_stream, CUDA_SUCCESS;
}

#undef cuEventElapsedTime /* CUDA 13's header renames it, and its driver still has the first name. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    NEEDS_CONTEXT;
    if (!start->is_recorded || !end->is_recorded || !start->is_timed || !end->is_timed) return CUDA_ERROR_INVALID_HANDLE;
    if (!is_after(&seen_by_host, &start->after) || !is_after(&seen_by_host, &end->after)) return CUDA_ERROR_NOT_READY;
    return *milliseconds = (float)(end->threads_run - start->threads_run) / 1e6f, CUDA_SUCCESS;
}

static int run_launch(const launch *one, CUstream stream) {
    note_grid(one->function->name, (s64)one->blocks * one->threads);
    LOCKED;
    begin_operation(stream);
    threads_run += (u64)one->blocks * one->threads;
    enum { ENOUGH_THREADS = 4096, MANY_BYTES = 100000 * sizeof(f32) };
    bytes_read = 0;
    int result = run_grid(one->function->code, one->blocks, one->threads, one->parameters);
    counts.starved_launches += (u64)one->blocks * one->threads < ENOUGH_THREADS && bytes_read >= MANY_BYTES;
    return result;
}

static size_t size_of_launch(CUfunction function) { return sizeof(launch) + function->code->parameters * sizeof(u64); }

/* It copies the parameters' values. The limits are from the programming guide's table of compute capabilities. */
static int new_launch(const CUDA_KERNEL_NODE_PARAMS *node, launch **one) {
    CUfunction function = node->func;
    u32 blocks = node->gridDimX, threads = node->blockDimX;
    if (!function->code && !(function->code = translate(function->module, function->name)))
        return violate("%s could not be translated", function->name);
    const kernel *code = function->code;
    if (node->gridDimY != 1 || node->gridDimZ != 1 || node->blockDimY != 1 || node->blockDimZ != 1 ||
        node->sharedMemBytes || node->extra)
        return violate("a launch of a kind that is not simulated");
    if (!blocks || blocks > INT32_MAX || !threads || threads > 1024 || threads > code->most_threads)
        return violate("%s is launched with %u blocks of %u threads", function->name, blocks, threads);
    if (code->shared_bytes > MOST_SHARED || code->local_bytes > 512 << 10 || code->parameters * sizeof(u64) > 4096)
        return violate("%s needs too much shared memory, local memory or room for parameters", function->name);
    *one = malloc(size_of_launch(function));
    **one = (launch){function, blocks, threads};
    for (u32 i = 0; i < code->parameters; i++) memcpy(&(*one)->parameters[i], node->kernelParams[i], sizeof(u64));
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned dynamic_shared, CUstream stream, void **parameters,
                        void **extra) {
    NEEDS_CONTEXT;
    CUDA_KERNEL_NODE_PARAMS node = {function, blocks, grid_y, grid_z, threads, block_y, block_z, dynamic_shared, parameters, extra};
    launch *one = NULL;
    int result = new_launch(&node, &one);
    if (!result) counts.launches++, result = run_launch(one, stream);
    return free(one), result;
}

/* In any mode, a capture is invalidated when a thread synchronizes the context, which a library cannot prevent. */
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return violate("a capture, which another thread's cuCtxSynchronize would invalidate");
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    NEEDS_CONTEXT;
    LOCKED;
    if (flags || graph_count + 1 == MOST_GRAPHS) return violate("a graph that is not simulated");
    *graph = calloc(1, sizeof **graph);
    return graph_is_alive[(*graph)->serial = ++graph_count] = 1, CUDA_SUCCESS;
}

static CUgraphNode node_of(CUgraph graph, u32 place) { return (CUgraphNode)((u64)graph->serial << 32 | place); }

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *parameters) {
    NEEDS_CONTEXT;
    if (graph->count ? count != 1 || *dependencies != node_of(graph, graph->count - 1) : count)
        return violate("a node that does not depend on the one before, and so may run beside it");
    graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof *graph->nodes);
    int result = new_launch(parameters, &graph->nodes[graph->count]);
    if (!result) *node = node_of(graph, graph->count++);
    return result;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    NEEDS_CONTEXT;
    if (settings.memory <= counts.bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    CUgraph copy = malloc(sizeof *copy);
    *copy = (struct CUgraph_st){graph->serial, graph->count, malloc(graph->count * sizeof *graph->nodes)};
    for (u32 i = 0; i < graph->count; i++) {
        size_t size = size_of_launch(graph->nodes[i]->function);
        copy->nodes[i] = memcpy(malloc(size), graph->nodes[i], size);
    }
    return *executable = (CUgraphExec)copy, CUDA_SUCCESS;
}

/* The node is one of the graph that was instantiated, and "must not have been removed" from it. */
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *parameters) {
    NEEDS_CONTEXT;
    CUgraph copy = (CUgraph)executable;
    u32 place = (u32)(u64)node;
    if (place >= copy->count || node != node_of(copy, place) || !graph_is_alive[copy->serial])
        return violate("a node of another graph, or of one that is gone");
    launch *old = copy->nodes[place];
    int result = new_launch(parameters, &copy->nodes[place]);
    if (!result) free(old), counts.updated_nodes++;
    return result;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    NEEDS_CONTEXT;
    CUgraph copy = (CUgraph)executable;
    int result = 0;
    for (u32 i = 0; !result && i < copy->count; i++) result = run_launch(copy->nodes[i], stream);
    return counts.replays++, result;
}

static CUresult free_graph(CUgraph graph) {
    for (u32 i = 0; i < graph->count; i++) free(graph->nodes[i]);
    return free(graph->nodes), free(graph), CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return graph_is_alive[graph->serial] = 0, free_graph(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return free_graph((CUgraph)executable); }
