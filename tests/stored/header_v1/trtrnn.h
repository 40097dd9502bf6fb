/* The C interface of the trtrnn kernels.
 *
 * A host looks an op up in the table, describes a problem, asks trtrnn_plan for the output shapes
 * and the workspace size, allocates both, and calls trtrnn_run. No function throws, aborts,
 * allocates device memory or synchronizes, and all may be called from several threads at once.
 * Tensors are dense and row-major, and no output may overlap another tensor.
 */
#ifndef TRTRNN_H
#define TRTRNN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TRTRNN_API __attribute__((visibility("default")))
#define TRTRNN_MAX_RANK 8

typedef enum {
    TRTRNN_OK = 0,
    TRTRNN_INVALID_ARGUMENT = 1,
    TRTRNN_INVALID_TYPE = 2,
    TRTRNN_FAILED = 3 /* the arguments are right, but the machine or this build cannot run them */
} trtrnn_status;

/* Filled in when a function does not return TRTRNN_OK. May be passed as NULL. */
typedef struct {
    char message[512];
} trtrnn_error;

/* The numbers are those of ONNX's TensorProto.DataType. */
enum {
    TRTRNN_ABSENT = 0,
    TRTRNN_FLOAT32 = 1,
    TRTRNN_INT32 = 6,
    TRTRNN_FLOAT16 = 10,
    TRTRNN_FLOAT64 = 11,
    TRTRNN_BFLOAT16 = 16
};

/* ---- The op table ---- */

/* How a tensor's type follows from that of the op's first input. */
enum {
    TRTRNN_ROLE_DATA = 0,  /* the same */
    TRTRNN_ROLE_STATE = 1, /* float64 for float64, otherwise float32 */
    TRTRNN_ROLE_MASK = 2   /* int32 */
};

typedef struct {
    const char* name;
    int32_t role;
} trtrnn_port;

typedef struct {
    const char* name;
    int32_t is_list;
    int64_t min, max;
} trtrnn_attribute_spec;

typedef struct {
    const char* name;
    /* Non-zero for an ONNX node and TensorRT plugin, whose signature only ever grows. The other
     * ops serve the PyTorch binding and may change with it. */
    int32_t is_node;
    int32_t input_count, output_count, attribute_count;
    const trtrnn_port* inputs;
    const trtrnn_port* outputs;
    const trtrnn_attribute_spec* attributes;
    uint32_t prepared_inputs; /* bit i is set if trtrnn_prepare reads input i */
} trtrnn_op;

/* NULL past the end of the table. Indices may differ between versions; names do not. */
TRTRNN_API const trtrnn_op* trtrnn_op_at(int32_t index);

/* The type of a port of this role when the op's first input has type `dtype`. */
TRTRNN_API int32_t trtrnn_role_dtype(int32_t role, int32_t dtype);

/* ---- Shapes as rules, for hosts whose sizes are symbols ---- */

/* An integer attribute has a count of 1, a missing one a count of 0. */
typedef struct {
    int32_t count;
    int64_t values[TRTRNN_MAX_RANK];
} trtrnn_attribute;

typedef struct {
    const trtrnn_op* op;
    const trtrnn_attribute* attributes; /* in the table's order */
    int32_t attribute_count;
} trtrnn_node;

/* A size: `factor` times that of axis `axis` of input `input`, or `factor` alone if input < 0. */
typedef struct {
    const char* name;
    int64_t factor;
    int32_t input, axis;
    int32_t broadcasts; /* a size of 1 is accepted too */
} trtrnn_axis;

typedef struct {
    int32_t rank;
    /* Such an input may be absent. A host that cannot leave it out passes a tensor full of `fill`,
     * of size 1 along the axes that broadcast. */
    int32_t optional, fill;
    trtrnn_axis axes[TRTRNN_MAX_RANK];
} trtrnn_rule;

/* Checks the attributes, and writes one rule for each input, then one for each output. */
TRTRNN_API trtrnn_status trtrnn_shape_rules(const trtrnn_node* node, trtrnn_rule* rules,
                                            int32_t rule_count, trtrnn_error* error);

/* ---- Running ---- */

enum { TRTRNN_CPU = 0, TRTRNN_CUDA = 1 };

typedef struct {
    int32_t dtype, rank;
    int64_t shape[TRTRNN_MAX_RANK];
} trtrnn_tensor;

typedef struct {
    trtrnn_node node;
    const trtrnn_tensor* inputs; /* in the table's order */
    int32_t input_count, output_count;
    int32_t device;
} trtrnn_problem;

/* Checks the problem, and writes its outputs' types and shapes and the workspace that it needs.
 * A node's workspace never shrinks when an input grows. */
TRTRNN_API trtrnn_status trtrnn_plan(const trtrnn_problem* problem, trtrnn_tensor* outputs,
                                     size_t* workspace_bytes, trtrnn_error* error);

typedef void (*trtrnn_task)(void* closure, size_t index);

typedef struct {
    /* CUDA: a cudaStream_t of the calling thread's current device. */
    void* stream;
    /* CPU: calls task(closure, i) once for each i < count, in any order and on any threads, and
     * returns 0 when all have finished. NULL keeps the work on the calling thread. */
    int32_t (*parallel_for)(void* pool, int32_t threads, trtrnn_task task, void* closure,
                            size_t count);
    void* pool;
    int32_t threads;      /* how many ways the work is worth splitting */
    const void* prepared; /* from trtrnn_prepare, or NULL */
} trtrnn_executor;

/* Checks the problem again and runs it; on CUDA, enqueues it. `data` holds the address of each
 * input, then of each output. The workspace is aligned to 16 bytes and may hold anything. */
TRTRNN_API trtrnn_status trtrnn_run(const trtrnn_problem* problem, void* const* data,
                                    void* workspace, size_t workspace_bytes,
                                    const trtrnn_executor* executor, trtrnn_error* error);

/* Optional, for a host that knows the op's prepared_inputs to be constant: does once what each run
 * would otherwise do with them. With `prepared` NULL it only writes the size to `bytes`, which is 0
 * if there is nothing to gain. The result serves every run in this process with the same node,
 * type, device and constants, from the address that it was written to. */
TRTRNN_API trtrnn_status trtrnn_prepare(const trtrnn_problem* problem, void* const* data,
                                        void* prepared, size_t* bytes, trtrnn_error* error);

/* "avx512", "avx2" or "baseline": the best that this CPU runs, capped by the environment variable
 * TRTRNN_CPU_LEVEL as it stood at first use. NULL if the variable holds anything else. */
TRTRNN_API const char* trtrnn_cpu_level(void);

#ifdef __cplusplus
}
#endif

#endif
