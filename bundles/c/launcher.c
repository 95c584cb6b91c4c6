/* The bundle's functions. A call keeps all its state on the stack, so threads share nothing that changes. */

#define WORKSPACE_ALIGNMENT 256
#define CONSTANT_BYTES 8
#define SOME_ADDRESS ((uint64_t)1 << 40)
#define LARGEST_PORTABLE_CLUSTER 8
/* Bit 85 of a Blackwell tensor map, which the driver sets if the sizes look large. TMA then reads anywhere in
 * the 128 KiB after the map's address for rows that are out of bounds, whatever the allocation's size. */
#define SPREADS_OUT_OF_BOUNDS_READS ((uint64_t)1 << 21)

struct attnc_NAME_kernel {
    struct driver driver;
    void *context;
    int major, minor, sm_count, l2_bytes, shared_bytes;
    char gpu[128];
    const struct target *target;
    void *modules[MOST_ENTRIES];
    void *functions[MOST_ENTRIES][MOST_LAUNCHES];
    int sm_counts[MOST_ENTRIES]; /* the SMs that each entry's clusters can fill at once */
};

/* A call, with all that follows from its shapes. */
struct prepared {
    struct binding binding;
    int has_work, entry;
    uint64_t plan_bytes, workspace_bytes;
};

struct packed {
    unsigned grids[MOST_LAUNCHES][3];
    void **parameters[MOST_LAUNCHES]; /* NULL for a launch with nothing to do */
    int parameter_count, map_count;
    void *pointers[MOST_PARAMETERS];
    uint64_t scalars[MOST_PARAMETERS];
    struct tensor_map maps[MOST_MAPS];
};

static attnc_status find_gpu(attnc_NAME_kernel *kernel, attnc_error *error) {
    const struct driver *driver = &kernel->driver;
    const char *doing = "asking about the GPU";
    const int attributes[] = {DEVICE_MAJOR, DEVICE_MINOR, DEVICE_SM_COUNT, DEVICE_L2_BYTES,
                              DEVICE_SHARED_BYTES};
    int *values[] = {&kernel->major, &kernel->minor, &kernel->sm_count, &kernel->l2_bytes,
                     &kernel->shared_bytes};
    int device;
    if (driver->current_context(&kernel->context) || !kernel->context) {
        report(error, "this thread has no CUDA context; call cudaSetDevice or cuCtxSetCurrent first");
        return ATTNC_DRIVER_ERROR;
    }
    TRY(check(driver, driver->context_device(&device), doing, error));
    TRY(check(driver, driver->device_name(kernel->gpu, (int)sizeof kernel->gpu - 1, device), doing, error));
    for (int i = 0; i < COUNT(attributes); i++)
        TRY(check(driver, driver->device_attribute(values[i], attributes[i], device), doing, error));
    for (int i = 0; i < bundle.target_count; i++) {
        const struct target *target = &bundle.targets[i];
        int newer =
            kernel->major != target->major ? kernel->major - target->major : kernel->minor - target->minor;
        if (newer == 0 || (newer > 0 && target->is_portable)) {
            kernel->target = target;
            return ATTNC_OK;
        }
    }
    report(error,
           "this bundle is for %s, and the GPU is a %s of compute capability %d.%d; build for its target",
           bundle.target_names, kernel->gpu, kernel->major, kernel->minor);
    return ATTNC_WRONG_GPU;
}

/* A cluster's SMs must lie in one GPC, so some SMs may be left over. */
static attnc_status fit_clusters(const struct driver *driver, const struct launch *launch, void *function,
                                 int *sm_count, attnc_error *error) {
    const unsigned ctas = (unsigned)launch->cluster;
    struct launch_attribute cluster = {LAUNCH_CLUSTER, {{ctas, 1, 1}}};
    const struct launch_config config = {
        {ctas, 1, 1}, {(unsigned)launch->threads, 1, 1}, (unsigned)launch->shared_bytes, NULL, &cluster, 1};
    int count;
    TRY(check(driver, driver->count_clusters(&count, function, &config), "asking how many clusters fit",
              error));
    if (count * launch->cluster < *sm_count) *sm_count = count * launch->cluster;
    return ATTNC_OK;
}

