// glibc 2.42 declares rsqrt in a way that conflicts with CUDA 13.0's. Only nvcc sees this wrapper,
// which gives glibc's another name. No include guard: <math.h> reads the header once for each type.
#define rsqrt glibc_rsqrt
#include_next <bits/mathcalls.h>
#undef rsqrt
