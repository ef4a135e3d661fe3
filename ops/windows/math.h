// Which pixel each tap of each window reads, and the other way round.
#pragma once

#include "core/scalar.h"
#include "windows/op.h"

namespace onnx_ext::windows {

// As in PyTorch, the first of equal pixels wins, and a NaN always does.
template <class V>
struct Best {
  V value, tap;  // the tap is negative until there is one

  template <class Condition>
  ONNX_EXT_INLINE void offer(V pixel, V its_tap, Condition inside) {
    const auto wins = inside && (pixel > value || !(pixel == pixel) || tap < V(0));
    value = select(wins, pixel, value), tap = select(wins, its_tap, tap);
  }
};

template <class T>
struct Problem {
  Axis axes[3];
  int64_t batch, channels, pixels, windows, taps;  // the last three for one plane
  const T* in;
  T* out;  // null if unwired

  // `image` is the one of the first input and output that has the pixels.
  Problem(const Call& call, const Tensor& image)
      : in(call.inputs[0].as<T>()), out(call.outputs[0].as<T>()) {
    const Geometry geometry(call.inputs[1]);
    std::copy_n(geometry.axes, 3, axes);
    batch = image ? image.shape[0] : 0, channels = image ? image.shape[1] : 0;
    pixels = geometry.count(&Axis::pixels), windows = geometry.count(&Axis::windows);
    taps = geometry.count(&Axis::taps);
  }

  ONNX_EXT_INLINE int64_t planes() const { return batch * channels; }
  ONNX_EXT_INLINE int64_t column(int64_t n, int64_t c, int64_t tap) const {
    return ((c * taps + tap) * batch + n) * windows;
  }

  // Negative for padding.
  ONNX_EXT_INLINE int32_t pixel_of(int32_t window, int32_t tap) const {
    int32_t pixel = 0, stride = 1;
    ONNX_EXT_UNROLL
    for (int a = 2; a >= 0; --a) {
      const Axis& axis = axes[a];
      const auto across = static_cast<int32_t>(axis.windows),
                 within = static_cast<int32_t>(axis.taps);
      const int64_t at =
          window % across * axis.stride + tap % within * axis.dilation - axis.padding;
      if (at < 0 || at >= axis.pixels) return -1;
      pixel += static_cast<int32_t>(at) * stride, stride *= static_cast<int32_t>(axis.pixels);
      window /= across, tap /= within;
    }
    return pixel;
  }

  // Calls body(window, tap) for each tap that reads `pixel`.
  template <int kAxis = 0, class Body>
  ONNX_EXT_INLINE void for_readers(int32_t pixel, const Body& body, int64_t window = 0,
                                   int64_t tap = 0) const {
    if constexpr (kAxis == 3) {
      body(window, tap);
    } else {
      const Axis& axis = axes[kAxis];
      const auto inner =
          static_cast<int32_t>(kAxis == 2 ? 1 : axes[2].pixels * (kAxis == 0 ? axes[1].pixels : 1));
      const auto stride = static_cast<int32_t>(axis.stride);
      int32_t start = pixel / inner + static_cast<int32_t>(axis.padding);
      for (int t = 0; t < axis.taps && start >= 0;
           ++t, start -= static_cast<int32_t>(axis.dilation)) {
        if (start % stride != 0 || start / stride >= axis.windows) continue;
        for_readers<kAxis + 1>(pixel % inner, body, window * axis.windows + start / stride,
                               tap * axis.taps + t);
      }
    }
  }
};

}  // namespace onnx_ext::windows
