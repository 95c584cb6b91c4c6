/* Checks a call against the bundle's declarations, and binds the names that formulas read. It binds what
 * attnc's Python runtime does, but refuses the arrays that Python would copy. */

#define LARGEST_COUNT 2147483647 /* lengths and positions are 32-bit in a kernel */
#define LARGEST_REAL 1e38
#define LARGEST_SPLITS 65535
#define LARGEST_STRIDE (((int64_t)1 << 40) - 1) /* in bytes: TMA's limit */
#define LARGEST_ELEMENTS ((int64_t)1 << 56)
#define TMA_ALIGNMENT 16

/* One of the caller's arrays. */
struct layout {
    const struct argument *argument;
    uint64_t address;
    int dtype, ndim, is_empty;
    int64_t shape[ATTNC_MAX_RANK], strides[ATTNC_MAX_RANK];
};

struct request {
    enum direction direction;
    const attnc_call *call;
    const attnc_gradients *gradients;
    int is_query; /* for the workspace's size */
};

struct binding {
    struct evaluation evaluation;
    struct given structs;
    const struct declaration *declarations;
    int is_query;
    uint64_t lent_address; /* for empty arrays, as a tensor map needs one */
    wide lent_bytes;
    const attnc_array *given[ARGUMENT_COUNT];
    unsigned char is_used[ARGUMENT_COUNT];
    int constant_count; /* numbers that a kernel reads from memory; they go after the plan's workspace */
    struct {
        int name;
        uint32_t word;
    } constants[NAME_COUNT];
};

#define REFUSE_CALL(b, ...) REFUSE((b)->evaluation.error, __VA_ARGS__)

static attnc_status refuse_array(const struct binding *b, const struct layout *array, const char *remedy) {
    struct text shown;
    show(&shown, array->dtype, array->ndim, array->shape);
    return REFUSE_CALL(b, "%s is %s; %s", array->argument->label, shown.letters, remedy);
}

static void make_dense(struct layout *array) {
    int64_t step = 1;
    for (int axis = array->ndim - 1; axis >= 0; axis--) {
        array->strides[axis] = step;
        step *= array->shape[axis] > 1 ? array->shape[axis] : 1;
    }
}

static attnc_status read_layout(const struct binding *b, int number, const attnc_array *given,
                                struct layout *array) {
    const char *label = bundle.arguments[number].label;
    wide elements = 1;
    memset(array, 0, sizeof *array);
    if (!given) return REFUSE_CALL(b, "%s is not given, and this kernel needs it", label);
    if (given->dtype < 1 || given->dtype >= COUNT(dtypes))
        return REFUSE_CALL(b, "%s has dtype %d; use ATTNC_BF16 or another", label, (int)given->dtype);
    if (given->ndim < 0 || given->ndim > ATTNC_MAX_RANK)
        return REFUSE_CALL(b, "%s has ndim %d; use 0 to %d", label, (int)given->ndim, ATTNC_MAX_RANK);
    array->argument = &bundle.arguments[number];
    array->address = (uintptr_t)given->data;
    array->dtype = given->dtype;
    array->ndim = given->ndim;
    for (int axis = 0; axis < array->ndim; axis++) {
        int64_t size = array->shape[axis] = given->shape[axis];
        if (size < 0 || size > LARGEST_COUNT)
            return REFUSE_CALL(b, "%s has %lld entries on axis %d; give 0 to %d", label, (long long)size, axis,
                               LARGEST_COUNT);
        array->is_empty |= size == 0;
        if (elements <= LARGEST_ELEMENTS && size) elements *= size;
    }
    if (elements > LARGEST_ELEMENTS) return refuse_array(b, array, "that is more than any GPU holds");
    if (!array->address && !array->is_empty && !b->is_query)
        return refuse_array(b, array, "its data is NULL: give its address on the GPU");
    make_dense(array);
    for (int axis = 0; axis < array->ndim && given->strides && !array->is_empty; axis++) {
        int64_t stride = given->strides[axis];
        int fits = stride >= 0 && stride <= LARGEST_STRIDE / dtypes[array->dtype].bytes;
        if (!fits && array->shape[axis] > 1)
            return refuse_array(b, array,
                                "a stride is negative, or 2^40 bytes or more: give a contiguous copy");
        array->strides[axis] = fits ? stride : 0;
    }
    return ATTNC_OK;
}

