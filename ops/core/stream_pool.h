// Device scratch for a host that lends no stream-ordered allocator of its own.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace onnx_ext {

class StreamScratch {
 public:
  void* allocate(size_t, void*) { throw std::logic_error("this build has no CUDA kernels"); }
};

}  // namespace onnx_ext
