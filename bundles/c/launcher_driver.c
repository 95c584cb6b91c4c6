/* The CUDA driver, found at run time, so that neither compiling nor linking needs a CUDA toolkit. */

/* Values from cuda.h. */
enum {
    DEVICE_SM_COUNT = 16,
    DEVICE_L2_BYTES = 38,
    DEVICE_MAJOR = 75,
    DEVICE_MINOR = 76,
    DEVICE_SHARED_BYTES = 97,
    FUNCTION_SHARED_BYTES = 8,
    FUNCTION_ALLOWS_LARGE_CLUSTERS = 14,
    LAUNCH_CLUSTER = 4,
    LAUNCH_OVERLAPS = 6,
    PROMOTE_128_BYTES = 2
};

struct launch_attribute {
    int id;
    union {
        unsigned words[16];
        void *aligned;
    } value;
};

struct launch_config {
    unsigned grid[3], block[3], shared_bytes;
    struct CUstream_st *stream;
    struct launch_attribute *attributes;
    unsigned attribute_count;
};

struct tensor_map {
    uint64_t words[16];
} __attribute__((aligned(128)));

struct driver {
    void *library;
    int (*error_name)(int, const char **);
    int (*current_context)(void **);
    int (*push_context)(void *);
    int (*pop_context)(void **);
    int (*context_device)(int *);
    int (*device_name)(char *, int, int);
    int (*device_attribute)(int *, int, int);
    int (*load_module)(void **, const void *);
    int (*unload_module)(void *);
    int (*get_function)(void **, void *, const char *);
    int (*set_attribute)(void *, int, int);
    int (*count_clusters)(int *, void *, const struct launch_config *);
    int (*encode_map)(struct tensor_map *, int, uint32_t, void *, const uint64_t *, const uint64_t *,
                      const uint32_t *, const uint32_t *, int, int, int, int);
    int (*fill)(uint64_t, unsigned, size_t, struct CUstream_st *);
    int (*launch)(const struct launch_config *, void *, void **, void **);
};

/* The library is never closed: the program's other users of CUDA may rely on it. */
static attnc_status open_driver(struct driver *driver, attnc_error *error) {
    const struct {
        const char *name;
        void *pointer;
    } symbols[] = {
        {"cuGetErrorName", &driver->error_name},
        {"cuCtxGetCurrent", &driver->current_context},
        {"cuCtxPushCurrent_v2", &driver->push_context},
        {"cuCtxPopCurrent_v2", &driver->pop_context},
        {"cuCtxGetDevice", &driver->context_device},
        {"cuDeviceGetName", &driver->device_name},
        {"cuDeviceGetAttribute", &driver->device_attribute},
        {"cuModuleLoadData", &driver->load_module},
        {"cuModuleUnload", &driver->unload_module},
        {"cuModuleGetFunction", &driver->get_function},
        {"cuFuncSetAttribute", &driver->set_attribute},
        {"cuOccupancyMaxActiveClusters", &driver->count_clusters},
        {"cuTensorMapEncodeTiled", &driver->encode_map},
        {"cuMemsetD32Async", &driver->fill},
        {"cuLaunchKernelEx", &driver->launch},
    };
    driver->library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver->library) {
        report(error, "the CUDA driver cannot be loaded (%s); install NVIDIA's driver", dlerror());
        return ATTNC_DRIVER_ERROR;
    }
    for (int i = 0; i < COUNT(symbols); i++) {
        void *function = dlsym(driver->library, symbols[i].name);
        if (!function) {
            report(error, "the CUDA driver has no %s; update it to one for CUDA 13", symbols[i].name);
            return ATTNC_DRIVER_ERROR;
        }
        memcpy(symbols[i].pointer, &function, sizeof function);
    }
    return ATTNC_OK;
}

static attnc_status check(const struct driver *driver, int result, const char *doing, attnc_error *error) {
    const char *name = NULL;
    if (!result) return ATTNC_OK;
    driver->error_name(result, &name);
    report(error, "CUDA returned %s (%d) while %s", name ? name : "an error", result, doing);
    return ATTNC_DRIVER_ERROR;
}
