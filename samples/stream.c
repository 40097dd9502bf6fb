// This program streams a file that was exported with streaming=True, through ONNX Runtime's C API.
//
//     stream libtrtrnn_onnxruntime.so model.onnx STEPS_PER_CHUNK < input.f32 > output.f32
//
// It reads the model's one float32 input and writes its first output, both as raw frames in the
// order of time. A dynamic batch has one row. docs/c.md says how to compile and ship it.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))
#define ORT(function, ...) check(api->function(__VA_ARGS__))
#define FLOAT32 ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
#define INT64 ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64

enum { MAX_RANK = 8, MAX_TENSORS = 1024 };

typedef struct {
    ONNXTensorElementDataType type;
    size_t rank;
    int64_t sizes[MAX_RANK];
} Shape;

static const OrtApi* api;
static OrtAllocator* allocator;
static OrtSession* session;
static OrtModelMetadata* metadata;

// Entry 0 is the chunk. The others are the states, each with the output that is its next value.
static const char *input_names[MAX_TENSORS], *output_names[MAX_TENSORS];
static OrtValue *inputs[MAX_TENSORS], *outputs[MAX_TENSORS];
static size_t count = 1;

static void check(OrtStatus* status) {
    if (status) FAIL("%s", api->GetErrorMessage(status));
}

// Returns the file's entry "trtrnn.stream.<kind><name>", or NULL. It is kept until the end.
static char* entry(const char* kind, const char* name) {
    char key[1024], *value;
    snprintf(key, sizeof key, "trtrnn.stream.%s%s", kind, name);
    ORT(ModelMetadataLookupCustomMetadataMap, metadata, allocator, key, &value);
    return value;
}

static int number(const char* kind, const char* name, int if_absent) {
    const char* text = entry(kind, name);
    return text ? atoi(text) : if_absent;
}

// A dynamic axis gets the size 1.
static Shape shape_of(const OrtTensorTypeAndShapeInfo* info) {
    Shape shape;
    ORT(GetTensorElementType, info, &shape.type);
    ORT(GetDimensionsCount, info, &shape.rank);
    if (shape.rank > MAX_RANK) FAIL("a tensor has more than %d axes", MAX_RANK);
    ORT(GetDimensions, info, shape.sizes, shape.rank);
    for (size_t i = 0; i < shape.rank; ++i)
        if (shape.sizes[i] < 0) shape.sizes[i] = 1;
    return shape;
}

// Returns the number of elements in the axes from `first` on.
static size_t size_from(const Shape* shape, size_t first) {
    return first < shape->rank ? shape->sizes[first] * size_from(shape, first + 1) : 1;
}

static void* new_tensor(const Shape* shape, OrtValue** tensor) {
    void* data;
    ORT(CreateTensorAsOrtValue, allocator, shape->sizes, shape->rank, shape->type, tensor);
    ORT(GetTensorMutableData, *tensor, &data);
    return data;
}

static OrtValue* initial_state(const char* name, const Shape* shape) {
    if (shape->type != FLOAT32 && shape->type != INT64) FAIL("%s must be float32 or int64", name);
    const size_t size = size_from(shape, 0);
    double* values = calloc(size + 1, sizeof(double));
    size_t given = 0;
    for (char *text = entry("initial.", name), *end; text && given < size; text = end, ++given) {
        values[given] = strtod(text, &end);
        if (end == text) break;
    }
    // The file has no number, one for all elements, those of one row of the batch, or all of them.
    const int batch = number("batch.", name, 0);
    const size_t inner = size_from(shape, batch + 1), rows_and_inner = size_from(shape, batch);
    if (given > 1 && given != size && given * rows_and_inner != size * inner)
        FAIL("the file's %zu first values do not fill %s", given, name);
    OrtValue* tensor;
    void* data = new_tensor(shape, &tensor);
    for (size_t i = 0; i < size; ++i) {
        const size_t in_row = i / rows_and_inner * inner + i % inner;
        const double value = values[given <= 1 ? 0 : given < size ? in_row : i];
        if (shape->type == FLOAT32) ((float*)data)[i] = (float)value;
        if (shape->type == INT64) ((int64_t*)data)[i] = (int64_t)value;
    }
    free(values);
    return tensor;
}

// Makes the first states, and returns the shape of the chunk.
static Shape find_inputs(void) {
    Shape chunk = {0};
    size_t total;
    ORT(SessionGetInputCount, session, &total);
    if (total >= MAX_TENSORS) FAIL("the model has too many inputs");
    for (size_t i = 0; i < total; ++i) {
        char* name;
        OrtTypeInfo* type;
        const OrtTensorTypeAndShapeInfo* info;
        ORT(SessionGetInputName, session, i, allocator, &name);
        ORT(SessionGetInputTypeInfo, session, i, &type);
        ORT(CastTypeInfoToTensorInfo, type, &info);
        const Shape shape = shape_of(info);
        api->ReleaseTypeInfo(type);
        if ((output_names[count] = entry("next.", name))) {
            input_names[count] = name;
            inputs[count++] = initial_state(name, &shape);
        } else if (!input_names[0] && shape.type == FLOAT32 && entry("time.", name)) {
            input_names[0] = name;
            chunk = shape;
        } else {
            FAIL("this program feeds one float32 input along time, and has no values for %s", name);
        }
    }
    if (!input_names[0]) FAIL("the model has no input but its states");
    return chunk;
}

