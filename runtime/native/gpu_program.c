/* Puts a model's code and weights on the GPU, once for all of its contexts. */
#include <stdlib.h>

#include "gpu.h"

static atomic_flag programs_lock = ATOMIC_FLAG_INIT;
static kiln_gpu_program *programs;

/* Only the first run of a context takes it, so contention is rare. */
static void lock_programs(void) {
    while (atomic_flag_test_and_set(&programs_lock)) kiln_yield();
}

/* Machine code serves one generation of GPUs; PTX serves every later one too, but only a driver as new as itself. */
static bool suits_gpu(const kiln_gpu_image *image) {
    enum { ORIN = 87 }; /* Machine code is compatible among desktop GPUs only, so not to or from a Jetson. */
    int own = kiln_cuda.architecture;
    if (image->is_ptx) return image->architecture <= own;
    if (own == ORIN || image->architecture == ORIN) return image->architecture == own;
    return image->architecture <= own && image->architecture / 10 == own / 10;
}

static const kiln_gpu_image *choose_gpu_image(kiln_call *call, const kiln_gpu_package *package) {
    const kiln_gpu_image *images = kiln_gpu_part(package, package->images), *end = images + package->image_count;
    enum { OLDEST_DRIVER = 12000 };
    if (!kiln_driver_open(call, OLDEST_DRIVER)) return NULL;
    const kiln_gpu_image *too_new = NULL;
    for (const kiln_gpu_image *image = images; image < end; image++) {
        if (!suits_gpu(image)) continue;
        if (image->driver_version <= kiln_cuda.version) return image;
        too_new = image;
    }
    if (too_new) return kiln_driver_too_old(call, (int)too_new->driver_version, too_new->is_ptx), NULL;
    enum { OLDEST_TARGET = 75 };
    int own = kiln_cuda.architecture, needed = (int)end[-1].architecture;
    const char *remedy = own < OLDEST_TARGET ? "use a newer GPU, or compile for 'host'" : "compile it for this GPU";
    kiln_gpu_fail(call, KILN_SYSTEM_ERROR, "the GPU is sm_%d, but the model needs sm_%d or newer; %s", own, needed,
                  remedy);
    return NULL;
}

static bool load_kernels(kiln_call *call, kiln_gpu_program *program, const kiln_gpu_image *image) {
    const kiln_gpu_package *package = program->package;
    const kiln_gpu_kernel *kernels = kiln_gpu_part(package, package->kernels);
    int result = kiln_cuda.cuModuleLoadData(&program->module, kiln_gpu_part(package, image->bytes));
    for (int64_t i = 0; !result && i < package->kernel_count; i++)
        result = kiln_cuda.cuModuleGetFunction(&program->functions[i], program->module,
                                               kiln_gpu_part(package, kernels[i].name));
    return kiln_driver_did(call, result, "load the model's kernels");
}

static bool load_weights(kiln_call *call, kiln_gpu_program *program) {
    int64_t bytes = program->package->weight_bytes;
    if (!bytes) return true;
    int result = kiln_cuda.cuMemAlloc_v2(&program->weights, (size_t)bytes);
    if (result == CU_OUT_OF_MEMORY) {
        kiln_gpu_trim_outputs();
        result = kiln_cuda.cuMemAlloc_v2(&program->weights, (size_t)bytes);
    }
    if (result == CU_OUT_OF_MEMORY)
        return kiln_gpu_fail(call, KILN_OUT_OF_MEMORY,
                             "out of GPU memory: the weights need %lld bytes; free some, or use a larger GPU",
                             (long long)bytes);
    const void *weights = kiln_gpu_part(program->package, -bytes);
    if (!result) result = kiln_cuda.cuMemcpyHtoDAsync_v2(program->weights, weights, (size_t)bytes, NULL);
    if (!result) result = kiln_cuda.cuStreamSynchronize(NULL);
    return kiln_driver_did(call, result, "take the weights");
}

static void unload_program(kiln_gpu_program *program) {
    if (program->module) kiln_cuda.cuModuleUnload(program->module);
    if (program->weights) kiln_cuda.cuMemFree_v2(program->weights);
    free(program);
}

static bool enter_driver(kiln_call *call) {
    return kiln_driver_did(call, kiln_cuda.cuCtxPushCurrent_v2(kiln_cuda.context), "start");
}

static kiln_gpu_program *load_program(kiln_call *call, const kiln_gpu_package *package) {
    const kiln_gpu_image *image = choose_gpu_image(call, package);
    if (!image || !enter_driver(call)) return NULL;
    kiln_gpu_program *program = calloc(1, sizeof *program + (size_t)package->kernel_count * sizeof(cu_handle));
    if (program) {
        *program = (kiln_gpu_program){.next = programs, .package = package, .architecture = (int)image->architecture};
        if (load_kernels(call, program, image) && load_weights(call, program)) return programs = program;
        unload_program(program);
    } else {
        kiln_gpu_fail(call, KILN_OUT_OF_MEMORY, "out of memory");
    }
    kiln_cuda.cuCtxPopCurrent_v2(&(cu_handle){0});
    return NULL;
}

kiln_gpu_program *kiln_gpu_acquire(kiln_call *call, const kiln_gpu_package *package) {
    lock_programs();
    kiln_gpu_program *program = programs;
    while (program && program->package != package) program = program->next;
    if (!program) program = load_program(call, package);
    else if (!enter_driver(call)) program = NULL;
    if (program) program->users++;
    atomic_flag_clear(&programs_lock);
    return program;
}

void kiln_gpu_release(kiln_gpu_program *program) {
    lock_programs();
    bool is_last = !--program->users;
    kiln_gpu_program **link = &programs;
    while (*link != program) link = &(*link)->next;
    if (is_last) *link = program->next;
    atomic_flag_clear(&programs_lock);
    if (is_last) unload_program(program);
}
