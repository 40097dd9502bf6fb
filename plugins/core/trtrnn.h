/* The C interface of the trtrnn kernels.
 *
 * An op, such as "LstmRecurrence", is an entry of the op table. A node is an op together with the
 * values of its attributes. To run a node:
 *
 *   1. Find the op by its name among the entries that trtrnn_op_at returns.
 *   2. Make a handle from the op and its attributes, with trtrnn_handle_create.
 *   3. Give the inputs' types and shapes to trtrnn_handle_plan, then allocate the outputs and the
 *      workspace that it describes.
 *   4. If the weights are constant, call trtrnn_handle_pack once.
 *   5. Call trtrnn_handle_run for each sequence or frame. Repeat step 3 when a shape changes.
 *   6. Free the handle with trtrnn_handle_destroy.
 *
 * Tensors are dense and row-major. No output may overlap another tensor, so a stream needs two
 * buffers for each state, which it swaps after every frame. No function throws, aborts, allocates
 * device memory or synchronizes with a GPU. All may be called from several threads at once, except
 * as trtrnn_handle describes.
 *
 * Programs compiled against this header keep working with later versions of the library.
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

/* ---- Errors ---- */

typedef enum {
    TRTRNN_OK = 0,
    TRTRNN_INVALID_ARGUMENT = 1,
    TRTRNN_INVALID_TYPE = 2, /* a tensor has the wrong element type */
    TRTRNN_FAILED = 3 /* the arguments are right, but the machine or this build cannot run them */
} trtrnn_status;

/* A function that does not return TRTRNN_OK writes the reason here, as a null-terminated string.
 * Pass NULL for `error` if you do not want it. */
typedef struct {
    char message[512];
} trtrnn_error;

/* ---- Tensors and devices ---- */

/* The element types have the numbers of ONNX's TensorProto.DataType. */
enum {
    TRTRNN_ABSENT = 0, /* marks an optional input that is left out */
    TRTRNN_FLOAT32 = 1,
    TRTRNN_INT8 = 3, /* only for the weights of a layer */
    TRTRNN_INT32 = 6,
    TRTRNN_FLOAT16 = 10,
    TRTRNN_FLOAT64 = 11,
    TRTRNN_BFLOAT16 = 16
};

/* Describes a tensor's element type and shape. Its address is passed separately. */
typedef struct {
    int32_t dtype, rank;
    int64_t shape[TRTRNN_MAX_RANK];
} trtrnn_tensor;

/* The device holds a node's tensors and workspace, and runs its kernels. */
enum { TRTRNN_CPU = 0, TRTRNN_CUDA = 1 };

typedef void (*trtrnn_task)(void* closure, size_t index);

/* Says where a run does its work. The library starts no threads of its own. An executor that is
 * all zeros uses the calling thread on the CPU, and the default stream on CUDA. */
typedef struct {
    /* On CUDA, kernels go to this cudaStream_t of the calling thread's current device. */
    void* stream;
    /* On the CPU, this function must call task(closure, i) once for each i < count, in any order
     * and on any threads, and return 0 when all have finished. Any other result fails the run. If
     * it is NULL, the calling thread does all the work. */
    int32_t (*parallel_for)(void* pool, int32_t threads, trtrnn_task task, void* closure,
                            size_t count);
    void* pool;           /* is passed on to parallel_for */
    int32_t threads;      /* how many threads parallel_for has; is passed on to it too */
    const void* prepared; /* NULL, or for trtrnn_run only, what trtrnn_prepare wrote */
} trtrnn_executor;

/* ---- The op table ---- */

/* A tensor's role says how its element type follows from that of the op's first input. */
enum {
    TRTRNN_ROLE_DATA = 0,  /* it has the same type */
    TRTRNN_ROLE_STATE = 1, /* it is float64 if the first input is, and float32 otherwise */
    TRTRNN_ROLE_MASK = 2,  /* it is always int32 */
    /* It is float32, float16 or int8, as the attribute weight_type is 0, 1 or 2. */
    TRTRNN_ROLE_WEIGHT = 3
};

