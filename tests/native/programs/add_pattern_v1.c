/* Runs the test op AddPattern as a program would that knows only its first attribute. The argument
 * is that attribute's count. Reads x from standard input, and prints y. */
#include "common.h"

enum { LENGTH = 7 };

int main(int count, char** arguments) {
    if (count != 2) return 2;
    float x[LENGTH], y[LENGTH];
    read_floats(x, LENGTH);

    const trtrnn_attribute pattern = {atoi(arguments[1]), {5, 6, 7}};
    const trtrnn_tensor input = {TRTRNN_FLOAT32, 1, {LENGTH}};
    const trtrnn_problem problem = {{find_op("AddPattern"), &pattern, 1}, &input, 1, 1, TRTRNN_CPU};
    const trtrnn_executor executor = {0};
    void* const data[] = {x, y};
    check(trtrnn_run(&problem, data, NULL, 0, &executor, &error));
    print_floats(y, LENGTH);
    return 0;
}
