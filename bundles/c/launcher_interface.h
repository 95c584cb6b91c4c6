/* What all bundles share. Later releases only add to it, so headers of any releases can be included together.
 */
#ifndef ATTNC_INTERFACE_H
#define ATTNC_INTERFACE_H

#include <stddef.h>
#include <stdint.h>

#define ATTNC_MAX_RANK 8

struct CUstream_st; /* CUstream and cudaStream_t point to one */

typedef enum attnc_status {
    ATTNC_OK = 0,
    ATTNC_BAD_ARGUMENT = 1, /* nothing was launched */
    ATTNC_WRONG_GPU = 2,
    ATTNC_DRIVER_ERROR = 3
} attnc_status;

/* Every function that takes one also takes NULL. */
typedef struct attnc_error {
    char message[1024];
} attnc_error;

enum {
    ATTNC_BOOL = 1,
    ATTNC_I8 = 2,
    ATTNC_U8 = 3,
    ATTNC_I16 = 4,
    ATTNC_I32 = 5,
    ATTNC_I64 = 6,
    ATTNC_E4M3 = 7,
    ATTNC_F16 = 8,
    ATTNC_BF16 = 9,
    ATTNC_F32 = 10,
    ATTNC_F64 = 11
};

/* An array in the GPU's memory. All zeros means that it is not given. */
typedef struct attnc_array {
    const void *data;
    int32_t dtype; /* ATTNC_BF16, ATTNC_I32, ... */
    int32_t ndim;
    int64_t shape[ATTNC_MAX_RANK];
    const int64_t *strides; /* ndim of them, in elements, on the host; NULL if it is contiguous */
} attnc_array;

typedef struct attnc_table {
    const char *name; /* UTF-8 */
    attnc_array array;
} attnc_table;

/* A number that has a default. Set it with attnc_number(). */
typedef struct attnc_optional {
    double value;
    int64_t given;
} attnc_optional;

static inline attnc_optional attnc_number(double value) {
    attnc_optional number = {value, 1};
    return number;
}

/* The arguments of attnc.attention. Start from zeros, set `size`, and then set what the call needs.
 * For MLA decode, `k` is kv_cache, and `k_scale` or `k_scales` is kv_scale. */
typedef struct attnc_call {
    size_t size; /* sizeof(attnc_call) */
    attnc_array q, k, v, out;
    attnc_array lse; /* written if it is given */
    attnc_array cu_seqlens_q, cu_seqlens_k, q_lens, kv_lens, cache_lens, page_table, sinks;
    attnc_optional scale;
    attnc_optional q_offset, kv_offset, q_scale, k_scale, v_scale; /* each as one number, */
    attnc_array q_offsets, kv_offsets, q_scales, k_scales, v_scales; /* or as an array */
    int64_t num_splits; /* 0 lets the kernel choose */
    const attnc_table *tables;
    size_t table_count;
    const attnc_table *arrays; /* those with no field above, such as "out1", a program's second output */
    size_t array_count;
    attnc_optional max_q_len; /* the most queries that a sequence has */
    attnc_optional dropout_p; /* its seed is "dropout_seed" in `arrays` */
} attnc_call;

#endif

/* Outside the guard, which an earlier release's header may have set. */
#ifndef ATTNC_E5M2
#define ATTNC_E5M2 12
#endif

#ifndef ATTNC_GRADIENTS_H
#define ATTNC_GRADIENTS_H

/* What a backward call takes beside the forward one. Start from zeros, and set `size`. */
typedef struct attnc_gradients {
    size_t size;                     /* sizeof(attnc_gradients) */
    attnc_array d_out;               /* read */
    attnc_array d_lse;               /* read if it is given */
    attnc_array d_q, d_k, d_v;       /* written, and shaped and typed as their inputs */
    attnc_array d_sinks;             /* written, if the kernel has sinks */
    const attnc_table *d_tables;     /* written: one for each floating table, under its name */
    size_t d_table_count;
    const attnc_table *d_arrays;     /* those with no field above, such as "d_out1" */
    size_t d_array_count;
} attnc_gradients;

#endif