static int64_t size_of(const struct binding *b, const struct extent *extent) {
    const struct bound *name = extent->name < 0 ? NULL : &b->evaluation.names[extent->name];
    if (!name) return extent->size;
    return name->is_bound ? (int64_t)name->value.integer + extent->size : ANY_SIZE;
}

/* The array with all the axes that a caller may give it. */
static attnc_array wanted_array(const struct binding *b, const struct declaration *declared) {
    attnc_array wanted = {.dtype = declared->dtype};
    for (int axis = 0; axis < declared->rank; axis++)
        if (declared->extents[axis].given != GIVEN_NEVER)
            wanted.shape[wanted.ndim++] = size_of(b, &declared->extents[axis]);
    return wanted;
}

/* Checks `array`, binds its extents' new names, and gives `whole` all the axes that the kernel sees. */
static attnc_status match(struct binding *b, const struct declaration *declared, const struct layout *array,
                          struct layout *whole) {
    const attnc_array wanted = wanted_array(b, declared);
    int fits = declared->accepted_dtypes >> array->dtype & 1, own = 0;
    struct text shown;
    char remedy[sizeof shown + 32];
    *whole = *array;
    whole->ndim = declared->rank;
    for (int axis = 0; axis < declared->rank; axis++) {
        const struct extent *extent = &declared->extents[axis];
        const int64_t size = size_of(b, extent);
        whole->shape[axis] = size;
        whole->strides[axis] = 0;
        if (extent->given == GIVEN_NEVER || (extent->given != GIVEN_ALWAYS && array->ndim != wanted.ndim))
            continue;
        if (size == ANY_SIZE || size == array->shape[own]) {
            whole->shape[axis] = array->shape[own];
            whole->strides[axis] = array->strides[own];
        } else {
            fits &= extent->given == GIVEN_BROADCAST && array->shape[own] == 1;
        }
        if (size == ANY_SIZE && extent->name >= 0) {
            fits &= array->shape[own] >= extent->size;
            bind_name(&b->evaluation, extent->name, of_integer(array->shape[own] - extent->size));
        }
        own++;
    }
    if (fits && own == array->ndim) return ATTNC_OK;
    snprintf(remedy, sizeof remedy, "this kernel takes %s",
             show(&shown, wanted.dtype, wanted.ndim, wanted.shape));
    return refuse_array(b, array, remedy);
}

static attnc_status check_addresses(const struct binding *b, const struct declaration *declared,
                                    const struct layout *array) {
    const int bytes = dtypes[array->dtype].bytes;
    if (array->address % (uint64_t)bytes && !declared->tiled)
        return refuse_array(b, array, "its address must be a multiple of its element's size");
    if (declared->opaque)
        return array->address % TMA_ALIGNMENT ? refuse_array(b, array, "its address must be a multiple of 16 bytes")
                                              : ATTNC_OK;
    for (int axis = 0; axis < array->ndim; axis++) {
        const int64_t stride = array->strides[axis], unit = declared->tiled ? TMA_ALIGNMENT : 4;
        const int is_aligned = axis == array->ndim - 1 ? stride == 1 && array->address % (uint64_t)unit == 0
                                                       : array->shape[axis] <= 1 || stride * bytes % unit == 0;
        if (declared->in_words && !is_aligned)
            return refuse_array(
                b, array,
                "its last axis must be contiguous, and its address and other strides multiples of 4 bytes");
        if (declared->tiled && !is_aligned)
            return refuse_array(
                b, array,
                "its last axis must be contiguous, and its address and other strides multiples of 16 bytes");
        if (declared->access == ACCESS_WRITE && array->shape[axis] > 1 && stride == 0)
            return refuse_array(b, array, "its elements share memory: give a fresh array");
    }
    return ATTNC_OK;
}