static attnc_status load_entry(attnc_NAME_kernel *kernel, int number, attnc_error *error) {
    const struct driver *driver = &kernel->driver;
    const struct entry *entry = &kernel->target->entries[number];
    const char *doing = "loading the GPU code, which needs a driver for CUDA 13";
    int is_native = kernel->major == kernel->target->major && kernel->minor == kernel->target->minor;
    void *module;
    TRY(check(driver, driver->load_module(&module, is_native ? entry->cubin : entry->ptx), doing, error));
    kernel->modules[number] = module;
    kernel->sm_counts[number] = kernel->sm_count;
    for (int i = 0; i < entry->launch_count; i++) {
        const struct launch *launch = &entry->launches[i];
        void **function = &kernel->functions[number][i];
        TRY(check(driver, driver->get_function(function, module, launch->function), doing, error));
        if (launch->shared_bytes > kernel->shared_bytes)
            continue; /* only the calls that need it are refused */
        if (launch->shared_bytes)
            TRY(check(driver, driver->set_attribute(*function, FUNCTION_SHARED_BYTES, launch->shared_bytes),
                      "asking for shared memory", error));
        if (launch->cluster > LARGEST_PORTABLE_CLUSTER)
            TRY(check(driver, driver->set_attribute(*function, FUNCTION_ALLOWS_LARGE_CLUSTERS, 1),
                      "asking for a large cluster", error));
        if (launch->cluster > 1)
            TRY(fit_clusters(driver, launch, *function, &kernel->sm_counts[number], error));
    }
    return ATTNC_OK;
}

/* Makes the kernel's context the thread's current one, and says whether `leave` must undo that. */
static attnc_status enter(const attnc_NAME_kernel *kernel, int *switched, attnc_error *error) {
    const struct driver *driver = &kernel->driver;
    void *current = NULL;
    *switched = driver->current_context(&current) || current != kernel->context;
    return check(driver, *switched ? driver->push_context(kernel->context) : 0, "switching contexts", error);
}

static void leave(const attnc_NAME_kernel *kernel, int switched) {
    void *popped;
    if (switched) kernel->driver.pop_context(&popped);
}

static attnc_status prepare(const attnc_NAME_kernel *kernel, struct request request, struct prepared *p,
                            attnc_error *error) {
    const struct target *target;
    const struct entry *entry;
    struct binding *b = &p->binding;
    struct evaluation *e = &b->evaluation;
    uint64_t flags = 0;
    if (!kernel) return REFUSE(error, "kernel is NULL");
    TRY(bind_call(b, request, error));
    p->workspace_bytes = 0;
    p->has_work = is_true(e->names[NAME_HAS_WORK].value);
    if (!p->has_work) return ATTNC_OK;
    bind_name(e, NAME_SM_COUNT, of_integer(kernel->sm_count));
    bind_name(e, NAME_L2_BYTES, of_integer(kernel->l2_bytes));
    e->names[NAME_WORKSPACE].is_array = 1;

    target = kernel->target;
    start_evaluation(e, SOME_ADDRESS);
    for (int i = 0; i < target->rules[request.direction].count; i++)
        flags |= (uint64_t)is_true(evaluate(e, target->rules[request.direction].formulas[i])) << i;
    for (p->entry = 0; p->entry < target->entry_count; p->entry++)
        if (target->entries[p->entry].direction == request.direction && target->entries[p->entry].flags == flags)
            break;
    if (p->entry == target->entry_count)
        return REFUSE(error, "this bundle has no entry for the call; build it again, for ragged keys with ragged=True");
    entry = &target->entries[p->entry];
    if (kernel->sm_counts[p->entry] < 1) {
        report(error,
               "this call needs clusters of CTAs, and none fits on the %s; build with ctas=1 and fewer cluster_splits",
               kernel->gpu);
        return ATTNC_WRONG_GPU;
    }
    if (kernel->sm_counts[p->entry] != kernel->sm_count) {
        bind_name(e, NAME_SM_COUNT, of_integer(kernel->sm_counts[p->entry]));
        start_evaluation(e, SOME_ADDRESS);
    }
    TRY(evaluate_integer(e, entry->workspace_bytes, 0, INT64_MAX, "the workspace's size", &p->plan_bytes));
    p->plan_bytes += -p->plan_bytes % CONSTANT_BYTES;
    p->workspace_bytes = p->plan_bytes + (uint64_t)b->constant_count * CONSTANT_BYTES;
    if (p->workspace_bytes) p->workspace_bytes += WORKSPACE_ALIGNMENT; /* so that it may start anywhere */
    return ATTNC_OK;
}

