// A view of memory that a host owns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/dtype.h"

namespace onnx_ext {

// While a host traces, a size may be a symbol: kFirstSymbol + i stands for the host's i-th one.
// Checks let a symbol pass and output shapes copy it, so one function serves tracing and running.
inline constexpr int64_t kFirstSymbol = std::numeric_limits<int64_t>::min();

constexpr bool is_symbol(int64_t size) { return size < kFirstSymbol / 2; }
constexpr bool agree(int64_t a, int64_t b) { return a == b || is_symbol(a) || is_symbol(b); }

struct Shape : std::vector<int64_t> {
  using vector::vector;

  int rank() const { return static_cast<int>(size()); }

  // The number of elements that dimensions [first, last) span.
  int64_t count(int first, int last) const {
    int64_t product = 1;
    for (int i = first; i < last; ++i) product *= (*this)[i];
    return product;
  }
  int64_t count(int first = 0) const { return count(first, rank()); }
};

inline bool agree(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](int64_t x, int64_t y) { return agree(x, y); });
}

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int i = 0; i < shape.rank(); ++i) {
    if (i > 0) out << ", ";
    is_symbol(shape[i]) ? out << '?' : out << shape[i];
  }
  return out << ']';
}

// Dense, in row-major order or with dimension 1 innermost. An argument that was left out, or an
// output that nobody wants, converts to false.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::none;
  Shape shape;
  bool channels_last = false;

  explicit operator bool() const { return dtype != DType::none; }
  int rank() const { return shape.rank(); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace onnx_ext