static attnc_status check_is_apart(const struct binding *b, const struct declaration *declared,
                                   const struct layout *array) {
    for (const struct declaration *other = b->declarations; other != declared; other++) {
        const attnc_array *given = other->argument < 0 ? NULL : b->given[other->argument];
        const int is_reached = other->kind == DECLARES_ARRAY && other->access != ACCESS_SHAPE && given;
        if (is_reached && b->evaluation.names[other->name].is_in_place && (uintptr_t)given->data == array->address)
            return REFUSE_CALL(b, "%s is the same memory as %s; give another array", array->argument->label,
                               bundle.arguments[other->argument].label);
    }
    return ATTNC_OK;
}

static void name_array(struct binding *b, const struct declaration *declared, struct layout *whole) {
    struct bound *bound = &b->evaluation.names[declared->name];
    const int last = whole->ndim - 1;
    for (int axis = last - 1; axis >= 0 && declared->tiled; axis--) {
        wide inner = (wide)whole->shape[axis + 1] * whole->strides[axis + 1];
        if (whole->shape[axis] > 1) continue; /* frameworks leave any stride on the others */
        whole->strides[axis] = inner > INT64_MAX            ? INT64_MAX
                               : inner > whole->shape[last] ? (int64_t)inner
                                                            : whole->shape[last];
    }
    bind_name(&b->evaluation, declared->name, of_integer(whole->address));
    bound->is_array = 1;
    for (int axis = 0; axis <= last; axis++) {
        bound->sizes[axis] = whole->shape[axis];
        bound->strides[axis] = whole->strides[axis] * (dtypes[whole->dtype].bytes / dtypes[declared->dtype].bytes);
    }
}

static void add_constant(struct binding *b, int name, uint32_t word) {
    b->constants[b->constant_count].name = name;
    b->constants[b->constant_count++].word = word;
}

static void bind_constant(struct binding *b, const struct declaration *declared) {
    const struct value value = evaluate(&b->evaluation, declared->value);
    const float real = (float)as_real(value);
    struct layout whole = {.dtype = declared->dtype, .ndim = declared->rank};
    uint32_t word = (uint32_t)value.integer;
    if (declared->dtype == ATTNC_F32) memcpy(&word, &real, sizeof word);
    for (int axis = 0; axis < declared->rank; axis++) whole.shape[axis] = size_of(b, &declared->extents[axis]);
    add_constant(b, declared->name, word);
    name_array(b, declared, &whole);
}

/* The first array lends its address or, if that is empty, the largest. */
static void offer_address(struct binding *b, const struct declaration *declared, const struct layout *array) {
    const struct declaration *first = b->declarations;
    wide bytes = dtypes[array->dtype].bytes;
    while (first->kind != DECLARES_ARRAY) first++;
    for (int axis = 0; axis < array->ndim; axis++)
        bytes += (wide)(array->shape[axis] - 1) * array->strides[axis] * dtypes[array->dtype].bytes;
    if (declared == first) bytes = (wide)1 << 100;
    if (bytes <= b->lent_bytes) return;
    b->lent_bytes = bytes;
    b->lent_address = array->address;
}

