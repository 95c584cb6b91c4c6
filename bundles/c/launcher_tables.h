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

/* The names that the launcher itself binds or reads. The bundle's others follow. */
enum name { NAME_WORKSPACE, NAME_SM_COUNT, NAME_L2_BYTES, NAME_HAS_WORK };

enum op {
    OP_INTEGER, OP_REAL, OP_NAME, OP_SIZE, OP_STRIDE, OP_IF, OP_AND, OP_OR, OP_MIN, OP_MAX,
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

enum direction { FORWARD, BACKWARD, DIRECTIONS };

struct entry {
    enum direction direction;
    uint64_t flags; /* it serves the calls for which just these rules hold */
    const uint64_t *cubin, *ptx;
    int workspace_bytes;
    int launch_count;
    const struct launch *launches;
};

struct target {
    const char *name;
    int major, minor;
    int is_portable; /* a later GPU's driver compiles its PTX */
    struct {
        int count;
        const int *formulas;
    } rules[DIRECTIONS];
    int entry_count;
    const struct entry *entries;
};

/* What the caller gave. A forward call's gradients are zeros. */
struct given {
    attnc_call call;
    attnc_gradients gradients;
};

/* Where that has an argument: in a field, or in one of its lists, under `key`. */
enum source {
    FROM_FIELD, FROM_REAL, FROM_INTEGER, FROM_SPLITS, FROM_TABLES, FROM_ARRAYS, FROM_D_TABLES, FROM_D_ARRAYS
};

struct argument {
    const char *label, *key;
    enum source source;
    size_t offset;
    int has, value; /* the names that it binds; an array's value is its rank */
};

struct extent {
    int name;     /* or -1 */
    int64_t size; /* what is added to the name; with no name, the size, or -1 for any */
    enum { GIVEN_ALWAYS, GIVEN_NEVER, GIVEN_OPTIONAL, GIVEN_BROADCAST } given;
};

/* attnc's runtime/signature.py explains these. */
struct declaration {
    enum { DECLARES_ARRAY, DECLARES_NUMBER, DECLARES_REFUSAL } kind;
    int when, name;
    int argument, value; /* -1 for none */
    int dtype, accepted_dtypes, tiled, in_words, opaque, rank;
    enum { ACCESS_READ, ACCESS_WRITE, ACCESS_SHAPE } access;
    struct extent extents[ATTNC_MAX_RANK];
    const char *message;
    int value_count, values[4];
};

struct bundle {
    const char *name, *target_names;
    int target_count;
    const struct argument *arguments;
    struct {
        int count;
        const struct declaration *declarations;
    } signatures[DIRECTIONS];
    const struct target *targets; /* the newest GPU first */
    const struct node *nodes;
};
