/* Evaluates formulas as Python does: quotients round down, and `and` and `or` give one of their operands. */

struct value {
    wide integer;
    double real;
    int is_real;
};

/* What a name stands for. An array's value is its address. */
struct bound {
    int is_bound, is_array, is_in_place, borrows;
    struct value value;
    int64_t sizes[ATTNC_MAX_RANK], strides[ATTNC_MAX_RANK];
};

struct evaluation {
    attnc_error *error;
    struct bound names[NAME_COUNT];
    uint64_t stand_in; /* unless it is 0, every array that is present has this address */
    int failed; /* by a division by zero, or an integer past 128 bits */
    unsigned char is_known[NODE_COUNT];
    struct value values[NODE_COUNT];
};

/* Forgets the values of formulas, as it must once a name has changed. */
static void start_evaluation(struct evaluation *e, uint64_t stand_in) {
    e->stand_in = stand_in;
    e->failed = 0;
    memset(e->is_known, 0, sizeof e->is_known);
}

static struct value of_integer(wide integer) { return (struct value){.integer = integer}; }

static struct value of_real(double real) { return (struct value){.real = real, .is_real = 1}; }

static void bind_name(struct evaluation *e, int name, struct value value) {
    e->names[name].is_bound = 1;
    e->names[name].value = value;
}

static double as_real(struct value x) { return x.is_real ? x.real : (double)x.integer; }

static int is_true(struct value x) { return x.is_real ? x.real != 0 : x.integer != 0; }

static int is_less(struct value x, struct value y) {
    return x.is_real || y.is_real ? as_real(x) < as_real(y) : x.integer < y.integer;
}

static int is_equal(struct value x, struct value y) {
    return x.is_real || y.is_real ? as_real(x) == as_real(y) : x.integer == y.integer;
}

static double real_arithmetic(struct evaluation *e, enum op op, double x, double y) {
    if (op == OP_ADD) return x + y;
    if (op == OP_SUBTRACT) return x - y;
    if (op == OP_MULTIPLY) return x * y;
    e->failed |= y == 0;
    return y == 0 ? 0 : x / y;
}

static wide integer_arithmetic(struct evaluation *e, enum op op, wide x, wide y) {
    wide result = 0, remainder;
    int is_negative;
    if (op == OP_ADD || op == OP_SUBTRACT || op == OP_MULTIPLY) {
        e->failed |= op == OP_ADD        ? __builtin_add_overflow(x, y, &result)
                     : op == OP_SUBTRACT ? __builtin_sub_overflow(x, y, &result)
                                         : __builtin_mul_overflow(x, y, &result);
        return result;
    }
    if (y == 0 || (y == -1 && __builtin_sub_overflow((wide)0, x, &result))) {
        e->failed = 1;
        return 0;
    }
    result = x / y;
    remainder = x - result * y;
    is_negative = (x < 0) != (y < 0);
    if (op == OP_MODULO) return remainder && is_negative ? remainder + y : remainder;
    if (op == OP_FLOOR_DIVIDE) return result - (remainder && is_negative);
    return result + (remainder && !is_negative);
}

static struct value evaluate(struct evaluation *e, int formula);

static struct value compute(struct evaluation *e, const struct node *node) {
    const struct bound *names = e->names;
    const int *args = node->args;
    struct value x, y;
    switch (node->op) {
    case OP_INTEGER: return of_integer(node->integer);
    case OP_REAL: return of_real(node->real);
    case OP_NAME: return e->stand_in && names[args[0]].is_array ? of_integer(e->stand_in) : names[args[0]].value;
    case OP_SIZE: return of_integer(names[args[0]].sizes[args[1]]);
    case OP_STRIDE: return of_integer(names[args[0]].strides[args[1]]);
    default: break;
    }
    x = evaluate(e, args[0]);
    if (node->op == OP_IF) return evaluate(e, args[is_true(x) ? 1 : 2]);
    if (node->op == OP_AND) return is_true(x) ? evaluate(e, args[1]) : x;
    if (node->op == OP_OR) return is_true(x) ? x : evaluate(e, args[1]);
    y = evaluate(e, args[1]);
    switch (node->op) {
    case OP_MIN: return is_less(y, x) ? y : x;
    case OP_MAX: return is_less(x, y) ? y : x;
    case OP_EQUAL: return of_integer(is_equal(x, y));
    case OP_UNEQUAL: return of_integer(!is_equal(x, y));
    case OP_LESS: return of_integer(is_less(x, y));
    case OP_AT_MOST: return of_integer(is_less(x, y) || is_equal(x, y));
    case OP_GREATER: return of_integer(is_less(y, x));
    case OP_AT_LEAST: return of_integer(is_less(y, x) || is_equal(x, y));
    default: break;
    }
    if (x.is_real || y.is_real || node->op == OP_DIVIDE)
        return of_real(real_arithmetic(e, node->op, as_real(x), as_real(y)));
    return of_integer(integer_arithmetic(e, node->op, x.integer, y.integer));
}

static struct value evaluate(struct evaluation *e, int formula) {
    if (!e->is_known[formula]) {
        e->values[formula] = compute(e, &bundle.nodes[formula]);
        e->is_known[formula] = 1;
    }
    return e->values[formula];
}

/* Gives the low 64 bits of a value that must be an integer from `least` to `most`. */
static attnc_status evaluate_integer(struct evaluation *e, int formula, wide least, wide most,
                                     const char *what, uint64_t *bits) {
    struct value x = evaluate(e, formula);
    *bits = (uint64_t)x.integer;
    if (e->failed) return REFUSE(e->error, "%s cannot be computed for this call; split it up", what);
    if (x.is_real || x.integer < least || x.integer > most)
        return REFUSE(e->error, "%s is %.0f, outside %.0f to %.0f; split the call into smaller ones",
                      what, as_real(x), (double)least, (double)most);
    return ATTNC_OK;
}
