// Cross entropy at one position. V is a scalar on the GPU and a vector on the CPU.
//
// Smoothing, weights and both kinds of target come down to a mass q[c] on each class:
//   loss = sum of q[c] * -log softmax(x)[c],   gradient[c] = sum(q) * softmax(x)[c] - q[c].
// q has a dense part (probabilities, smoothing) and, for a class index, a spike at that class.
#pragma once

#include "cross_entropy/op.h"

namespace onnx_ext::cross_entropy {

template <class V>
struct Position {
  V peak;  // the largest logit
  V rest;  // sum of exp(x - peak), less the peak's own 1, which would round a small loss away
  V mass;  // sum of q
  V gap;   // sum of q * (peak - x)

  // A class without mass adds nothing, even at a logit of -inf.
  static ONNX_EXT_INLINE V weigh(V q, V x) { return select(q == V(0), V(0), q * x); }

  ONNX_EXT_INLINE void add_mass(V q, V logit) {
    mass += q;
    gap += weigh(q, peak - logit);
  }

  ONNX_EXT_INLINE V loss() const { return weigh(mass, log1p(rest)) + gap; }
};

// The gradient at one position, with the divisions done once.
template <class V>
struct Slope {
  V peak, softmax_scale, scale;

  Slope() = default;
  ONNX_EXT_INLINE Slope(const Position<V>& at, V upstream)
      : peak(at.peak), softmax_scale(upstream * at.mass / (at.rest + V(1))), scale(upstream) {}

  ONNX_EXT_INLINE V of_softmax(V exponential) const { return softmax_scale * exponential; }
  ONNX_EXT_INLINE V operator()(V exponential, V q) const {
    return of_softmax(exponential) - scale * q;
  }
};

// Logits are [outer, classes, inner]; a position is one of outer x inner.
template <class T>
struct Problem : LossView<T> {
  using A = Acc<T>;
  int64_t outer, classes, inner;
  const T* logits;
  Indices labels;              // either these
  Companion<T> probabilities;  // or these
  Companion<T> weight;
  int64_t ignore_index;
  A kept, spread;  // 1 - smoothing, and smoothing / classes
  bool indexed;    // whether the targets are labels
  bool dense;      // whether q has a dense part

  Problem(const CrossEntropyLoss& op, const Call& call)
      : LossView<T>(op, call), weight(call.inputs[2]), ignore_index(op.ignore_index) {
    const Tensor &x = call.inputs[0], &target = call.inputs[1];
    const int axis = x.rank() > 1;
    outer = x.shape.count(0, axis), classes = x.shape[axis], inner = x.shape.count(axis + 1);
    logits = x.as<T>();
    indexed = is_index(target.dtype);
    if (indexed) {
      labels = Indices(target);
    } else {
      probabilities = Companion<T>(target);
    }
    kept = static_cast<A>(1 - op.label_smoothing);
    spread = static_cast<A>(op.label_smoothing / static_cast<double>(max<int64_t>(classes, 1)));
    dense = !indexed || op.label_smoothing > 0;
  }

  ONNX_EXT_INLINE int64_t positions() const { return outer * inner; }
  ONNX_EXT_INLINE A weight_of(int64_t c) const { return weight ? weight[c] : A(1); }
  ONNX_EXT_INLINE bool in_range(int64_t label) const { return label >= 0 && label < classes; }

  // With class indices, `probability` is 0.
  template <class V>
  ONNX_EXT_INLINE V dense_mass(V probability, V class_weight) const {
    return class_weight * (probability * kept + spread);
  }
  ONNX_EXT_INLINE A spike(int64_t label) const { return kept * weight_of(label); }

  // What a mean divides by when the targets are probabilities. Without classes it is over nothing.
  ONNX_EXT_INLINE double count() const {
    return classes > 0 ? static_cast<double>(positions()) : 0;
  }
};

}  // namespace onnx_ext::cross_entropy
