#pragma once

#include <cuda_runtime.h>

namespace cub {

// Whole warps only.
template <int kWidth, class T>
T ShuffleIndex(T value, int lane, unsigned) {
  static T offered[1024];
  offered[threadIdx.x] = value;
  emulation::wait_for_warp();
  value = offered[threadIdx.x / kWidth * kWidth + lane];
  emulation::wait_for_warp();
  return value;
}

}  // namespace cub
