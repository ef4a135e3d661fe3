#pragma once

#include <cuda_runtime.h>

namespace cub {

// As strict as CUB's contract: only thread 0 gets the result, and reusing the storage takes a
// barrier.
template <class T, int kThreads>
struct BlockReduce {
  struct TempStorage {
    T values[kThreads];
  };
  TempStorage& storage;

  explicit BlockReduce(TempStorage& shared) : storage(shared) {}

  template <class Op>
  T Reduce(T value, Op op) {
    storage.values[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x != 0) return *static_cast<T*>(std::memset(&value, 0xff, sizeof(T)));
    for (int gap = kThreads / 2; gap > 0; gap /= 2) {
      for (int i = 0; i < gap; ++i)
        storage.values[i] = op(storage.values[i], storage.values[i + gap]);
    }
    return storage.values[0];
  }
};

}  // namespace cub
