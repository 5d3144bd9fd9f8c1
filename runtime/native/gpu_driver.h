/* The part of NVIDIA's driver API that the runtime uses. It is opened at run time, so building needs no CUDA. */
#ifndef KILN_GPU_DRIVER_H
#define KILN_GPU_DRIVER_H

#include "internal.h"

KILN_BEGIN_INTERNAL

typedef unsigned long long cu_address;
typedef struct cu_object *cu_handle; /* A context, module, function, stream, event, graph or node. */

/* CUDA_KERNEL_NODE_PARAMS_v2. */
typedef struct cu_kernel_node {
    cu_handle function;
    unsigned blocks[3], threads[3], dynamic_shared_bytes;
    void **arguments, **extra;
    cu_handle kernel, context; /* Read only where there is no function. */
} cu_kernel_node;

enum { CU_OUT_OF_MEMORY = 2, CU_NOT_INITIALIZED = 3, CU_STUB_LIBRARY = 34, CU_NO_DEVICE = 100 };

/* Each is named as the library exports it, and returns a CUresult. */
#define KILN_DRIVER_FUNCTIONS(F) \
    F(cuInit, unsigned) \
    F(cuGetErrorString, int, const char **) \
    F(cuDeviceGet, int *, int) \
    F(cuDeviceGetAttribute, int *, int, int) \
    F(cuDevicePrimaryCtxRetain, cu_handle *, int) \
    F(cuCtxPushCurrent_v2, cu_handle) \
    F(cuCtxPopCurrent_v2, cu_handle *) \
    F(cuCtxSynchronize, void) \
    F(cuModuleLoadData, cu_handle *, const void *) \
    F(cuModuleGetFunction, cu_handle *, cu_handle, const char *) \
    F(cuModuleUnload, cu_handle) \
    F(cuMemAlloc_v2, cu_address *, size_t) \
    F(cuMemFree_v2, cu_address) \
    F(cuMemsetD8Async, cu_address, unsigned char, size_t, cu_handle) \
    F(cuMemcpyHtoDAsync_v2, cu_address, const void *, size_t, cu_handle) \
    F(cuMemcpyDtoHAsync_v2, void *, cu_address, size_t, cu_handle) \
    F(cuMemcpyDtoDAsync_v2, cu_address, cu_address, size_t, cu_handle) \
    F(cuStreamCreate, cu_handle *, unsigned) \
    F(cuStreamSynchronize, cu_handle) \
    F(cuStreamWaitEvent, cu_handle, cu_handle, unsigned) \
    F(cuStreamDestroy_v2, cu_handle) \
    F(cuEventCreate, cu_handle *, unsigned) \
    F(cuEventRecord, cu_handle, cu_handle) \
    F(cuEventElapsedTime, float *, cu_handle, cu_handle) \
    F(cuEventDestroy_v2, cu_handle) \
    F(cuLaunchKernel, cu_handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, cu_handle, \
      void **, void **) \
    F(cuGraphCreate, cu_handle *, unsigned) \
    F(cuGraphAddKernelNode_v2, cu_handle *, cu_handle, const cu_handle *, size_t, const cu_kernel_node *) \
    F(cuGraphExecKernelNodeSetParams_v2, cu_handle, cu_handle, const cu_kernel_node *) \
    F(cuGraphInstantiateWithFlags, cu_handle *, cu_handle, unsigned long long) \
    F(cuGraphLaunch, cu_handle, cu_handle) \
    F(cuGraphDestroy, cu_handle) \
    F(cuGraphExecDestroy, cu_handle)

typedef struct kiln_driver {
#define KILN_DECLARE(name, ...) int (*name)(__VA_ARGS__);
    KILN_DRIVER_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE
    cu_handle context; /* The first GPU's primary one, which PyTorch and CuPy use too. */
    int version;       /* 12090 for CUDA 12.9. */
    int architecture;  /* 86 for sm_86. */
} kiln_driver;

extern kiln_driver kiln_cuda;

/* Those that return a bool have failed the run when it is false. */

/* Fills `kiln_cuda`, for a model that needs `version`. The caller holds the lock on the loaded programs. */
bool kiln_driver_open(kiln_call *call, int version);
bool kiln_driver_too_old(kiln_call *call, int version, bool for_ptx);
/* `action` completes "the GPU could not". */
bool kiln_driver_did(kiln_call *call, int result, const char *action);
bool kiln_gpu_fail(kiln_call *call, kiln_status status, const char *format, ...) __attribute__((format(printf, 3, 4)));

KILN_END_INTERNAL
#endif