/* Describes one input or output of an op. */
typedef struct {
    const char* name;
    int32_t role;
} trtrnn_port;

/* These are the non-zero values of `is_list`. */
enum {
    TRTRNN_SHORT_LIST = 1, /* the list has 1 to TRTRNN_MAX_RANK integers */
    TRTRNN_LONG_LIST = 2   /* the list has any number of integers from 1 on */
};

/* Describes one attribute of an op, which is an integer or a list of integers. */
typedef struct {
    const char* name;
    int32_t is_list;  /* 0 for a single integer */
    int64_t min, max; /* each integer must lie in this range, ends included */
} trtrnn_attribute_spec;

/* These are the non-zero values of `is_node`. */
enum {
    TRTRNN_PLUGIN_NODE = 1, /* it runs on both devices, and is also a TensorRT plugin */
    TRTRNN_LAYER_NODE = 2   /* it includes its input product, and runs in float32 on the CPU only */
};

/* Describes an op. Every array of inputs, outputs or attributes that you pass to a function must
 * follow the order that is given here. */
typedef struct {
    const char* name;
    /* This is non-zero if the op is also an ONNX node. A later version may append attributes with
     * defaults to such an op, and changes nothing else in its signature. The other ops serve the
     * PyTorch binding, and may change in any way. */
    int32_t is_node;
    int32_t input_count, output_count, attribute_count;
    const trtrnn_port* inputs;
    const trtrnn_port* outputs;
    const trtrnn_attribute_spec* attributes;
    /* Bit i is set if input i is a weight, or a layer's scale or bias, that trtrnn_handle_pack and
     * trtrnn_prepare read. */
    uint32_t prepared_inputs;
} trtrnn_op;

/* Returns an entry of the op table, or NULL past its end. Find an op by its name, because its index
 * may differ between versions. */
TRTRNN_API const trtrnn_op* trtrnn_op_at(int32_t index);

/* Returns the element type of a port with this role when the op's first input has type `dtype`.
 * For TRTRNN_ROLE_WEIGHT it is float32, the type at a weight_type of 0. */
TRTRNN_API int32_t trtrnn_role_dtype(int32_t role, int32_t dtype);

/* Points to the value of one attribute. A single integer has a count of 1. A count of 0 leaves the
 * attribute out, which gives it its default, and is an error if it has none. */
typedef struct {
    int32_t count;
    const int64_t* values;
} trtrnn_attribute_view;

/* Writes the default of the op's attribute number `index` to `value`, with a count of 0 if the
 * attribute is required. The integers last as long as the library. Attributes with defaults come
 * after all required ones, and a default is the same in every version that has it. */
TRTRNN_API trtrnn_status trtrnn_attribute_default(const trtrnn_op* op, int32_t index,
                                                  trtrnn_attribute_view* value,
                                                  trtrnn_error* error);

/* ---- Shape rules ----
 *
 * The rules give every shape of a node in terms of its inputs' sizes. You need them only if those
 * sizes are symbols, as they are in a graph compiler. */

/* Gives the size of one axis: `factor` times the size of axis number `axis` of input number
 * `input`, or `factor` alone if `input` is negative. */
typedef struct {
    const char* name;
    int64_t factor;
    int32_t input, axis;
    int32_t broadcasts; /* if this is non-zero, a size of 1 is accepted too */
} trtrnn_axis;

/* Gives the shape of one input or output. */
typedef struct {
    int32_t rank;
    /* If `optional` is non-zero, the input may be TRTRNN_ABSENT. A tensor that is full of `fill`
     * has the same effect, and may have a size of 1 along the axes that broadcast. */
    int32_t optional, fill;
    trtrnn_axis axes[TRTRNN_MAX_RANK];
} trtrnn_rule;