static attnc_status pack_map(const attnc_NAME_kernel *kernel, struct evaluation *e,
                             const struct parameter *parameter, struct tensor_map *out) {
    static const int types[] = {[1] = 0, [2] = 1, [4] = 7, [8] = 4}; /* unsigned, but FP32 for additions */
    static const uint32_t unit_steps[] = {1, 1, 1, 1, 1};
    const struct map *map = parameter->map;
    const int swizzle = map->swizzle == 128 ? 3 : map->swizzle / 32;
    uint64_t address, dims[5], strides[4] = {0};
    int result;
    TRY(evaluate_integer(e, parameter->value, 0, UINT64_MAX, "a tensor map's address", &address));
    for (int axis = 0; axis < map->rank; axis++) {
        TRY(evaluate_integer(e, map->dims[axis], 0, UINT64_MAX, "a tensor map's size", &dims[axis]));
        dims[axis] +=
            dims[axis] == 0; /* the driver refuses 0, and a kernel loads nothing from an empty array */
        if (axis)
            TRY(evaluate_integer(e, map->strides[axis - 1], 0, UINT64_MAX, "a tensor map's stride",
                                 &strides[axis - 1]));
    }
    result = kernel->driver.encode_map(out, types[map->element_bytes], (uint32_t)map->rank,
                                       (void *)(uintptr_t)address, dims, strides, map->box, unit_steps, 0,
                                       swizzle, PROMOTE_128_BYTES, 0);
    TRY(check(&kernel->driver, result, "describing an array to TMA; make it contiguous", e->error));
    if (kernel->major >= 10 && kernel->major <= 12) out->words[1] &= ~SPREADS_OUT_OF_BOUNDS_READS;
    return ATTNC_OK;
}

/* A value narrower than 64 bits is in the first bytes of `out`. */
static attnc_status pack_scalar(struct evaluation *e, const struct parameter *parameter, uint64_t *out) {
    const char *what = "a size, stride or address that the kernel takes";
    float real;
    if (parameter->kind == KIND_I32)
        return evaluate_integer(e, parameter->value, INT32_MIN, INT32_MAX, what, out);
    if (parameter->kind == KIND_I64)
        return evaluate_integer(e, parameter->value, INT64_MIN, INT64_MAX, what, out);
    if (parameter->kind == KIND_POINTER)
        return evaluate_integer(e, parameter->value, 0, UINT64_MAX, what, out);
    real = (float)as_real(evaluate(e, parameter->value));
    memcpy(out, &real, sizeof real);
    return e->failed ? REFUSE(e->error, "a number cannot be computed for this call") : ATTNC_OK;
}

static attnc_status pack_launch(const attnc_NAME_kernel *kernel, struct evaluation *e,
                                const struct launch *launch, int number, struct packed *packed) {
    packed->parameters[number] = NULL;
    for (int axis = 0; axis < 3; axis++) {
        uint64_t size;
        TRY(evaluate_integer(e, launch->grid[axis], 0, INT32_MAX, "the number of blocks", &size));
        if (size == 0) return ATTNC_OK;
        packed->grids[number][axis] = (unsigned)size;
    }
    if (launch->shared_bytes > kernel->shared_bytes) {
        report(e->error,
               "this call needs %d bytes of shared memory, and the %s gives a block %d; "
               "build with smaller tiles",
               launch->shared_bytes, kernel->gpu, kernel->shared_bytes);
        return ATTNC_WRONG_GPU;
    }
    packed->parameters[number] = packed->pointers + packed->parameter_count;
    for (int i = 0; i < launch->parameter_count; i++) {
        const struct parameter *parameter = &launch->parameters[i];
        int slot = packed->parameter_count++;
        if (parameter->kind == KIND_MAP) {
            packed->pointers[slot] = &packed->maps[packed->map_count];
            TRY(pack_map(kernel, e, parameter, &packed->maps[packed->map_count++]));
        } else {
            packed->pointers[slot] = &packed->scalars[slot];
            TRY(pack_scalar(e, parameter, &packed->scalars[slot]));
        }
    }
    return ATTNC_OK;
}

static int queue_launch(const attnc_NAME_kernel *kernel, const struct launch *launch, int previous_ran,
                        void *function, const unsigned *grid, void **parameters, struct CUstream_st *stream) {
    struct launch_attribute attributes[2];
    struct launch_config config = {{grid[0], grid[1], grid[2]},
                                   {(unsigned)launch->threads, 1, 1},
                                   (unsigned)launch->shared_bytes,
                                   stream,
                                   attributes,
                                   0};
    if (launch->cluster > 1)
        attributes[config.attribute_count++] =
            (struct launch_attribute){LAUNCH_CLUSTER, {{(unsigned)launch->cluster, 1, 1}}};
    if (launch->overlaps && previous_ran)
        attributes[config.attribute_count++] = (struct launch_attribute){LAUNCH_OVERLAPS, {{1}}};
    return kernel->driver.launch(&config, function, parameters, NULL);
}

