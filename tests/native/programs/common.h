/* Helpers for the C programs in this folder. They compile with every version of trtrnn.h. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <trtrnn.h>

static trtrnn_error error;

static inline void check(trtrnn_status status) {
    if (status == TRTRNN_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static inline const trtrnn_op* find_op(const char* name) {
    const trtrnn_op* op;
    for (int32_t i = 0; (op = trtrnn_op_at(i)) && strcmp(op->name, name) != 0; ++i) continue;
    return op;
}

static inline void read_floats(float* values, int count) {
    for (int i = 0; i < count; ++i)
        if (scanf("%f", &values[i]) != 1) exit(2);
}

static inline void print_floats(const float* values, int count) {
    for (int i = 0; i < count; ++i) printf("%.9g\n", values[i]);
}
