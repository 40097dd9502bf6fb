/* Streams frames through an Elman node with a handle, as the comment at the top of trtrnn.h says.
 * Reads the weights and then each frame's gates from standard input, and prints the outputs. */
#include "common.h"

enum { STEPS = 4, HIDDEN = 3, FORWARD = 0, TANH = 1 };

int main(void) {
    float weights[HIDDEN * HIDDEN], gates[HIDDEN], y[HIDDEN], states[2][HIDDEN] = {{0}};
    read_floats(weights, HIDDEN * HIDDEN);

    const int64_t hidden_size = HIDDEN, direction = FORWARD, activation = TANH;
    const trtrnn_attribute_view attributes[] = {
        {1, &hidden_size}, {1, &direction}, {1, &activation}};
    trtrnn_handle* handle;
    check(trtrnn_handle_create(find_op("ElmanRecurrence"), attributes, 3, TRTRNN_CPU, &handle,
                               &error));

    const trtrnn_tensor frame = {TRTRNN_FLOAT32, 3, {1, 1, HIDDEN}};
    const trtrnn_tensor matrix = {TRTRNN_FLOAT32, 2, {HIDDEN, HIDDEN}};
    const trtrnn_tensor inputs[6] = {[0] = frame, [1] = matrix, [4] = frame};
    trtrnn_tensor outputs[2];
    size_t workspace_bytes;
    check(trtrnn_handle_plan(handle, inputs, 6, outputs, 2, &workspace_bytes, &error));
    void* workspace = malloc(workspace_bytes);

    void* data[8] = {[0] = gates, [1] = weights, [6] = y};
    check(trtrnn_handle_pack(handle, data, 6, &error));

    const trtrnn_executor executor = {0};
    for (int step = 0; step < STEPS; ++step) {
        read_floats(gates, HIDDEN);
        data[4] = states[step % 2];
        data[7] = states[1 - step % 2];
        check(trtrnn_handle_run(handle, data, 8, workspace, workspace_bytes, &executor, &error));
        print_floats(y, HIDDEN);
    }
    trtrnn_handle_destroy(handle);
    free(workspace);
    return 0;
}
