/* A stand-in for libcuda.so.1, beneath both the C launcher and the real cuda-python. It is compiled against
 * NVIDIA's cuda.h, so it holds the launcher to the real symbols, constants and layouts. fake_gpu.py sets its
 * hooks. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct gpu {
    int major, minor, sm_count, l2_bytes, shared_bytes;
} gpus[16] = {{9, 0, 132, 50 << 20, 232448}};
int loaded_modules, failure_of_load, first_gpu;
int lone_sms; /* which can join no cluster */
int (*on_launch)(const void *image, const char *function, const unsigned *sizes, void *stream,
                 void **parameters);
void (*on_fill)(CUdeviceptr address, unsigned word, size_t count, void *stream);
void (*on_allocate)(CUdeviceptr address, size_t bytes);

struct CUmod_st {
    const void *image;
    CUcontext context;
};
struct CUfunc_st {
    CUmodule module;
    char *name;
    int shared_bytes;
};

static __thread CUcontext contexts[8];
static __thread int depth;

static CUcontext current(void) { return contexts[depth]; }
static CUcontext context_of(CUdevice device) { return (CUcontext)(size_t)(100 + device); }

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}
CUresult cuGetErrorName(CUresult result, const char **name) {
    *name = "CUDA_ERROR_FAKE";
    return 0;
}
CUresult cuDeviceGet(CUdevice *device, int number) {
    *device = first_gpu + number;
    return 0;
}
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    strcpy(name, "Fake GPU");
    return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = context_of(device);
    return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = current();
    return 0;
}
CUresult cuCtxSetCurrent(CUcontext context) {
    contexts[depth] = context;
    return 0;
}
CUresult cuCtxPushCurrent(CUcontext context) {
    contexts[++depth] = context;
    return 0;
}
CUresult cuCtxPopCurrent(CUcontext *context) {
    *context = contexts[depth--];
    return 0;
}
CUresult cuCtxGetDevice(CUdevice *device) {
    *device = (int)(size_t)current() - 100;
    return 0;
}
CUresult cuCtxSynchronize(void) { return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return 0; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    *stream = (CUstream)77;
    return 0;
}
CUresult cuStreamSynchronize(CUstream stream) { return 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = 0;
    return 0;
}
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t n) {
    memcpy((void *)to, (void *)from, n);
    return 0;
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t n) {
    memcpy((void *)to, from, n);
    return 0;
}
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t n) {
    memcpy(to, (void *)from, n);
    return 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpus[device].major; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpus[device].minor; return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpus[device].sm_count; return 0;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = gpus[device].l2_bytes; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = gpus[device].shared_bytes; return 0;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    *address = (CUdeviceptr)memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xFF, bytes);
    if (on_allocate) on_allocate(*address, bytes);
    return 0;
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned word, size_t count, CUstream stream) {
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
    if (on_fill) on_fill(address, word, count, stream);
    return 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
    if (failure_of_load && !--failure_of_load) return CUDA_ERROR_INVALID_IMAGE;
    *module = malloc(sizeof **module);
    **module = (struct CUmod_st){image, current()};
    loaded_modules++;
    return 0;
}

CUresult cuModuleUnload(CUmodule module) {
    if (module->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
    loaded_modules--;
    return 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = malloc(sizeof **function);
    **function = (struct CUfunc_st){module, strdup(name), 48 << 10};
    return 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return 0;
    if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
    if (value > gpus[(size_t)function->module->context - 100].shared_bytes) return CUDA_ERROR_INVALID_VALUE;
    function->shared_bytes = value;
    return 0;
}

CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *c) {
    if (function->module->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
    if (c->numAttrs != 1 || c->attrs->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION || !c->blockDimX ||
        c->gridDimX % c->attrs->value.clusterDim.x || c->sharedMemBytes != (unsigned)function->shared_bytes)
        return CUDA_ERROR_INVALID_VALUE;
    *count = (gpus[(size_t)current() - 100].sm_count - lone_sms) / c->attrs->value.clusterDim.x;
    return 0;
}

/* The map is its arguments, in the layout of fake_gpu.MAP. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *dims, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
    struct {
        void *address;
        cuuint64_t mode, dims[5], strides[4];
        cuuint32_t box[5];
        char rest[20];
    } map = {address, -1};
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
    if ((size_t)out % 64 || (size_t)address % 16 || !address) return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < rank; i++) {
        map.dims[i] = dims[i];
        map.box[i] = box[i];
        if (i) map.strides[i - 1] = strides[i - 1];
        if (!dims[i] || steps[i] != 1 || (i && strides[i - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
    }
    memcpy(map.rest, (char[]){rank, type, swizzle, interleave, promotion, fill}, 6);
    memcpy(out, &map, sizeof *out);
    return 0;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
    if ((size_t)map % 64 || (size_t)address % 16 || !address) return CUDA_ERROR_INVALID_VALUE;
    memcpy(map, &address, sizeof address);
    return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    unsigned sizes[11] = {c->gridDimX,
                          c->gridDimY,
                          c->gridDimZ,
                          c->blockDimX,
                          c->blockDimY,
                          c->blockDimZ,
                          c->sharedMemBytes,
                          1,
                          1,
                          1,
                          0};
    if (function->module->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
    if (extra || c->sharedMemBytes > (unsigned)function->shared_bytes) return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < c->numAttrs; i++) {
        const CUlaunchAttribute *each = &c->attrs[i];
        if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            memcpy(sizes + 7, &each->value.clusterDim, 3 * sizeof *sizes);
        else if (each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            sizes[10] = each->value.programmaticStreamSerializationAllowed;
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    return on_launch ? on_launch(function->module->image, function->name, sizes, c->hStream, parameters) : 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                        unsigned tz, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
    return cuLaunchKernelEx(&(CUlaunchConfig){x, y, z, tx, ty, tz, shared_bytes, stream}, function,
                            parameters, extra);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    char versioned[200];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *function = dlsym(self, versioned) ?: dlsym(self, name);
    if (status) *status = *function ? 0 : 1;
    return 0;
}