static attnc_status run(const attnc_NAME_kernel *kernel, struct prepared *p, uint64_t workspace,
                        struct CUstream_st *stream) {
    const struct driver *driver = &kernel->driver;
    const struct entry *entry = &kernel->target->entries[p->entry];
    struct binding *b = &p->binding;
    struct evaluation *e = &b->evaluation;
    struct packed packed;
    workspace += -workspace % WORKSPACE_ALIGNMENT;
    bind_name(e, NAME_WORKSPACE, of_integer(p->plan_bytes ? workspace : 0));
    for (int i = 0; i < b->constant_count; i++)
        bind_name(e, b->constants[i].name, of_integer(workspace + p->plan_bytes + (uint64_t)i * CONSTANT_BYTES));

    /* Everything is packed first, so that a call that is refused has queued nothing. */
    start_evaluation(e, 0);
    packed.parameter_count = packed.map_count = 0;
    for (int i = 0; i < entry->launch_count; i++)
        TRY(pack_launch(kernel, e, &entry->launches[i], i, &packed));

    for (int i = 0; i < b->constant_count; i++) {
        uint64_t address = (uint64_t)e->names[b->constants[i].name].value.integer;
        TRY(check(driver, driver->fill(address, b->constants[i].word, CONSTANT_BYTES / 4, stream),
                  "writing to the workspace", e->error));
    }
    for (int i = 0; i < entry->launch_count; i++) {
        void *function = kernel->functions[p->entry][i];
        int previous_ran = i > 0 && packed.parameters[i - 1];
        if (!packed.parameters[i]) continue;
        TRY(check(driver,
                  queue_launch(kernel, &entry->launches[i], previous_ran, function, packed.grids[i],
                               packed.parameters[i], stream),
                  "launching", e->error));
    }
    return ATTNC_OK;
}

static attnc_status measure(const attnc_NAME_kernel *kernel, struct request request, size_t *bytes,
                            attnc_error *error) {
    struct prepared prepared;
    if (!bytes) return REFUSE(error, "bytes is NULL; give the address of a size_t");
    *bytes = 0;
    TRY(prepare(kernel, request, &prepared, error));
    *bytes = prepared.workspace_bytes;
    return ATTNC_OK;
}

static attnc_status queue(const attnc_NAME_kernel *kernel, struct request request, void *workspace,
                          size_t workspace_bytes, struct CUstream_st *stream, attnc_error *error) {
    struct prepared prepared;
    attnc_status status;
    int switched;
    TRY(prepare(kernel, request, &prepared, error));
    if (!prepared.has_work) return ATTNC_OK;
    if (!workspace) workspace_bytes = 0;
    if (workspace_bytes < prepared.workspace_bytes)
        return REFUSE(error, "the workspace has %zu bytes, and this call needs %zu; ask the %s function",
                      workspace_bytes, (size_t)prepared.workspace_bytes,
                      request.direction == FORWARD ? "workspace_bytes" : "backward_workspace_bytes");
    TRY(enter(kernel, &switched, error));
    status = run(kernel, &prepared, (uintptr_t)workspace, stream);
    leave(kernel, switched);
    return status;
}

attnc_status attnc_NAME_open(attnc_NAME_kernel **result, attnc_error *error) {
    attnc_NAME_kernel *kernel;
    attnc_status status;
    if (!result) return REFUSE(error, "kernel is NULL; give the address of a pointer");
    *result = NULL;
    kernel = calloc(1, sizeof *kernel);
    if (!kernel) {
        report(error, "the host is out of memory");
        return ATTNC_DRIVER_ERROR;
    }
    status = open_driver(&kernel->driver, error);
    if (status == ATTNC_OK) status = find_gpu(kernel, error);
    for (int i = 0; status == ATTNC_OK && i < kernel->target->entry_count; i++)
        status = load_entry(kernel, i, error);
    if (status == ATTNC_OK)
        *result = kernel;
    else
        attnc_NAME_close(kernel);
    return status;
}

attnc_status attnc_NAME_workspace_bytes(const attnc_NAME_kernel *kernel, const attnc_call *call,
                                        size_t *bytes, attnc_error *error) {
    return measure(kernel, (struct request){FORWARD, call, NULL, 1}, bytes, error);
}

attnc_status attnc_NAME_launch(const attnc_NAME_kernel *kernel, const attnc_call *call, void *workspace,
                               size_t workspace_bytes, struct CUstream_st *stream, attnc_error *error) {
    return queue(kernel, (struct request){FORWARD, call, NULL, 0}, workspace, workspace_bytes, stream, error);
}

void attnc_NAME_close(attnc_NAME_kernel *kernel) {
    int switched;
    if (kernel && kernel->modules[0] && enter(kernel, &switched, NULL) == ATTNC_OK) {
        for (int i = 0; i < MOST_ENTRIES && kernel->modules[i]; i++)
            kernel->driver.unload_module(kernel->modules[i]);
        leave(kernel, switched);
    }
    free(kernel);
}
