/* Opens NVIDIA's driver, and puts its refusals into words. */
#include "gpu_driver.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#if defined(KILN_NO_GPU) || defined(__arm__) /* A static program cannot open a library. */
#define DRIVER_FILE "support for which is left out of this runtime"
static void *open_driver_file(void) { return NULL; }
static void *driver_symbol(void *library, const char *name) { return (void)name, library; }
#elif defined(_WIN32)
#include <windows.h>
#define DRIVER_FILE "nvcuda.dll"
static void *open_driver_file(void) { return LoadLibraryExA(DRIVER_FILE, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32); }
static void *driver_symbol(void *library, const char *name) { return (void *)(uintptr_t)GetProcAddress(library, name); }
#else
#include <dlfcn.h>
#define DRIVER_FILE "libcuda.so.1"
static void *open_driver_file(void) { return dlopen(DRIVER_FILE, RTLD_NOW); }
static void *driver_symbol(void *library, const char *name) { return dlsym(library, name); }
#endif

kiln_driver kiln_cuda;

bool kiln_gpu_fail(kiln_call *call, kiln_status status, const char *format, ...) {
    kiln_error error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    kiln_fail(call, status, KILN_WORD(error.message), 0, 0, 0, 0);
    return false;
}

bool kiln_driver_did(kiln_call *call, int result, const char *action) {
    if (!result) return true;
    if (result == CU_OUT_OF_MEMORY)
        return kiln_gpu_fail(call, KILN_OUT_OF_MEMORY, "out of GPU memory: the GPU could not %s; free some", action);
    if (result == CU_NOT_INITIALIZED)
        return kiln_gpu_fail(call, KILN_SYSTEM_ERROR,
                             "the GPU could not %s: CUDA does not work after a fork from a process that has used it; "
                             "start workers with 'spawn', or before the GPU is first used", action);
    const char *reason = NULL;
    if (kiln_cuda.cuGetErrorString(result, &reason) || !reason) reason = "unknown error";
    return kiln_gpu_fail(call, KILN_SYSTEM_ERROR, "the GPU could not %s: %s (CUDA error %d)", action, reason, result);
}

bool kiln_driver_too_old(kiln_call *call, int version, bool for_ptx) {
    return kiln_gpu_fail(call, KILN_SYSTEM_ERROR,
                         "the NVIDIA driver supports CUDA %d.%d, but the model needs CUDA %d.%d; update the driver%s",
                         kiln_cuda.version / 1000, kiln_cuda.version % 1000 / 10, version / 1000, version % 1000 / 10,
                         for_ptx ? ", or name this GPU's architecture in the target" : "");
}

static bool find_in_driver(kiln_call *call, void *library, const char *name, void *function) {
    void *found = driver_symbol(library, name);
    memcpy(function, &found, sizeof found);
    return found || kiln_gpu_fail(call, KILN_SYSTEM_ERROR, "the NVIDIA driver lacks %s; update or reinstall it", name);
}

static bool lacks_gpu(kiln_call *call, const char *what, const char *remedy) {
    return kiln_gpu_fail(call, KILN_SYSTEM_ERROR,
                         "the model is compiled for CUDA, but %s; %s, or compile the model for 'host'", what, remedy);
}

static bool open_first_gpu(kiln_call *call) {
    enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
    int device, major, minor, result = kiln_cuda.cuInit(0);
    if (result == CU_STUB_LIBRARY) return lacks_gpu(call, DRIVER_FILE " is only a stub", "install the NVIDIA driver");
    if (result == CU_NO_DEVICE) return lacks_gpu(call, "the driver finds no GPU", "check CUDA_VISIBLE_DEVICES");
    if (!result) result = kiln_cuda.cuDeviceGet(&device, 0);
    if (!result) result = kiln_cuda.cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, device);
    if (!result) result = kiln_cuda.cuDeviceGetAttribute(&minor, CAPABILITY_MINOR, device);
    if (!result) kiln_cuda.architecture = 10 * major + minor;
    /* It is kept for the life of the process, like the library. */
    if (!result && !kiln_cuda.context) result = kiln_cuda.cuDevicePrimaryCtxRetain(&kiln_cuda.context, device);
    return kiln_driver_did(call, result, "start");
}

bool kiln_driver_open(kiln_call *call, int version) {
    static void *library;
    if (!library && !(library = open_driver_file()))
        return lacks_gpu(call, "there is no NVIDIA driver (" DRIVER_FILE ")", "install one");
    /* The version comes first, since an old driver also lacks functions. */
    int (*get_version)(int *);
    if (!find_in_driver(call, library, "cuDriverGetVersion", &get_version)) return false;
    if (!get_version(&kiln_cuda.version) && kiln_cuda.version < version)
        return kiln_driver_too_old(call, version, false);
#define KILN_FIND(name, ...) \
    if (!kiln_cuda.name && !find_in_driver(call, library, #name, &kiln_cuda.name)) return false;
    KILN_DRIVER_FUNCTIONS(KILN_FIND)
#undef KILN_FIND
    return open_first_gpu(call);
}
