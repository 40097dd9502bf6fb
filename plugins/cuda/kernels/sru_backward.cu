#include "cells/sru.h"
#include "cuda/launch.cuh"

template void trtrnn::run_on_cuda<trtrnn::SruBackwardKernel>(const trtrnn::Call&);