/* ---- Handles ---- */

/* A handle holds a node's checked attributes, its plan for one set of input shapes, and optionally
 * its packed weights. It keeps none of the pointers that you pass to it, and no state between runs.
 *
 * Functions that take a const handle may use it from several threads at once, if each run has its
 * own outputs and workspace. While any other function uses a handle, no other thread may. Give each
 * thread a clone if their shapes differ. Once a function has returned, you may plan the handle
 * again or destroy it, even if its kernels are still queued on a GPU. */
typedef struct trtrnn_handle trtrnn_handle;

/* Checks and copies the attributes, and writes a new handle to `handle`, or NULL on failure.
 * Attributes that have defaults may be left off the end of the array. So pass the length of your
 * own array as `attribute_count`, and not op->attribute_count, which a later version may raise. */
TRTRNN_API trtrnn_status trtrnn_handle_create(const trtrnn_op* op,
                                              const trtrnn_attribute_view* attributes,
                                              int32_t attribute_count, int32_t device,
                                              trtrnn_handle** handle, trtrnn_error* error);

/* Writes a copy of the handle to `clone`, or NULL on failure. The copy starts with the same plan,
 * and shares the memory of the attributes and the packed weights. After that the two are
 * independent: planning, packing or destroying one does not affect the other. */
TRTRNN_API trtrnn_status trtrnn_handle_clone(const trtrnn_handle* handle, trtrnn_handle** clone,
                                             trtrnn_error* error);

/* Frees a handle. Does nothing if it is NULL. */
TRTRNN_API void trtrnn_handle_destroy(trtrnn_handle* handle);

/* Writes the shape rule of each input, then of each output. `rule_count` must be their total. */
TRTRNN_API trtrnn_status trtrnn_handle_rules(const trtrnn_handle* handle, trtrnn_rule* rules,
                                             int32_t rule_count, trtrnn_error* error);

/* Checks the inputs' types and shapes, and makes them those of the handle's later runs. Writes the
 * outputs' types and shapes, and the size of the workspace that a run needs.
 *
 * If the op is a node, its workspace never shrinks when an input grows, so one that is allocated
 * for the largest inputs serves them all. Planning allocates nothing, keeps the packed weights, and
 * only compares the inputs if they are the same as last time. A failure leaves the handle without a
 * plan until a later call succeeds. */
TRTRNN_API trtrnn_status trtrnn_handle_plan(trtrnn_handle* handle, const trtrnn_tensor* inputs,
                                            int32_t input_count, trtrnn_tensor* outputs,
                                            int32_t output_count, size_t* workspace_bytes,
                                            trtrnn_error* error);

/* Copies the weights into the layout that the kernels want, which each run would otherwise do
 * again. The handle must have a plan. `data` holds an address for each input, of which only the
 * op's prepared_inputs are read. Where packing gains nothing, as on CUDA, no copy is made.
 *
 * Runs must still pass the weights, with the same values, so pack again after you change them.
 * Later plans may change the length and the batch size, but not the weights' type or shape. For a
 * layer they ask for a smaller workspace, which no longer has to hold the packed weights. */
TRTRNN_API trtrnn_status trtrnn_handle_pack(trtrnn_handle* handle, void* const* data,
                                            int32_t data_count, trtrnn_error* error);

/* Runs the handle's plan on the CPU, or enqueues it on CUDA. The library allocates nothing for it.
 *
 * `data` holds the address of each input, then of each output, and `data_count` is their total.
 * Each must be aligned to its element's size. That of an absent or empty tensor is ignored. The
 * workspace must be aligned to 16 bytes, and its contents do not matter before or after the run. */
TRTRNN_API trtrnn_status trtrnn_handle_run(const trtrnn_handle* handle, void* const* data,
                                           int32_t data_count, void* workspace,
                                           size_t workspace_bytes, const trtrnn_executor* executor,
                                           trtrnn_error* error);

