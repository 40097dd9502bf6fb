// This reports the version of the CUDA toolkit that compiled the kernels.
#include <cuda_runtime.h>

namespace trtrnn {

int cuda_version() { return CUDART_VERSION; }

}  // namespace trtrnn
