/* Checks a call, and binds it to the names that formulas read. It binds what attnc's Python runtime does,
 * but refuses the arrays that Python would copy. */

#define LARGEST_COUNT 2147483647 /* lengths and positions are 32-bit in a kernel */
#define LARGEST_SCALE 1e38
#define LARGEST_SPLITS 65535
#define LARGEST_STRIDE (((int64_t)1 << 40) - 1) /* in bytes: TMA's limit */
#define LARGEST_ELEMENTS ((int64_t)1 << 56)
#define TMA_ALIGNMENT 16
#define NAME_COUNT (FIRST_TABLE + MOST_TABLES)

/* One of the caller's arrays. */
struct layout {
    const char *label, *table;
    uint64_t address;
    int dtype, ndim, is_empty;
    int64_t shape[ATTNC_MAX_RANK], strides[ATTNC_MAX_RANK];
};

struct bound {
    int is_array;
    wide value;
    int64_t sizes[ATTNC_MAX_RANK], strides[ATTNC_MAX_RANK];
};

struct binding {
    const attnc_call *call;
    attnc_error *error;
    int is_query, has_work;
    struct layout q, k;
    int64_t batch, max_q_len, max_kv_len;
    double scale;
    struct bound names[NAME_COUNT];
    int constant_count; /* numbers that a kernel reads from memory; they go after the plan's workspace */
    struct {
        int name;
        uint32_t word;
    } constants[NAME_COUNT];
};

static int is_given(const attnc_array *array) { return array->dtype || array->data || array->ndim; }

static int is_set(attnc_optional number) { return number.given || number.value != 0; }

static attnc_status refuse_array(const struct binding *b, const struct layout *array, const char *remedy) {
    struct text shown;
    show(&shown, array->dtype, array->ndim, array->shape);
    if (array->table) return REFUSE(b->error, "table \"%s\" is %s; %s", array->table, shown.letters, remedy);
    return REFUSE(b->error, "%s is %s; %s", array->label, shown.letters, remedy);
}

static void make_dense(struct layout *array) {
    int64_t step = 1;
    for (int axis = array->ndim - 1; axis >= 0; axis--) {
        array->strides[axis] = step;
        step *= array->shape[axis] > 1 ? array->shape[axis] : 1;
    }
}

