// Runs a planned problem on memory of exactly the planned sizes.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "buffer.h"
#include "controls.h"
#include "core/program/program.h"
#include "core/types.h"
#include "draw.h"
#include "expect.h"
#include "handles.h"

namespace fuzz {

// Problems above these limits take too long to run. kMostProducts counts each weight once for every
// step and row.
constexpr double kMostElements = 100e3, kMostProducts = 500e3;

inline double elements(const trtrnn_tensor& tensor) {
    double count = tensor.dtype != TRTRNN_ABSENT;
    for (int a = 0; count > 0 && a < tensor.rank; ++a) count *= double(tensor.shape[a]);
    return count;
}

inline bool is_small(const trtrnn_op& op, std::span<const trtrnn_tensor> tensors,
                     size_t workspace_bytes) {
    const double uses = double(tensors[0].shape[0]) * double(tensors[0].shape[1]);
    double all = double(workspace_bytes) / 32, products = 0;
    for (const trtrnn_tensor& tensor : tensors) all += elements(tensor);
    for (int i = 0; i < op.input_count; ++i)
        if (std::string_view(op.inputs[i].name).starts_with("weight"))
            products += elements(tensors[i]) * uses;
    return all <= kMostElements && products <= kMostProducts;
}

// Returns whether an accepted program is quick on this first input, and has no NaN among its
// numbers, which could pass for memory that was never written.
inline bool can_run(std::span<const int64_t> words, const trtrnn_tensor& first) {
    const trtrnn::program::Program program = trtrnn::program::decode(words);
    double work = 0;
    for (const trtrnn::program::Value& value : program.values)
        for (const trtrnn::program::View& view : value.views)
            work += value.op == trtrnn::program::Opcode::product
                        ? double(value.width) * view.inner / 4
                        : view.size();
    return work * double(first.shape[0]) * double(first.shape[1]) <= kMostProducts &&
           std::ranges::none_of(program.number_values, [](double x) { return x != x; });
}

// With values near 1e-3 no recurrence grows, so a NaN can only be memory that was never written.
inline void fill_input(Buffer& buffer, int32_t dtype) {
    switch (dtype) {
        case TRTRNN_INT32: return buffer.fill<int32_t>({0, 0, 1, 0, -1, 0, 0});
        case TRTRNN_INT8: return buffer.fill<int8_t>({127, -128, 0, 1, -1});
        case TRTRNN_FLOAT32: return buffer.fill({1e-3f, -1e-3f, 0.f});
        case TRTRNN_FLOAT64: return buffer.fill({1e-3, -1e-3, 0.});
        default: return buffer.fill<uint16_t>({0x1400, 0x9400, 0});
    }
}

// Runs the tasks one after another, last first, as a pool may that has only one free thread.
inline int32_t one_at_a_time(void*, int32_t, trtrnn_task task, void* closure, size_t count) {
    while (count > 0) task(closure, --count);
    return 0;
}

inline void pretend_a_device(Draw& draw) {
    const int multiprocessors = draw.pick({132, 1, 5, 16});
    const int granted = draw.one_in(8) ? 2 : multiprocessors, target = draw.one_in(8) ? 75 : 80;
    simt_reset(multiprocessors, draw.pick({1, 2}), granted, target, draw.below(256));
    // With little shared memory, small programs take the schedules of large ones.
    if (draw.one_in(2)) simt_set_shared_memory(draw.pick({0, 64, 1024}));
}

inline std::optional<Buffer> perhaps_prepared(Draw& draw, const trtrnn_problem& problem,
                                              void* const* data) {
    size_t bytes = 0;
    expect(accepts(trtrnn_prepare, &problem, data, nullptr, &bytes), "a plan can be prepared");
    if (bytes == 0 || draw.one_in(2)) return {};
    Buffer prepared(bytes, draw.below(64));
    expect(accepts(trtrnn_prepare, &problem, data, prepared.data(), &bytes),
           "the size asked for is enough");
    return prepared;
}

inline void run_without_handle(Draw& draw, const trtrnn_problem& problem, void* const* data,
                               std::span<char> workspace, trtrnn_executor executor) {
    const auto prepared = perhaps_prepared(draw, problem, data);
    const char* schedule = nullptr;
    expect(accepts(trtrnn_schedule, &problem, &schedule) && schedule, "a plan has a schedule");
    executor.prepared = prepared ? prepared->data() : nullptr;
    trtrnn_error error{};
    const auto status =
        trtrnn_run(&problem, data, workspace.data(), workspace.size(), &executor, &error);
    expect(status == TRTRNN_OK, "what was planned runs", error.message);
}

// The handle has a plan for this problem.
inline void run_with_handle(Draw& draw, Handle handle, const trtrnn_problem& problem,
                            void* const* data, std::span<char> workspace,
                            const trtrnn_executor& executor) {
    const int32_t inputs = problem.input_count, ports = inputs + problem.output_count;
    accepts(trtrnn_handle_pack, draw.or_null(handle.get()), draw.or_null(data),
            draw.one_in(2) ? draw.spoiled(inputs) : -1);
    if (draw.one_in(2)) replace_with_clone(handle);
    if (draw.one_in(2)) plan_something_else(draw, handle.get(), *problem.node.op);

    std::vector<trtrnn_tensor> outputs(problem.output_count);
    size_t bytes = 0;
    int64_t allocated = allocations();
    expect(accepts(trtrnn_handle_plan, handle.get(), problem.inputs, inputs, outputs.data(),
                   problem.output_count, &bytes),
           "a handle can go back to an earlier plan");
    expect(allocations() == allocated, "planning allocates nothing");

    const char* schedule = nullptr;
    expect(accepts(trtrnn_handle_schedule, handle.get(), &schedule) && schedule,
           "a plan has a schedule");
    const auto runs_with = [&](int32_t count, size_t size) {
        return accepts(trtrnn_handle_run, handle.get(), data, count, workspace.data(), size,
                       &executor);
    };
    expect(!runs_with(ports - 1, bytes), "too few addresses are refused");
    expect(bytes == 0 || !runs_with(ports, bytes - 1), "a short workspace is refused");

    allocated = allocations();
    trtrnn_error error{};
    const auto status = trtrnn_handle_run(handle.get(), data, ports, workspace.data(),
                                          workspace.size(), &executor, &error);
    expect(status == TRTRNN_OK, "what was planned runs", error.message);
    // The emulated GPU allocates for its own threads.
    expect(problem.device == TRTRNN_CUDA || allocations() == allocated, "a run allocates nothing");
}

// Runs through the handle if there is one, and through trtrnn_run otherwise. `tensors` describes
// the inputs, then the outputs.
inline void run(Draw& draw, Handle handle, const trtrnn_problem& problem,
                std::span<const trtrnn_tensor> tensors, size_t workspace_bytes) {
    const bool aligned = !draw.one_in(4);
    std::vector<Buffer> buffers;
    std::vector<void*> data;
    for (const trtrnn_tensor& tensor : tensors) {
        const size_t element = trtrnn::size_of(tensor.dtype);
        Buffer& buffer =
            buffers.emplace_back(size_t(elements(tensor)) * element, aligned ? 0 : element);
        if (int(data.size()) < problem.input_count) fill_input(buffer, tensor.dtype);
        data.push_back(buffer.data());
    }
    const Buffer memory(workspace_bytes, 16 * draw.below(4));
    const std::span workspace(memory.data(), workspace_bytes);

    pretend_a_device(draw);
    trtrnn_executor executor{};
    executor.parallel_for = one_at_a_time;
    executor.threads = draw.spoiled(draw.pick({1, 2, 3, 8, 64}));
    if (handle) {
        run_with_handle(draw, std::move(handle), problem, data.data(), workspace, executor);
    } else {
        run_without_handle(draw, problem, data.data(), workspace, executor);
    }
    for (int i = 0; i < problem.output_count; ++i) {
        const int port = problem.input_count + i;
        expect(!buffers[port].has_unwritten(trtrnn::size_of(tensors[port].dtype)),
               "every output is written", problem.node.op->outputs[i].name);
    }
}

}  // namespace fuzz
