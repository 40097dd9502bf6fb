// This file chooses the GPU schedule of a program, and launches it.
#include <algorithm>

#include "core/program/cell.h"
#include "cuda/device.cuh"
#include "cuda/program/columns.cuh"
#include "cuda/program/product.cuh"
#include "cuda/program/rows.cuh"

namespace trtrnn::cuda {

// A kernel may have 4 KB of parameters on every GPU.
struct CodePage {
    static constexpr int kInstructions = 50;

    gpu::Instruction instructions[kInstructions];
};

// The code travels in kernel parameters, which a CUDA graph keeps a copy of. A copy from the host
// would need pinned memory that outlives the graph.
__global__ void program_upload(const __grid_constant__ CodePage page, gpu::Instruction* to) {
    to[threadIdx.x] = page.instructions[threadIdx.x];
}

namespace {

// A block reads a product's weights at every step. Beyond this many times a multiprocessor's own
// memory, that should take longer than two more launches. The figure is an estimate.
constexpr int64_t kLargeProduct = 4;

template <class T>
class ProgramLauncher {
public:
    explicit ProgramLauncher(const Call& call)
        : call_(call), cell_(program::Cell::of(call)), layout_(cell_.for_gpu) {}

    void run() const {
        if (batch_ == 0) return void(call_.only_asks("none"));
        const auto& columns = layout_.by_columns;
        if (columns && frame_bytes(*columns) * kProgramColumnThreads <= most_shared_bytes_)
            return run_columns(*columns);
        const gpu::Code& code = layout_.by_rows;
        const auto is_large = [&](const gpu::Instruction& each) { return is_large_product(each); };
        std::ranges::any_of(code.instructions, is_large) ? run_stepwise(code) : run_rows(code);
    }

private:
    using S = State<T>;

    static int64_t frame_bytes(const gpu::Code& code) { return code.frame_width * sizeof(S); }
    Cursor end_of(const gpu::Code& code) const {
        return {steps_, int32_t(code.instructions.size())};
    }

    bool is_large_product(const gpu::Instruction& instruction) const {
        const int64_t weights = int64_t(instruction.width()) * instruction.inner;
        return instruction.op == Opcode::product &&
               weights * int64_t(sizeof(T)) > kLargeProduct * multiprocessor_bytes_;
    }

    void run_columns(const gpu::ColumnCode& code) const {
        if (call_.only_asks("program_columns")) return;
        launch(program_columns<S>, divide_up(batch_ * code.width, kProgramColumnThreads),
               kProgramColumnThreads, frame_bytes(code) * kProgramColumnThreads, upload(code),
               code.width, end_of(code));
    }

    // Rows share a block, and its reads of the weights, only if they outnumber the multiprocessors.
    void run_rows(const gpu::Code& code) const {
        if (call_.only_asks("program_rows")) return;
        const int64_t fitting = most_shared_bytes_ / frame_bytes(code);
        const int64_t most = fitting > 0 ? std::min<int64_t>(fitting, kMostProgramRows) : 1;
        const int rows = int(std::clamp<int64_t>(batch_ / multiprocessors(), 1, most));
        launch_rows(upload(code), rows, fitting > 0 ? rows * frame_bytes(code) : 0, {},
                    end_of(code));
    }

    // Each large product is a launch, and so is all that lies between two of them.
    void run_stepwise(const gpu::Code& code) const {
        if (call_.only_asks("program_stepwise")) return;
        const Machine machine = upload(code);
        Cursor first{};
        for (Cursor at{}; at != end_of(code); machine.advance(at)) {
            const gpu::Instruction& instruction = code.instructions[at.index];
            if (!is_large_product(instruction)) continue;
            if (first != at) launch_rows(machine, 1, 0, first, at);
            const ProductGrid grid(instruction, batch_);
            launch(program_product<T>, grid.size, kProductThreads, 0, machine, instruction, grid);
            machine.advance(first = at);
        }
        launch_rows(machine, 1, 0, first, end_of(code));
    }

    void launch_rows(const Machine& machine, int rows, int64_t shared_bytes, Cursor first,
                     Cursor end) const {
        const int64_t threads = std::min<int64_t>(layout_.useful_threads, kMostProgramThreads);
        launch(program_rows<S>, divide_up(batch_, rows), int(round_up(threads, kWarp)),
               shared_bytes, machine, rows, shared_bytes > 0, first, end);
    }

    template <class Kernel, class... Arguments>
    void launch(Kernel kernel, int64_t blocks, int threads, int64_t shared_bytes,
                const Arguments&... arguments) const {
        cudaLaunchConfig_t config = configuration({blocks}, threads, call_);
        config.dynamicSmemBytes = shared_bytes;
        check(cudaLaunchKernelEx(&config, kernel, arguments...));
    }

    // Sends the code to the workspace, and returns the machine that runs it from there.
    Machine upload(const gpu::Code& code) const {
        auto* const to = static_cast<gpu::Instruction*>(call_.workspace);
        const int count = int(code.instructions.size());
        for (int first = 0; first < count; first += CodePage::kInstructions) {
            const int size = std::min(count - first, +CodePage::kInstructions);
            CodePage page{};
            std::copy_n(&code.instructions[first], size, page.instructions);
            launch(program_upload, 1, size, 0, page, to + first);
        }

        Machine machine{{}, to, code.loop, steps_, batch_, call_.dtype(), cell_.is_reverse};
        const auto by_batch = [&](Name name) {
            return Machine::Rows{call_.data<void>(name), call_.stride(name, "batch")};
        };
        const auto by_step = [&](int port) {
            return Machine::Rows{call_.data_at<void>(port), call_.tensor_at(port).shape[2]};
        };
        Machine::Rows* const memories = machine.memories;
        memories[gpu::kFrame] = {static_cast<char*>(call_.workspace) + layout_.code_bytes(),
                                 code.frame_width};
        memories[gpu::kConstants] = by_batch("constants");
        memories[gpu::kInitialStates] = by_batch("h0");
        memories[gpu::kFinalStates] = by_batch("h");
        for (int slot = 0; slot < cell_.slots; ++slot) {
            memories[gpu::kSequences + slot] = by_step(cell_.sequence_port(slot));
            memories[gpu::kOutputs + slot] = by_step(cell_.output_port(call_, slot));
            memories[gpu::kWeights + slot] = {call_.data_at<void>(cell_.weight_port(slot)), 0};
        }
        return machine;
    }

    const Call& call_;
    const program::Cell& cell_;
    const gpu::Layout& layout_;
    const int64_t steps_ = cell_.steps(call_), batch_ = cell_.batch(call_);
    const int64_t multiprocessor_bytes_ =
        device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    const int64_t most_shared_bytes_ = std::min<int64_t>(multiprocessor_bytes_, kMostSharedBytes);
};

}  // namespace
}  // namespace trtrnn::cuda

namespace trtrnn {

template <>
void run_on_cuda<program::ProgramKernel>(const Call& call) {
    with_type(call.dtype(), [&]<class T>(T) { cuda::ProgramLauncher<T>(call).run(); });
}

}  // namespace trtrnn
