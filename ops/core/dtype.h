// Element types, and the step from a run-time type to a template argument.
#pragma once

#include <cstdint>
#include <iterator>
#include <ostream>
#include <type_traits>

#include "core/error.h"

namespace onnx_ext {

// ONNX's own numbers, so that a host can pass on a type that no operator takes.
enum class DType : int {
  none = 0,
  float32 = 1,
  uint8 = 2,
  int32 = 6,
  int64 = 7,
  boolean = 9,
  float16 = 10,
  float64 = 11,
  bfloat16 = 16,
};

inline constexpr DType kRealTypes[] = {DType::float32, DType::float64, DType::float16,
                                       DType::bfloat16};

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr const char* names[] = {"unknown",    "float32", "uint8",  "int8",   "uint16",
                                   "int16",      "int32",   "int64",  "string", "bool",
                                   "float16",    "float64", "uint32", "uint64", "complex64",
                                   "complex128", "bfloat16"};
  const auto code = static_cast<size_t>(dtype);
  return code < std::size(names) ? out << names[code] : out << "ONNX type " << code;
}

constexpr bool is_index(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }

constexpr DType widened(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 ? DType::float32 : dtype;
}

// Of a real or an index type.
constexpr size_t size_of(DType dtype) {
  return dtype == DType::float64 || dtype == DType::int64 ? 8 : widened(dtype) == dtype ? 4 : 2;
}

// The 16-bit types only store. Arithmetic is done in Acc<T>.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Acc = std::conditional_t<std::is_same_v<std::remove_const_t<T>, double>, double, float>;

template <class T>
constexpr bool kIsNarrow = sizeof(T) == 2;

// Calls `body(T{})` for the real type that `dtype` names.
template <class Body>
void dispatch_real(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::float32:
      return body(float{});
    case DType::float64:
      return body(double{});
    case DType::float16:
      return body(Half{});
    case DType::bfloat16:
      return body(BFloat16{});
    default:
      fail<std::logic_error>("no kernel for ", dtype);
  }
}

// Calls `body(std::integral_constant<int, value>{})`. `value` must be one of `kValues`.
template <int... kValues, class Body>
void dispatch_value(int value, Body&& body) {
  const bool found =
      ((value == kValues ? (body(std::integral_constant<int, kValues>{}), true) : false) || ...);
  if (!found) fail<std::logic_error>("no kernel for the value ", value);
}

}  // namespace onnx_ext
