/* The types of the tables that describe a bundle. A formula is the number of its node. */

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if !defined(__SIZEOF_INT128__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "compile this with GCC or Clang, for a 64-bit little-endian host"
#endif

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Python's integers do not overflow, and a formula's may pass 64 bits on the way to its value. */
__extension__ typedef __int128 wide;

/* The names that formulas read. An array's name stands for its address. */
enum name {
    NAME_q, NAME_k, NAME_v, NAME_out, NAME_lse, NAME_k_rope, NAME_kv_scales, NAME_sinks,
    NAME_q_scale, NAME_k_scale, NAME_v_scale, NAME_q_lens, NAME_kv_lens, NAME_q_offsets, NAME_kv_offsets,
    NAME_cu_seqlens_q, NAME_cu_seqlens_k, NAME_page_table, NAME_workspace,
    NAME_batch, NAME_sm_count, NAME_l2_bytes, NAME_num_splits, NAME_q_offset, NAME_kv_offset,
    NAME_has_q_offset, NAME_adds_new_keys,
    NAME_max_q_len, NAME_total_q, NAME_max_kv_len, NAME_return_partials, NAME_ragged_keys,
    FIRST_TABLE
};

enum op {
    OP_INTEGER, OP_REAL, OP_SCALE, OP_NAME, OP_SIZE, OP_STRIDE, OP_IF, OP_AND, OP_OR, OP_MIN, OP_MAX,
    OP_EQUAL, OP_UNEQUAL, OP_LESS, OP_AT_MOST, OP_GREATER, OP_AT_LEAST,
    OP_ADD, OP_SUBTRACT, OP_MULTIPLY, OP_DIVIDE, OP_FLOOR_DIVIDE, OP_CEILING_DIVIDE, OP_MODULO
};

struct node {
    enum op op;
    int args[3]; /* other nodes, or a name and an axis */
    int64_t integer;
    double real;
};

struct map {
    int element_bytes, swizzle, rank;
    int dims[5], strides[4];
    uint32_t box[5];
};

struct parameter {
    enum { KIND_I32, KIND_I64, KIND_F32, KIND_POINTER, KIND_MAP } kind;
    int value; /* for a map, its address */
    const struct map *map;
};

struct launch {
    const char *function;
    int grid[3];
    int threads, shared_bytes, cluster, overlaps;
    int parameter_count;
    const struct parameter *parameters;
};

struct entry {
    uint64_t flags; /* it serves the calls for which just these rules hold */
    const uint64_t *cubin, *ptx;
    int workspace_bytes, zeroed_bytes;
    int launch_count;
    const struct launch *launches;
};

struct target {
    const char *name;
    int major, minor;
    int is_portable; /* a later GPU's driver compiles its PTX */
    int rule_count;
    const int *rules;
    int entry_count;
    const struct entry *entries;
};

struct table {
    const char *name;
    int dtype, ndim;
    int size_of_axis; /* unless it is -1, the kernel reads this size in place of the contents */
    int row_length;   /* unless it is -1, the size of the last axis, which is compiled in */
};

struct cache_format {
    const char *name;
    int dtype, depth, width;
    int rotary_at, rotary_depth, scales_at; /* a byte of the row, or -1 */
    int token_scales;
};

struct bundle {
    const char *name, *target_names;
    int q_heads, kv_heads, head_dim, v_head_dim, out_depth;
    int page_size, max_q_len; /* 0 for none */
    int dtype, kv_dtype, out_dtype;
    int ragged, sinks, reads_v, has_lse;
    double default_scale;
    const struct cache_format *cache; /* an MLA decode has one */
    int table_count, target_count;
    const struct table *tables;
    const struct target *targets; /* the newest GPU first */
    const struct node *nodes;
};
