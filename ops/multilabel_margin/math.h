// The multilabel margin loss of one row, by counting.
//
// Target t has the threshold x[t] - 1. A class j that is no target and scores above it adds
// x[j] - threshold. With above[j] the thresholds that j exceeds, and below[t] the classes that
// exceed t's, C * loss = sum of above[j] * x[j] - sum of below[t] * threshold[t], and those counts
// are also the gradient. Sums are in float64, since the two cancel.
#pragma once

#include "multilabel_margin/op.h"

namespace onnx_ext::multilabel_margin {

// As in PyTorch, a pair with a NaN in it adds nothing. Infinity does that, and can be sorted.
template <class A>
ONNX_EXT_INLINE A threshold_of(A score) {
  return score == score ? score - 1 : kInfinity<A>;
}

// A value that is never counted adds nothing, even if it is infinite.
template <class V>
ONNX_EXT_INLINE V counted(V count, V value) {
  return select(count > V(0), value, V(0));
}

// How many of `size` sorted thresholds each score exceeds. The searches take the same steps
// whatever the data, so they run side by side and hide each other's loads.
template <class A, int kCount>
ONNX_EXT_INLINE void rank_among(const A* thresholds, int size, const A* scores,
                                int (&ranks)[kCount]) {
  ONNX_EXT_UNROLL
  for (int i = 0; i < kCount; ++i) ranks[i] = 0;
  for (; size > 0; size /= 2) {
    const int step = size - size / 2;
    ONNX_EXT_UNROLL
    for (int i = 0; i < kCount; ++i)
      ranks[i] += step * (scores[i] > thresholds[ranks[i] + step - 1]);
  }
}

template <class T>
struct Problem : LossView<T> {
  int64_t rows, classes;
  const T* x;
  Indices target;
  Acc<T> pair_factor;  // what one counted pair adds to the gradient, before the upstream gradient

  Problem(const MultiLabelMarginLoss& op, const Call& call)
      : LossView<T>(op, call), x(call.inputs[0].as<T>()), target(call.inputs[1]) {
    const Shape& shape = call.inputs[0].shape;
    rows = shape.rank() == 2 ? shape[0] : 1;
    classes = shape.empty() ? 1 : shape.back();
    pair_factor =
        static_cast<Acc<T>>(this->factor(static_cast<double>(rows)) / static_cast<double>(classes));
  }

  ONNX_EXT_INLINE Acc<T> unit(int64_t row) const { return this->upstream(row) * pair_factor; }

  // Takes C times a row's loss, and returns the loss.
  ONNX_EXT_INLINE double report(int64_t row, double sum) const {
    const double loss = sum / static_cast<double>(classes);
    if (this->items()) this->items()[row] = static_cast<Acc<T>>(loss);
    return loss;
  }
};

}  // namespace onnx_ext::multilabel_margin