static attnc_status bind_array(struct binding *b, const struct declaration *declared) {
    const attnc_array *given = declared->argument < 0 ? NULL : b->given[declared->argument];
    const attnc_array wanted = wanted_array(b, declared);
    struct layout array, whole;
    if (!given && declared->value >= 0) {
        bind_constant(b, declared);
        return ATTNC_OK;
    }
    if (declared->argument < 0) return REFUSE_CALL(b, "this call needs an array that C cannot give");
    b->is_used[declared->argument] = 1;
    if (!given && b->is_query && declared->access == ACCESS_WRITE) given = &wanted;
    TRY(read_layout(b, declared->argument, given, &array));
    TRY(match(b, declared, &array, &whole));
    if (declared->access == ACCESS_SHAPE) return ATTNC_OK;
    if (declared->access == ACCESS_WRITE && !array.is_empty && !b->is_query)
        TRY(check_is_apart(b, declared, &array));
    if (!array.is_empty) {
        TRY(check_addresses(b, declared, &array));
        b->evaluation.names[declared->name].is_in_place = 1;
        if (declared->tiled && declared->access == ACCESS_READ) offer_address(b, declared, &array);
    } else if (declared->tiled) {
        b->evaluation.names[declared->name].borrows = declared->access == ACCESS_READ;
    } else if (declared->access == ACCESS_READ) {
        memset(whole.strides, 0, sizeof whole.strides);
        add_constant(b, declared->name, 0);
    }
    name_array(b, declared, &whole);
    return ATTNC_OK;
}

static attnc_status refuse_as_declared(struct binding *b, const struct declaration *declared) {
    char message[sizeof(attnc_error)], *next = message, *const end = message + sizeof message;
    const int *value = declared->values;
    struct layout array;
    for (const char *letter = declared->message; *letter && end - next > 32; letter++) {
        if (letter[0] == '{' && letter[1] == '}' && value < declared->values + declared->value_count) {
            next += snprintf(next, 32, "%.15g", as_real(evaluate(&b->evaluation, *value++)));
            letter++;
        } else {
            *next++ = *letter;
        }
    }
    *next = 0;
    if (declared->argument < 0) return REFUSE_CALL(b, "%s", message);
    TRY(read_layout(b, declared->argument, b->given[declared->argument], &array));
    return refuse_array(b, &array, message);
}

static attnc_status read_number(struct binding *b, const struct argument *argument, attnc_optional number) {
    const double value = number.value;
    if (!number.given && value != 0)
        return REFUSE_CALL(b, "%s has a value, but is not marked as given; set it with attnc_number()",
                           argument->label);
    if (!number.given) return ATTNC_OK;
    if (!(value >= -LARGEST_REAL && value <= LARGEST_REAL))
        return REFUSE_CALL(b, "%s is %g; give a finite number, at most %g in size", argument->label, value,
                           LARGEST_REAL);
    if (argument->source == FROM_INTEGER && value != (double)(wide)value)
        return REFUSE_CALL(b, "%s is %.17g; give an integer", argument->label, value);
    if (argument->source == FROM_SPLITS && (value < 0 || value > LARGEST_SPLITS))
        return REFUSE_CALL(b, "%s is %.0f; give 1 to %d, or 0 to let the kernel choose", argument->label, value,
                           LARGEST_SPLITS);
    bind_name(&b->evaluation, argument->has, of_integer(1));
    bind_name(&b->evaluation, argument->value,
              argument->source == FROM_REAL ? of_real(value) : of_integer((wide)value));
    return ATTNC_OK;
}

/* Finds the arguments that a list gives by name. A table may stand for several. */
static attnc_status read_list(struct binding *b, enum source source, const char *kind, const attnc_table *list,
                              size_t count) {
    if (count && !list) return REFUSE_CALL(b, "%ss is NULL, and %s_count is %zu", kind, kind, count);
    for (size_t i = 0; i < count; i++) {
        int is_known = 0;
        if (!list[i].name) return REFUSE_CALL(b, "%ss[%zu].name is NULL; give the %s's name", kind, i, kind);
        for (int n = 0; n < ARGUMENT_COUNT; n++) {
            if (bundle.arguments[n].source != source || strcmp(list[i].name, bundle.arguments[n].key)) continue;
            if (b->given[n]) return REFUSE_CALL(b, "%s is given twice; drop one", bundle.arguments[n].label);
            b->given[n] = &list[i].array;
            is_known = 1;
        }
        if (!is_known)
            return REFUSE_CALL(b, "this kernel has no %s \"%s\"; the header lists them", kind, list[i].name);
    }
    return ATTNC_OK;
}

