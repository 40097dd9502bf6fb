/* Runs an Elman node through each function of the first release that takes a node or a problem.
 * Reads the weights and then the gates from standard input, and prints the outputs. */
#include "common.h"

enum { STEPS = 4, HIDDEN = 3, FORWARD = 0, TANH = 1 };

int main(void) {
    float weights[HIDDEN * HIDDEN], gates[STEPS * HIDDEN], y[STEPS * HIDDEN], h[HIDDEN];
    read_floats(weights, HIDDEN * HIDDEN);
    read_floats(gates, STEPS * HIDDEN);

    const trtrnn_attribute attributes[] = {{1, {HIDDEN}}, {1, {FORWARD}}, {1, {TANH}}};
    const trtrnn_tensor inputs[6] = {{TRTRNN_FLOAT32, 3, {STEPS, 1, HIDDEN}},
                                     {TRTRNN_FLOAT32, 2, {HIDDEN, HIDDEN}}};
    const trtrnn_problem problem = {
        {find_op("ElmanRecurrence"), attributes, 3}, inputs, 6, 2, TRTRNN_CPU};
    void* const data[8] = {gates, weights, NULL, NULL, NULL, NULL, y, h};

    trtrnn_rule rules[8];
    trtrnn_tensor outputs[2];
    size_t workspace_bytes, prepared_bytes;
    check(trtrnn_shape_rules(&problem.node, rules, 8, &error));
    check(trtrnn_plan(&problem, outputs, &workspace_bytes, &error));
    if (rules[7].axes[2].factor != HIDDEN || outputs[1].shape[2] != HIDDEN) return 3;

    check(trtrnn_prepare(&problem, data, NULL, &prepared_bytes, &error));
    void *prepared = malloc(prepared_bytes), *workspace = malloc(workspace_bytes);
    check(trtrnn_prepare(&problem, data, prepared, &prepared_bytes, &error));
    const trtrnn_executor executor = {NULL, NULL, NULL, 1, prepared};
    check(trtrnn_run(&problem, data, workspace, workspace_bytes, &executor, &error));
    print_floats(y, STEPS * HIDDEN);
    free(prepared);
    free(workspace);
    return 0;
}
