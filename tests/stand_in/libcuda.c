/* A stand-in for NVIDIA's driver. It includes the toolkit's cuda.h, so its functions have the real signatures.
 * Work is done at once, except that a copy to the host lands only when its stream is waited for. */
#include <cuda.h>
#include <pthread.h>

#include "machine.c"

/* Both are mirrored in driver.py. */
struct { s64 version, architecture, gpus, memory; } settings;
struct { s64 launches, replays, waits, uploaded, downloaded, allocations, bytes, modules, awaited_producers; } counts;

/* In driver.py: a module's number, or the negative of an error; and a module's kernel, or null. */
int (*load_module)(const void *image);
int (*has_kernel)(int module, const char *name);
const kernel *(*translate)(int module, const char *name);

struct CUfunc_st {
    int module;
    char name[128];
    const kernel *code;
};

typedef struct launch {
    struct launch *next;
    const kernel *code;
    u32 blocks, threads;
    u64 parameters[];
} launch;

typedef struct download {
    struct download *next;
    void *to;
    size_t size;
    u8 bytes[];
} download;

struct CUgraph_st { launch *first, **end; };
struct CUstream_st { CUgraph capture; download *downloads; };
struct CUevent_st { int is_on_legacy_stream; };

static _Thread_local int context_depth;
static pthread_mutex_t machine = PTHREAD_MUTEX_INITIALIZER;

#define NEEDS_CONTEXT if (!context_depth) return violate("%s without a context", __func__), CUDA_ERROR_INVALID_CONTEXT
#define NOT_CAPTURING(stream) if (stream && stream->capture) return violate("%s during a capture", __func__)

int has_context(void) { return context_depth; }

CUresult cuDriverGetVersion(int *version) { return *version = (int)settings.version, CUDA_SUCCESS; }
CUresult cuInit(unsigned flags) { return flags ? violate("cuInit's flags") : settings.gpus ? 0 : CUDA_ERROR_NO_DEVICE; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = *violation ? violation : "refused", 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)&machine, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return context ? (context_depth++, 0) : violate("a null context"); }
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

CUresult cuMemFree(CUdeviceptr address) {
    NEEDS_CONTEXT;
    u64 number = (address - GLOBAL_BASE) >> ALLOCATION_BITS;
    if (!global_bytes(address, 1) || address != GLOBAL_BASE + (number << ALLOCATION_BITS)) return violate("a bad free");
    pthread_mutex_lock(&machine);
    free(allocations[number].bytes);
    allocations[number].bytes = NULL;
    counts.bytes -= (s64)allocations[number].size;
    pthread_mutex_unlock(&machine);
    return CUDA_SUCCESS;
}

#define SPAN(name, address) \
    NEEDS_CONTEXT; \
    NOT_CAPTURING(stream); \
    u8 *name = global_bytes(address, size); \
    if (!name) return violate("%s is out of bounds", __func__)

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    SPAN(bytes, to);
    return memset(bytes, value, size), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    SPAN(bytes, to);
    return counts.uploaded += (s64)size, memcpy(bytes, from, size), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    SPAN(destination, to);
    u8 *source = global_bytes(from, size);
    if (!source) return violate("%s is out of bounds", __func__);
    return memcpy(destination, source, size), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    SPAN(bytes, from);
    counts.downloaded += (s64)size;
    if (!stream) return memcpy(to, bytes, size), CUDA_SUCCESS;
    download *pending = malloc(sizeof *pending + size);
    *pending = (download){stream->downloads, memset(to, 0xff, size), size};
    memcpy(pending->bytes, bytes, size);
    return stream->downloads = pending, CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_CONTEXT;
    if (flags != CU_STREAM_NON_BLOCKING) return violate("a blocking stream, whose capture would stall others");
    return *stream = calloc(1, sizeof **stream), CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_CONTEXT;
    NOT_CAPTURING(stream);
    for (download *pending; stream && (pending = stream->downloads); free(pending)) {
        memcpy(pending->to, pending->bytes, pending->size);
        stream->downloads = pending->next;
    }
    return counts.waits++, CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return stream->downloads ? violate("a lost copy") : (free(stream), 0); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { NEEDS_CONTEXT; return *event = calloc(1, sizeof **event), 0; }
CUresult cuEventDestroy(CUevent event) { return free(event), CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return event->is_on_legacy_stream = stream == CU_STREAM_LEGACY, 0; }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    return counts.awaited_producers += event->is_on_legacy_stream, CUDA_SUCCESS;
}

static int run_launch(const launch *one) {
    pthread_mutex_lock(&machine);
    int result = run_grid(one->code, one->blocks, one->threads, one->parameters);
    pthread_mutex_unlock(&machine);
    return result;
}

/* The limits are those of the programming guide's table of compute capabilities, from 7.5 on. */
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned dynamic_shared, CUstream stream, void **parameters,
                        void **extra) {
    NEEDS_CONTEXT;
    if (!function->code && !(function->code = translate(function->module, function->name)))
        return violate("%s could not be translated", function->name);
    const kernel *code = function->code;
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || dynamic_shared || extra)
        return violate("a launch of a kind that is not simulated");
    if (!blocks || blocks > INT32_MAX || !threads || threads > 1024 || threads > code->most_threads)
        return violate("%s is launched with %u blocks of %u threads", function->name, blocks, threads);
    if (code->shared_bytes > MOST_SHARED || code->local_bytes > 512 << 10 || code->parameters * sizeof(u64) > 4096)
        return violate("%s needs too much shared memory, local memory or room for parameters", function->name);
    launch *one = malloc(sizeof *one + code->parameters * sizeof(u64));
    *one = (launch){NULL, code, blocks, threads};
    for (u32 i = 0; i < code->parameters; i++) memcpy(&one->parameters[i], parameters[i], sizeof(u64));
    if (stream->capture) return *stream->capture->end = one, stream->capture->end = &one->next, CUDA_SUCCESS;
    counts.launches++;
    int result = run_launch(one);
    return free(one), result;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    NOT_CAPTURING(stream);
    if (mode != CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) return violate("a capture that other threads could break");
    stream->capture = calloc(1, sizeof *stream->capture);
    return stream->capture->end = &stream->capture->first, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    if (!stream->capture) return violate("the end of no capture");
    return *graph = stream->capture, stream->capture = NULL, CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *replayable, CUgraph graph, unsigned long long flags) {
    CUgraph copy = malloc(sizeof *copy);
    copy->first = graph->first, graph->first = NULL;
    return *replayable = (CUgraphExec)copy, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec replayable, CUstream stream) {
    NEEDS_CONTEXT;
    int result = 0;
    for (launch *one = ((CUgraph)replayable)->first; one && !result; one = one->next) result = run_launch(one);
    return counts.replays++, result;
}

CUresult cuGraphDestroy(CUgraph graph) {
    for (launch *one; (one = graph->first); free(one)) graph->first = one->next;
    return free(graph), CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec replayable) { return cuGraphDestroy((CUgraph)replayable); }