// Returns where element `i` of a tensor's frames, taken in the order of time, is in the tensor.
static size_t place(const Shape* shape, int time, size_t i) {
    const size_t inner = size_from(shape, time + 1), steps = shape->sizes[time];
    const size_t frame = size_from(shape, 0) / steps;
    return (i % frame / inner * steps + i / frame) * inner + i % inner;
}

// An output with no time axis is written whole after each chunk.
static void write_frames(OrtValue* tensor, int time) {
    OrtTensorTypeAndShapeInfo* info;
    float* data;
    ORT(GetTensorTypeAndShape, tensor, &info);
    const Shape shape = shape_of(info);
    api->ReleaseTensorTypeAndShapeInfo(info);
    if (shape.type != FLOAT32) FAIL("%s must be float32", output_names[0]);
    if (time >= (int)shape.rank) FAIL("%s has no axis %d", output_names[0], time);
    ORT(GetTensorMutableData, tensor, (void**)&data);
    for (size_t i = 0; i < size_from(&shape, 0); ++i)
        fwrite(data + (time < 0 ? i : place(&shape, time, i)), sizeof(float), 1, stdout);
    if (fflush(stdout) || ferror(stdout)) FAIL("cannot write the output");
}

static void stream(Shape shape, int steps) {
    const int time = number("time.", input_names[0], 0);
    const int output_time = number("time.", output_names[0], -1);
    const int multiple = number("multiple.", input_names[0], 1);
    if ((size_t)time >= shape.rank || multiple < 1) FAIL("the file's metadata is damaged");
    if (steps % multiple) FAIL("a chunk must have a multiple of %d steps, got %d", multiple, steps);
    shape.sizes[time] = 1;
    const size_t frame_bytes = size_from(&shape, 0) * sizeof(float);
    float* frames = malloc(steps * frame_bytes);
    if (!frames) FAIL("there is no memory for a chunk of %d steps", steps);

    for (size_t bytes; (bytes = fread(frames, 1, steps * frame_bytes, stdin)) > 0;) {
        if (bytes % (multiple * frame_bytes))
            FAIL("the input must have a multiple of %zu bytes", multiple * frame_bytes);
        shape.sizes[time] = bytes / frame_bytes;
        float* chunk = new_tensor(&shape, &inputs[0]);
        for (size_t i = 0; i < bytes / sizeof(float); ++i)
            chunk[place(&shape, time, i)] = frames[i];

        ORT(Run, session, NULL, input_names, (const OrtValue* const*)inputs, count, output_names,
            count, outputs);
        write_frames(outputs[0], output_time);
        api->ReleaseValue(outputs[0]);
        outputs[0] = NULL;
        // The outputs become the next states. ONNX Runtime allocates the outputs that are NULL.
        for (size_t i = 0; i < count; ++i) {
            api->ReleaseValue(inputs[i]);
            inputs[i] = outputs[i];
            outputs[i] = NULL;
        }
    }
    if (ferror(stdin)) FAIL("cannot read the input");
    free(frames);
}

int main(int argc, char** argv) {
    if (argc != 4 || atoi(argv[3]) < 1)
        FAIL("usage: %s LIBRARY MODEL STEPS_PER_CHUNK < input.f32 > output.f32", argv[0]);
    if (!(api = OrtGetApiBase()->GetApi(17))) FAIL("ONNX Runtime 1.17 or later is needed");
    OrtEnv* environment;
    OrtSessionOptions* options;
    ORT(CreateEnv, ORT_LOGGING_LEVEL_WARNING, "stream", &environment);
    ORT(GetAllocatorWithDefaultOptions, &allocator);
    ORT(CreateSessionOptions, &options);
    // A GPU build of ONNX Runtime must be told that the session is for the CPU.
    ORT(AddSessionConfigEntry, options, "trtrnn.device", "cpu");
    ORT(RegisterCustomOpsLibrary_V2, options, argv[1]);
    ORT(CreateSession, environment, argv[2], options, &session);
    ORT(SessionGetModelMetadata, session, &metadata);
    if (number("version", "", 0) != 1) FAIL("export %s with streaming=True", argv[2]);

    ORT(SessionGetOutputName, session, 0, allocator, (char**)&output_names[0]);
    stream(find_inputs(), atoi(argv[3]));

    for (size_t i = 0; i < count; ++i) api->ReleaseValue(inputs[i]);
    api->ReleaseModelMetadata(metadata);
    api->ReleaseSession(session);
    api->ReleaseSessionOptions(options);
    api->ReleaseEnv(environment);
    return 0;
}
