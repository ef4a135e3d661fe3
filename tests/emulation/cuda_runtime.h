// Stands in for CUDA, so that a C++ compiler can build the real kernels and a CPU can run them.
// It has only what the kernels use.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __expf std::exp

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
using cudaStream_t = struct CUstream_st*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulation {

// Fails if threads wait for others that never come.
bool run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void wait_for_block();
void wait_for_warp();

}  // namespace emulation

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const auto thread = [&] { kernel(arguments...); };
  const bool finished = emulation::run_grid(config->gridDim.x, config->blockDim.x, thread);
  return finished ? cudaSuccess : cudaErrorLaunchFailure;
}

inline const char* cudaGetErrorString(cudaError_t) { return "not every thread reached a barrier"; }

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  std::memset(data, value, bytes);
  return cudaSuccess;
}

inline void __syncthreads() { emulation::wait_for_block(); }

// A thread is only ever interrupted at a barrier, so plain updates are atomic.
template <class T>
T atomicAdd(T* at, T value) {
  return std::exchange(*at, *at + value);
}
template <class T>
T atomicOr(T* at, T value) {
  return std::exchange(*at, *at | value);
}
template <class T>
T atomicMax(T* at, T value) {
  return std::exchange(*at, std::max(*at, value));
}
template <class T>
T __ldg(const T* at) {
  return *at;
}

using std::ilogb, std::ldexp;
