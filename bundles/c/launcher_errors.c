/* Error messages. */

#define TRY(step) \
    do { \
        attnc_status status_ = (step); \
        if (status_ != ATTNC_OK) return status_; \
    } while (0)

#define REFUSE(error, ...) (report(error, __VA_ARGS__), ATTNC_BAD_ARGUMENT)

__attribute__((format(printf, 2, 3))) static void report(attnc_error *error, const char *format, ...) {
    va_list values;
    int used;
    if (!error) return;
    used = snprintf(error->message, sizeof error->message, "%.100s: ", bundle.name);
    va_start(values, format);
    vsnprintf(error->message + used, sizeof error->message - (size_t)used, format, values);
    va_end(values);
}

static const struct {
    const char *name;
    int bytes;
} dtypes[] = {
    [ATTNC_BOOL] = {"bool", 1}, [ATTNC_I8] = {"i8", 1},   [ATTNC_U8] = {"u8", 1},
    [ATTNC_I16] = {"i16", 2},   [ATTNC_I32] = {"i32", 4}, [ATTNC_I64] = {"i64", 8},
    [ATTNC_E4M3] = {"e4m3", 1}, [ATTNC_F16] = {"f16", 2}, [ATTNC_BF16] = {"bf16", 2},
    [ATTNC_F32] = {"f32", 4},   [ATTNC_F64] = {"f64", 8}, [ATTNC_E5M2] = {"e5m2", 1},
};

#define ANY_SIZE (-1)

struct text {
    char letters[16 + 24 * ATTNC_MAX_RANK];
};

/* Writes, say, "bf16[2, any, 8]". */
static const char *show(struct text *text, int dtype, int ndim, const int64_t *shape) {
    char *next = text->letters, *end = next + sizeof text->letters;
    next += snprintf(next, (size_t)(end - next), "%s[", dtypes[dtype].name);
    for (int axis = 0; axis < ndim; axis++) {
        const char *comma = axis ? ", " : "";
        if (shape[axis] == ANY_SIZE)
            next += snprintf(next, (size_t)(end - next), "%sany", comma);
        else
            next += snprintf(next, (size_t)(end - next), "%s%lld", comma, (long long)shape[axis]);
    }
    snprintf(next, (size_t)(end - next), "]");
    return text->letters;
}
