// This is what the ops that run a program give to their kernels.
#pragma once

#include "core/op.h"
#include "core/program/cpu_layout.h"
#include "core/program/gpu_layout.h"

namespace trtrnn::program {

// A handle's rules keep one of these.
struct Cell {
    // The ports are the sequences' slots, the weights' slots, a layer's scales, the constants and
    // h0, then the outputs' slots and h.
    int slots;
    bool is_reverse;
    Lowered for_cpu;
    gpu::Layout for_gpu;
    CpuProfile profile;

    static const Cell& of(const Rules& rules) { return rules.kept<Cell>(); }
    static int64_t steps(const Plan& plan) { return plan.tensor_at(0).shape[0]; }
    static int64_t batch(const Plan& plan) { return plan.tensor_at(0).shape[1]; }

    int sequence_port(int slot) const { return slot; }
    int weight_port(int slot) const { return slots + slot; }
    int output_port(const Plan& plan, int slot) const { return plan.op().input_count + slot; }
};

// Programs have no cell type to choose, so cpu/program/ and cuda/program.cu each define the whole
// launcher.
struct ProgramKernel;

}  // namespace trtrnn::program

namespace trtrnn {

template <>
void run_on_cpu<program::ProgramKernel, CpuLevel::baseline>(const Call& call);
template <>
void run_on_cpu<program::ProgramKernel, CpuLevel::avx2>(const Call& call);
template <>
void run_on_cpu<program::ProgramKernel, CpuLevel::avx512>(const Call& call);
template <>
void run_on_cuda<program::ProgramKernel>(const Call& call);

}  // namespace trtrnn
