#include "cuda/program.cuh"

namespace trtrnn {

template <>
void run_on_cuda<program::ProgramKernel>(const Call& call) {
    cuda::run(program::Cell::of(call), call);
}

}  // namespace trtrnn