/* `label` is the field's name, or the table's if `is_table`. */
static attnc_status read_layout(const struct binding *b, const char *label, int is_table,
                                const attnc_array *given, struct layout *array) {
    const char *kind = is_table ? "table " : "";
    wide elements = 1;
    memset(array, 0, sizeof *array);
    if (!is_given(given)) return REFUSE(b->error, "%s%s is not given, and this kernel needs it", kind, label);
    if (given->dtype < 1 || given->dtype >= COUNT(dtypes))
        return REFUSE(b->error, "%s%s has dtype %d; use ATTNC_BF16 or another", kind, label,
                      (int)given->dtype);
    if (given->ndim < 0 || given->ndim > ATTNC_MAX_RANK)
        return REFUSE(b->error, "%s%s has ndim %d; use 0 to %d", kind, label, (int)given->ndim,
                      ATTNC_MAX_RANK);
    array->label = label;
    array->table = is_table ? label : NULL;
    array->address = (uintptr_t)given->data;
    array->dtype = given->dtype;
    array->ndim = given->ndim;
    for (int axis = 0; axis < array->ndim; axis++) {
        int64_t size = array->shape[axis] = given->shape[axis];
        if (size < 0 || size > LARGEST_COUNT)
            return REFUSE(b->error, "%s%s has %lld entries on axis %d; give 0 to %d", kind, label,
                          (long long)size, axis, LARGEST_COUNT);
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

static int has_shape(const struct layout *array, int ndim, const int64_t *shape) {
    if (array->ndim != ndim) return 0;
    for (int axis = 0; axis < ndim; axis++)
        if (shape[axis] != ANY_SIZE && shape[axis] != array->shape[axis]) return 0;
    return 1;
}

static attnc_status expect(const struct binding *b, const struct layout *array, int dtype, int ndim,
                           const int64_t *shape) {
    struct text wanted;
    char remedy[sizeof wanted + 32];
    if (array->dtype == dtype && has_shape(array, ndim, shape)) return ATTNC_OK;
    snprintf(remedy, sizeof remedy, "this kernel takes %s", show(&wanted, dtype, ndim, shape));
    return refuse_array(b, array, remedy);
}

static attnc_status exclude(const struct binding *b, int was_given, const char *label, const char *reason) {
    return was_given ? REFUSE(b->error, "%s was given, but %s", label, reason) : ATTNC_OK;
}

#define EXCLUDE(b, field, reason) exclude(b, is_given(&(b)->call->field), #field, reason)

static void name_array(struct binding *b, int name, const struct layout *array) {
    struct bound *bound = &b->names[name];
    bound->is_array = 1;
    bound->value = array->address;
    memcpy(bound->sizes, array->shape, sizeof bound->sizes);
    memcpy(bound->strides, array->strides, sizeof bound->strides);
}

/* Names it as [batch, tokens, heads, depth]. */
static void name_tiled(struct binding *b, int name, const struct layout *array) {
    struct layout tiled = {.address = array->address, .shape = {1}};
    memcpy(tiled.shape + 4 - array->ndim, array->shape, (size_t)array->ndim * sizeof(int64_t));
    memcpy(tiled.strides + 4 - array->ndim, array->strides, (size_t)array->ndim * sizeof(int64_t));
    for (int axis = 2; axis >= 0; axis--) {
        wide inner = (wide)tiled.shape[axis + 1] * tiled.strides[axis + 1];
        if (tiled.shape[axis] > 1) continue; /* frameworks leave any stride on the others */
        tiled.strides[axis] = inner > INT64_MAX        ? INT64_MAX
                              : inner > tiled.shape[3] ? (int64_t)inner
                                                       : tiled.shape[3];
    }
    name_array(b, name, &tiled);
}

static void add_constant(struct binding *b, int name, uint32_t word) {
    b->names[name].is_array = 1;
    b->constants[b->constant_count].name = name;
    b->constants[b->constant_count++].word = word;
}

static attnc_status check_tma_can_address(const struct binding *b, const struct layout *array) {
    int can = array->address % TMA_ALIGNMENT == 0 && array->strides[array->ndim - 1] == 1;
    for (int axis = 0; axis < array->ndim - 1; axis++)
        can &=
            array->shape[axis] <= 1 || array->strides[axis] * dtypes[array->dtype].bytes % TMA_ALIGNMENT == 0;
    if (can || array->is_empty) return ATTNC_OK;
    return refuse_array(
        b, array,
        "its last axis must be contiguous, and its address and other strides multiples of 16 bytes");
}

/* Names an array that the kernel reads one element at a time. */
static attnc_status name_elements(struct binding *b, int name, struct layout *array) {
    if (array->is_empty) {
        memset(array->strides, 0, sizeof array->strides);
        add_constant(b, name, 0);
    } else if (array->address % (uint64_t)dtypes[array->dtype].bytes) {
        return refuse_array(b, array, "its address must be a multiple of its element's size");
    }
    name_array(b, name, array);
    return ATTNC_OK;
}

static attnc_status bind_operand(struct binding *b, int name, struct layout *array) {
    TRY(check_tma_can_address(b, array));
    if (array->is_empty) array->address = b->q.address; /* a tensor map needs some address */
    name_tiled(b, name, array);
    return ATTNC_OK;
}

static attnc_status bind_integers(struct binding *b, int name, const char *label, const attnc_array *given,
                                  int ndim, int64_t rows) {
    struct layout array;
    int64_t shape[] = {rows, ANY_SIZE};
    TRY(read_layout(b, label, 0, given, &array));
    TRY(expect(b, &array, array.dtype == ATTNC_I64 ? ATTNC_I64 : ATTNC_I32, ndim, shape));
    TRY(name_elements(b, name, &array));
    /* The kernel reads the low word of each int64 where it lies. */
    for (int axis = 0; axis < ndim; axis++) b->names[name].strides[axis] *= dtypes[array.dtype].bytes / 4;
    return ATTNC_OK;
}

#define BIND_INTEGERS(b, field, ndim, rows) \
    bind_integers(b, NAME_##field, #field, &(b)->call->field, ndim, rows)

static attnc_status bind_queries(struct binding *b) {
    const attnc_call *call = b->call;
    int64_t shape[] = {ANY_SIZE, ANY_SIZE, bundle.q_heads, bundle.head_dim};
    TRY(read_layout(b, "q", 0, &call->q, &b->q));
    TRY(expect(b, &b->q, bundle.dtype, 4 - bundle.ragged, shape + bundle.ragged));
    TRY(bind_operand(b, NAME_q, &b->q));
    if (bundle.ragged) {
        int64_t total = b->q.shape[0];
        TRY(EXCLUDE(b, q_lens, "cu_seqlens_q already gives the lengths; drop one of them"));
        TRY(BIND_INTEGERS(b, cu_seqlens_q, 1, ANY_SIZE));
        b->batch = call->cu_seqlens_q.shape[0] - 1;
        if (b->batch < 0) return REFUSE(b->error, "cu_seqlens_q is empty; give batch + 1 offsets");
        b->max_q_len = bundle.max_q_len && bundle.max_q_len < total ? bundle.max_q_len : total;
        b->names[NAME_total_q].value = total;
        return ATTNC_OK;
    }
    TRY(EXCLUDE(b, cu_seqlens_q, "this kernel takes a dense batch; build it with ragged=True"));
    b->batch = b->q.shape[0];
    b->max_q_len = b->q.shape[1];
    b->names[NAME_total_q].value = b->batch * b->max_q_len;
    if (bundle.max_q_len && b->max_q_len > bundle.max_q_len)
        return REFUSE(b->error, "q has %lld tokens, and this kernel takes at most %d; raise max_q_len",
                      (long long)b->max_q_len, bundle.max_q_len);
    return is_given(&call->q_lens) ? BIND_INTEGERS(b, q_lens, 1, b->batch) : ATTNC_OK;
}

static attnc_status bind_page_table(struct binding *b) {
    TRY(BIND_INTEGERS(b, page_table, 2, b->batch));
    b->max_kv_len = b->call->page_table.shape[1] * bundle.page_size;
    if (b->max_kv_len > LARGEST_COUNT)
        return REFUSE(b->error, "page_table's rows hold %lld keys, which is more than %d; slice it",
                      (long long)b->max_kv_len, LARGEST_COUNT);
    return ATTNC_OK;
}

static attnc_status bind_kv_lens(struct binding *b) {
    const attnc_call *call = b->call;
    if (is_given(&call->cache_lens)) {
        TRY(EXCLUDE(b, kv_lens, "so was cache_lens; drop one of them"));
        b->names[NAME_adds_new_keys].value = 1;
        return bind_integers(b, NAME_kv_lens, "cache_lens", &call->cache_lens, 1, b->batch);
    }
    if (is_given(&call->kv_lens)) return BIND_INTEGERS(b, kv_lens, 1, b->batch);
    if (bundle.page_size) {
        add_constant(b, NAME_kv_lens, (uint32_t)b->max_kv_len);
        b->names[NAME_kv_lens].sizes[0] = b->batch;
    }
    return ATTNC_OK;
}

static attnc_status bind_keys(struct binding *b) {
    const attnc_call *call = b->call;
    const attnc_array *starts = &call->cu_seqlens_k;
    int64_t shape[] = {b->batch, ANY_SIZE, bundle.kv_heads, bundle.head_dim};
    int ragged;
    TRY(read_layout(b, "k", 0, &call->k, &b->k));
    if (bundle.page_size) {
        TRY(EXCLUDE(b, cu_seqlens_k, "the keys are paged; give their lengths as kv_lens"));
        shape[0] = ANY_SIZE;
        shape[1] = bundle.page_size;
    } else {
        TRY(EXCLUDE(b, page_table, "this kernel takes unpaged keys; build it with page_size="));
        if (bundle.ragged && b->k.ndim == 3 && !is_given(starts)) {
            if (b->k.shape[0] != b->q.shape[0])
                return refuse_array(b, &b->k, "give cu_seqlens_k to say where its sequences start");
            starts = &call->cu_seqlens_q;
        }
    }
    b->names[NAME_ragged_keys].value = ragged = is_given(starts);
    if (ragged) {
        TRY(EXCLUDE(b, kv_lens, "cu_seqlens_k already gives the lengths; drop one of them"));
        TRY(EXCLUDE(b, cache_lens, "cu_seqlens_k already gives the lengths; drop one of them"));
        TRY(bind_integers(b, NAME_cu_seqlens_k, "cu_seqlens_k", starts, 1, b->batch + 1));
    }
    TRY(expect(b, &b->k, bundle.kv_dtype, 4 - ragged, shape + ragged));
    TRY(bind_operand(b, NAME_k, &b->k));
    if (is_given(&call->v) || bundle.reads_v) {
        struct layout v;
        memcpy(shape, b->k.shape, sizeof shape);
        shape[b->k.ndim - 1] = bundle.v_head_dim;
        TRY(read_layout(b, "v", 0, &call->v, &v));
        TRY(expect(b, &v, bundle.kv_dtype, b->k.ndim, shape));
        TRY(bind_operand(b, NAME_v, &v));
    }
    b->max_kv_len = b->k.shape[b->k.ndim - 3];
    if (bundle.page_size) TRY(bind_page_table(b));
    return bind_kv_lens(b);
}

/* `count` adjacent values from byte `offset` of each of the cache's rows, as [pages, page_size, 1, count]. */
static struct layout columns(const struct binding *b, int offset, int dtype, int count) {
    const struct layout *cache = &b->k;
    struct layout part = {
        .ndim = 4, .shape = {cache->shape[0], cache->shape[1], 1, count}, .strides = {0, 0, count, 1}};
    part.address = cache->is_empty ? b->q.address : cache->address + (uint64_t)offset;
    for (int axis = 0; axis < 2; axis++)
        part.strides[axis] = cache->strides[axis] * dtypes[cache->dtype].bytes / dtypes[dtype].bytes;
    return part;
}

static attnc_status bind_latent_cache(struct binding *b, const struct cache_format *format) {
    int64_t shape[] = {ANY_SIZE, bundle.page_size, 1, format->width};
    int dtype = format->dtype;
    struct layout part;
    TRY(EXCLUDE(b, v, "MLA decode reads its values from the cache, k; drop it"));
    TRY(EXCLUDE(b, cu_seqlens_k, "the cache is paged; give its lengths as kv_lens"));
    TRY(EXCLUDE(b, cache_lens, "MLA decode takes kv_lens, which count the new tokens too"));
    TRY(EXCLUDE(b, q_lens, "MLA decode takes unequal queries only with ragged=True"));
    TRY(read_layout(b, "k", 0, &b->call->k, &b->k));
    if (b->k.ndim != 4) shape[2] = format->width;
    if (format->rotary_at >= 0 && b->k.dtype != ATTNC_E4M3)
        dtype = b->k.dtype == ATTNC_I8 ? ATTNC_I8 : ATTNC_U8;
    TRY(expect(b, &b->k, dtype, b->k.ndim == 4 ? 4 : 3, shape));
    TRY(check_tma_can_address(b, &b->k));
    part = columns(b, 0, format->dtype, format->depth);
    name_tiled(b, NAME_k, &part);
    if (format->rotary_at >= 0) {
        part = columns(b, format->rotary_at, ATTNC_BF16, format->rotary_depth);
        name_tiled(b, NAME_k_rope, &part);
    }
    if (format->scales_at >= 0) {
        part = columns(b, format->scales_at, ATTNC_F32, format->token_scales);
        /* An empty pool has no page to clamp an id to, so every id must give the same address. */
        if (b->k.is_empty) memset(part.strides, 0, sizeof part.strides);
        name_array(b, NAME_kv_scales, &part);
    }
    TRY(bind_page_table(b));
    return BIND_INTEGERS(b, kv_lens, 1, b->batch);
}

static attnc_status read_number(const struct binding *b, const char *label, attnc_optional number,
                                double otherwise, double *value) {
    *value = number.given ? number.value : otherwise;
    if (!number.given && is_set(number))
        return REFUSE(b->error, "%s has a value, but is not marked as given; set it with attnc_number()",
                      label);
    if (!(*value >= -LARGEST_SCALE && *value <= LARGEST_SCALE))
        return REFUSE(b->error, "%s is %g; give a finite number, at most %g in size", label, *value,
                      LARGEST_SCALE);
    return ATTNC_OK;
}

static attnc_status bind_offset(struct binding *b, int name, const char *label, attnc_optional number,
                                int array_name, const char *array_label, const attnc_array *array,
                                int64_t length) {
    double offset;
    TRY(read_number(b, label, number, 0, &offset));
    if (offset < -LARGEST_COUNT || offset > (double)(LARGEST_COUNT - length) ||
        offset != (double)(int64_t)offset)
        return REFUSE(b->error, "%s is %.17g; give an integer from which %lld positions fit in 32 bits",
                      label, offset, (long long)length);
    b->names[name].value = (int64_t)offset;
    if (!is_given(array)) return ATTNC_OK;
    TRY(exclude(b, is_set(number), label, "so was its array; drop one of them"));
    TRY(bind_integers(b, array_name, array_label, array, array->ndim != 0, b->batch));
    b->names[array_name].sizes[0] = b->batch;
    return ATTNC_OK;
}

#define BIND_OFFSET(b, field, length) \
    bind_offset(b, NAME_##field, #field, (b)->call->field, NAME_##field##s, #field "s", \
                &(b)->call->field##s, length)

static attnc_status bind_numbers(struct binding *b) {
    const attnc_call *call = b->call;
    TRY(BIND_OFFSET(b, q_offset, b->max_q_len));
    TRY(BIND_OFFSET(b, kv_offset, b->max_kv_len));
    TRY(read_number(b, "scale", call->scale, bundle.default_scale, &b->scale));
    if (bundle.cache && !call->scale.given)
        return REFUSE(b->error, "scale is not given; MLA decode needs the model's softmax scale");
    if (call->num_splits < 0 || call->num_splits > LARGEST_SPLITS)
        return REFUSE(b->error, "num_splits is %lld; give 1 to %d, or 0 to let the kernel choose",
                      (long long)call->num_splits, LARGEST_SPLITS);
    b->names[NAME_has_q_offset].value = call->q_offset.given || is_given(&call->q_offsets);
    b->names[NAME_num_splits].value = call->num_splits;
    b->names[NAME_batch].value = b->batch;
    b->names[NAME_max_q_len].value = b->max_q_len;
    b->names[NAME_max_kv_len].value = b->max_kv_len;
    return ATTNC_OK;
}

static attnc_status bind_per_head(struct binding *b, int name, const char *label, const attnc_array *given,
                                  int64_t heads, int may_be_one) {
    struct layout array;
    TRY(read_layout(b, label, 0, given, &array));
    if (may_be_one && (array.ndim == 0 || (array.ndim == 1 && array.shape[0] == 1 && heads > 1))) {
        array.ndim = 1;
        array.shape[0] = heads;
        array.strides[0] = 0;
    }
    TRY(expect(b, &array, ATTNC_F32, 1, &heads));
    return name_elements(b, name, &array);
}

static attnc_status bind_scale(struct binding *b, int name, const char *label, attnc_optional number,
                               const char *array_label, const attnc_array *array, int is_scaled, int heads) {
    const char *reason = "this kernel takes no such scale; drop it";
    double value;
    float narrow;
    uint32_t word;
    if (!is_scaled) {
        TRY(exclude(b, is_set(number), label, reason));
        return exclude(b, is_given(array), array_label, reason);
    }
    if (is_given(array)) {
        TRY(exclude(b, is_set(number), label, "so was its array; drop one of them"));
        return bind_per_head(b, name, array_label, array, heads, 1);
    }
    TRY(read_number(b, label, number, 1, &value));
    narrow = (float)value;
    memcpy(&word, &narrow, sizeof word);
    add_constant(b, name, word);
    b->names[name].sizes[0] = heads;
    return ATTNC_OK;
}

#define BIND_SCALE(b, field, is_scaled, heads) \
    bind_scale(b, NAME_##field, #field, (b)->call->field, #field "s", &(b)->call->field##s, is_scaled, heads)

static attnc_status bind_token_scales(struct binding *b, const struct cache_format *format) {
    int64_t shape[] = {b->k.shape[0], b->k.shape[1], format->token_scales};
    struct bound *bound = &b->names[NAME_kv_scales];
    struct layout scales;
    TRY(exclude(b, is_set(b->call->k_scale), "k_scale",
                "this format has scales for each token; give k_scales"));
    TRY(read_layout(b, "k_scales", 0, &b->call->k_scales, &scales));
    TRY(expect(b, &scales, ATTNC_F32, 3, shape));
    TRY(name_elements(b, NAME_kv_scales, &scales));
    bound->sizes[3] = bound->sizes[2];
    bound->strides[3] = bound->strides[2];
    bound->sizes[2] = 1;
    bound->strides[2] = 0;
    return ATTNC_OK;
}

static attnc_status bind_sinks_and_scales(struct binding *b) {
    const struct cache_format *format = bundle.cache;
    int is_fp8 = bundle.kv_dtype == ATTNC_E4M3;
    if (bundle.sinks)
        TRY(bind_per_head(b, NAME_sinks, "sinks", &b->call->sinks, bundle.q_heads, 0));
    else
        TRY(EXCLUDE(b, sinks, "this kernel has none; build it with sinks=True"));
    TRY(BIND_SCALE(b, q_scale, bundle.dtype == ATTNC_E4M3, bundle.q_heads));
    if (format && format->token_scales && format->scales_at < 0)
        TRY(bind_token_scales(b, format));
    else
        TRY(BIND_SCALE(b, k_scale, is_fp8 && !(format && format->token_scales), bundle.kv_heads));
    return BIND_SCALE(b, v_scale, is_fp8 && !format, bundle.kv_heads);
}

static attnc_status bind_table(struct binding *b, int name, const struct table *table,
                               const attnc_array *given) {
    int64_t any[ATTNC_MAX_RANK];
    struct layout array;
    for (int axis = 0; axis < ATTNC_MAX_RANK; axis++) any[axis] = ANY_SIZE;
    if (table->row_length >= 0) any[table->ndim - 1] = table->row_length;
    TRY(read_layout(b, table->name, 1, given, &array));
    TRY(expect(b, &array, table->size_of_axis < 0 ? table->dtype : array.dtype, table->ndim, any));
    if (table->size_of_axis >= 0) {
        add_constant(b, name, (uint32_t)array.shape[table->size_of_axis]);
        return ATTNC_OK;
    }
    for (int axis = 0; axis < array.ndim; axis++) array.shape[axis] += array.shape[axis] == 0;
    return name_elements(b, name, &array);
}

static attnc_status bind_tables(struct binding *b) {
    static const attnc_array absent = {0};
    const attnc_call *call = b->call;
    const attnc_array *given[MOST_TABLES] = {0};
    if (call->table_count && !call->tables)
        return REFUSE(b->error, "tables is NULL, and table_count is %zu", call->table_count);
    for (size_t i = 0; i < call->table_count; i++) {
        const char *name = call->tables[i].name;
        int is_read = 0;
        if (!name) return REFUSE(b->error, "tables[%zu].name is NULL; give the table's name", i);
        for (int t = 0; t < bundle.table_count; t++) {
            if (strcmp(name, bundle.tables[t].name)) continue;
            if (given[t]) return REFUSE(b->error, "table \"%s\" is given twice; drop one", name);
            given[t] = &call->tables[i].array;
            is_read = 1;
        }
        if (!is_read)
            return REFUSE(b->error, "no function reads a table \"%s\"; the header lists them", name);
    }
    /* Contents first, then sizes, so that the constants lie as they do in Python. */
    for (int sizes = 0; sizes < 2; sizes++)
        for (int t = 0; t < bundle.table_count; t++)
            if ((bundle.tables[t].size_of_axis >= 0) == sizes)
                TRY(bind_table(b, FIRST_TABLE + t, &bundle.tables[t], given[t] ? given[t] : &absent));
    return ATTNC_OK;
}

static attnc_status bind_out(struct binding *b) {
    static const char *const inputs[] = {[NAME_q] = "q", [NAME_k] = "k", [NAME_v] = "v"};
    attnc_array dense = {.dtype = bundle.out_dtype, .ndim = b->q.ndim};
    struct layout out;
    memcpy(dense.shape, b->q.shape, sizeof dense.shape);
    dense.shape[dense.ndim - 1] = bundle.out_depth;
    TRY(read_layout(b, "out", 0, b->is_query && !is_given(&b->call->out) ? &dense : &b->call->out, &out));
    TRY(expect(b, &out, dense.dtype, dense.ndim, dense.shape));
    TRY(check_tma_can_address(b, &out));
    for (int axis = 0; axis < out.ndim; axis++)
        if (out.shape[axis] > 1 && out.strides[axis] == 0)
            return refuse_array(b, &out, "its elements share memory: give a fresh array");
    for (int name = 0; name < COUNT(inputs) && b->has_work && !b->is_query; name++)
        if (b->names[name].value == out.address)
            return REFUSE(b->error, "out is the same memory as %s; give another array", inputs[name]);
    name_tiled(b, NAME_out, &out);
    return ATTNC_OK;
}

static attnc_status bind_lse(struct binding *b) {
    struct layout lse, dense = {.ndim = 3, .shape = {bundle.ragged ? 1 : b->batch, bundle.q_heads}};
    if (!is_given(&b->call->lse)) return ATTNC_OK;
    TRY(exclude(b, !bundle.has_lse, "lse", "the program has no softmax; drop it"));
    dense.shape[2] = b->q.shape[b->q.ndim - 3];
    TRY(read_layout(b, "lse", 0, &b->call->lse, &lse));
    TRY(expect(b, &lse, ATTNC_F32, 3 - bundle.ragged, dense.shape + bundle.ragged));
    make_dense(&dense);
    for (int axis = 0; axis < lse.ndim; axis++)
        if (lse.address % 4 ||
            (lse.shape[axis] > 1 && lse.strides[axis] != dense.strides[axis + bundle.ragged]))
            return refuse_array(b, &lse, "it must be contiguous, and its address a multiple of 4");
    dense.address = lse.address;
    name_array(b, NAME_lse, &dense);
    return ATTNC_OK;
}

/* The caller may have been compiled with a later release's header, whose attnc_call has more fields.
 * A release that adds one must also accept the earlier sizes, and take what they lack as zeros. */
static attnc_status check_size(const attnc_call *call, attnc_error *error) {
    const size_t known = offsetof(attnc_call, table_count) + sizeof call->table_count, largest = 1 << 16;
    if (call->size < known || call->size > largest)
        return REFUSE(error, "the call's size is %zu; set it to sizeof(attnc_call)", call->size);
    for (size_t i = known; i < call->size; i++)
        if (((const char *)call)[i])
            return REFUSE(error, "the call sets a field that is newer than this bundle; build it again");
    return ATTNC_OK;
}

static attnc_status bind_call(struct binding *b, const attnc_call *call, int is_query, attnc_error *error) {
    memset(b, 0, sizeof *b);
    b->call = call;
    b->error = error;
    b->is_query = is_query;
    TRY(check_size(call, error));
    TRY(bind_queries(b));
    b->has_work = b->batch > 0 && !b->q.is_empty;
    TRY(bundle.cache ? bind_latent_cache(b, bundle.cache) : bind_keys(b));
    TRY(bind_numbers(b));
    TRY(bind_sinks_and_scales(b));
    TRY(bind_tables(b));
    TRY(bind_out(b));
    return bind_lse(b);
}
