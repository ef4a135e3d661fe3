// The numbers are a file format: a resumed run must draw what an unbroken one would.
#pragma once

#include "core/scalar.h"
#include "random/op.h"

namespace onnx_ext::random {

// The finalisers of SplitMix64 and MurmurHash3.
ONNX_EXT_INLINE uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
ONNX_EXT_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// Elements share a 64-bit key in pages, so that each takes only 32-bit arithmetic, which
// vectorises.
inline constexpr int64_t kPage = 4096;

template <class T>
struct Problem {
  using A = Acc<T>;
  Random op;
  Indices key;
  T* y;
  int64_t size;

  Problem(const Random& random, const Call& call)
      : op(random),
        key(call.inputs[1]),
        y(call.outputs[0].as<T>()),
        size(y ? call.inputs[0].shape.count() : 0) {}

  ONNX_EXT_INLINE uint64_t page_key(int64_t page) const {
    const auto absorb = [](uint64_t state, int64_t word) ONNX_EXT_LAMBDA {
      return mix(state + 0x9e3779b97f4a7c15 + static_cast<uint64_t>(word));
    };
    return absorb(absorb(absorb(absorb(0, key[0]), key[1]), op.stream), page);
  }

  ONNX_EXT_INLINE A draw(uint64_t of_page, uint32_t index) const {
    const uint32_t bits =
        mix(mix(index + static_cast<uint32_t>(of_page)) ^ static_cast<uint32_t>(of_page >> 32));
    const float uniform = static_cast<float>(static_cast<int32_t>(bits >> 8)) * 0x1p-24f;
    const A kept =
        select(uniform < static_cast<float>(op.probability), static_cast<A>(op.scale), A(0));
    return select(op.mask, kept, static_cast<A>(uniform));
  }
};

}  // namespace onnx_ext::random
