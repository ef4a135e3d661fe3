// Host memory for the CPU kernels.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace onnx_ext {

inline constexpr int kCacheLine = 64;

// Uninitialised memory that starts on a cache line. It grows on demand and keeps nothing when it
// does.
template <class T>
class Scratch {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      data_.reset();
      data_.reset(static_cast<T*>(operator new(count * sizeof(T), std::align_val_t{kCacheLine})));
      capacity_ = count;
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(T* data) const { operator delete(data, std::align_val_t{kCacheLine}); }
  };
  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = 0;
};

// Starts bringing a line into the cache of that level. The address need not be valid.
// Inlined by force: GCC deletes calls of a function that only prefetches.
template <int kLevel = 2, class T>
[[gnu::always_inline]] inline void prefetch(const T* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - kLevel);
}

}  // namespace onnx_ext