/* Writes the name of the schedule, or kernel strategy, that a run would use, and runs nothing. On
 * the CPU it is "cpu". On the calling thread's current GPU it is "one_block", "polling",
 * "stepwise", "pipeline", "prefetch", "scan", "tile", "program_rows", "program_columns" or
 * "program_stepwise", or "none" if there is nothing to do. Later versions may add names. The string
 * lasts as long as the library. */
TRTRNN_API trtrnn_status trtrnn_handle_schedule(const trtrnn_handle* handle, const char** name,
                                                trtrnn_error* error);

/* ---- Calls without a handle ----
 *
 * These functions give the same results as those above. Each checks and plans its arguments anew,
 * which costs more than a small run itself. An attribute can have at most TRTRNN_MAX_RANK integers
 * here. */

/* Holds the value of one attribute. The count means what it does in trtrnn_attribute_view. */
typedef struct {
    int32_t count;
    int64_t values[TRTRNN_MAX_RANK];
} trtrnn_attribute;

/* Holds an op and its attributes. Those that have defaults may be left off the end of the array. */
typedef struct {
    const trtrnn_op* op;
    const trtrnn_attribute* attributes;
    int32_t attribute_count;
} trtrnn_node;

/* Holds a node, its inputs' types and shapes, and its device. */
typedef struct {
    trtrnn_node node;
    const trtrnn_tensor* inputs;
    int32_t input_count, output_count;
    int32_t device;
} trtrnn_problem;

/* Checks the attributes, and writes the shape rules as trtrnn_handle_rules does. */
TRTRNN_API trtrnn_status trtrnn_shape_rules(const trtrnn_node* node, trtrnn_rule* rules,
                                            int32_t rule_count, trtrnn_error* error);

/* Checks the problem, and writes the outputs' types and shapes and the size of the workspace, as
 * trtrnn_handle_plan does. */
TRTRNN_API trtrnn_status trtrnn_plan(const trtrnn_problem* problem, trtrnn_tensor* outputs,
                                     size_t* workspace_bytes, trtrnn_error* error);

/* Checks the problem, and runs it as trtrnn_handle_run does. */
TRTRNN_API trtrnn_status trtrnn_run(const trtrnn_problem* problem, void* const* data,
                                    void* workspace, size_t workspace_bytes,
                                    const trtrnn_executor* executor, trtrnn_error* error);

/* Packs constant weights as trtrnn_handle_pack does, but into your own memory.
 *
 * Call it first with `prepared` NULL, which only writes the size to `bytes`. The size is 0 if
 * packing gains nothing. Then call it with that much memory, and set the executor's `prepared` to
 * it. The result serves every trtrnn_run in this process with the same node, type, device and
 * weights. It must stay at the address that it was written to. */
TRTRNN_API trtrnn_status trtrnn_prepare(const trtrnn_problem* problem, void* const* data,
                                        void* prepared, size_t* bytes, trtrnn_error* error);

/* Checks the problem, and writes the name of its schedule as trtrnn_handle_schedule does. */
TRTRNN_API trtrnn_status trtrnn_schedule(const trtrnn_problem* problem, const char** name,
                                         trtrnn_error* error);

/* ---- This build ---- */

/* Returns the CUDA version that the kernels were built with, such as 13000 for 13.0, or 0 if the
 * build has no CUDA kernels. */
TRTRNN_API int32_t trtrnn_cuda_version(void);

/* Returns the instruction set of the CPU kernels: "avx512", "avx2" or "baseline". It is the best
 * that this CPU has, unless the environment variable TRTRNN_CPU_LEVEL named a lower one when the
 * library first needed it. Returns NULL if that variable holds anything but one of these names,
 * or if this build has no kernels at or below that level. On aarch64, "baseline" is NEON. */
TRTRNN_API const char* trtrnn_cpu_level(void);

#ifdef __cplusplus
}
#endif

#endif