static attnc_status read_arguments(struct binding *b) {
    const attnc_call *call = &b->structs.call;
    const attnc_gradients *gradients = &b->structs.gradients;
    TRY(read_list(b, FROM_TABLES, "table", call->tables, call->table_count));
    TRY(read_list(b, FROM_ARRAYS, "array", call->arrays, call->array_count));
    TRY(read_list(b, FROM_D_TABLES, "d_table", gradients->d_tables, gradients->d_table_count));
    TRY(read_list(b, FROM_D_ARRAYS, "d_array", gradients->d_arrays, gradients->d_array_count));
    for (int n = 0; n < ARGUMENT_COUNT; n++) {
        const struct argument *argument = &bundle.arguments[n];
        const void *field = (const char *)&b->structs + argument->offset;
        if (argument->source == FROM_REAL || argument->source == FROM_INTEGER) {
            TRY(read_number(b, argument, *(const attnc_optional *)field));
        } else if (argument->source == FROM_SPLITS) {
            TRY(read_number(b, argument, attnc_number((double)*(const int64_t *)field)));
        } else if (argument->source == FROM_FIELD) {
            const attnc_array *array = field;
            if (array->dtype || array->data || array->ndim) b->given[n] = array;
        }
        if (!b->given[n]) continue;
        bind_name(&b->evaluation, argument->has, of_integer(1));
        bind_name(&b->evaluation, argument->value, of_integer(b->given[n]->ndim));
    }
    return ATTNC_OK;
}

/* The caller may have been compiled with another release's header. What its struct lacks is zeros. */
static attnc_status copy_struct(struct binding *b, const char *name, void *copy, size_t own_size,
                                size_t first_size, const size_t *given) {
    const size_t largest = 1 << 16;
    if (!given) return REFUSE_CALL(b, "%s is NULL", name);
    if (*given < first_size || *given > largest)
        return REFUSE_CALL(b, "the size in %s is %zu; set it to sizeof(attnc_%s)", name, *given, name);
    for (size_t i = own_size; i < *given; i++)
        if (((const char *)given)[i])
            return REFUSE_CALL(b, "%s sets a field that is newer than this bundle; build it again", name);
    memcpy(copy, given, *given < own_size ? *given : own_size);
    return ATTNC_OK;
}

static attnc_status bind_call(struct binding *b, struct request request, attnc_error *error) {
    struct evaluation *e = &b->evaluation;
    memset(b, 0, sizeof *b);
    e->error = error;
    b->is_query = request.is_query;
    b->declarations = bundle.signatures[request.direction].declarations;
    TRY(copy_struct(b, "call", &b->structs.call, sizeof(attnc_call), offsetof(attnc_call, arrays),
                    (const size_t *)request.call));
    if (request.direction == BACKWARD)
        TRY(copy_struct(b, "gradients", &b->structs.gradients, sizeof(attnc_gradients),
                        offsetof(attnc_gradients, d_array_count) + sizeof(size_t), (const size_t *)request.gradients));
    TRY(read_arguments(b));
    for (int i = 0; i < bundle.signatures[request.direction].count; i++) {
        const struct declaration *declared = &b->declarations[i];
        start_evaluation(e, 0);
        if (declared->kind == DECLARES_NUMBER)
            bind_name(e, declared->name, evaluate(e, declared->value));
        else if (is_true(evaluate(e, declared->when)))
            TRY(declared->kind == DECLARES_ARRAY ? bind_array(b, declared) : refuse_as_declared(b, declared));
    }
    for (int n = 0; n < NAME_COUNT; n++)
        if (e->names[n].borrows) bind_name(e, n, of_integer(b->lent_address));
    for (int n = 0; n < ARGUMENT_COUNT; n++)
        if (b->given[n] && !b->is_used[n])
            return REFUSE_CALL(b, "%s was given, but this kernel takes none; drop it", bundle.arguments[n].label);
    return ATTNC_OK;
}
