// The targets on the CPU: checked as a whole, then read a vector of positions at a time.
#pragma once

#include "core/exp.h"
#include "core/sum.h"
#include "cross_entropy/math.h"

namespace onnx_ext::cross_entropy {
namespace {

constexpr int64_t kPieceLogits = 4096;  // a piece of work that stays in the first cache

// Checks every class index, and returns what a mean divides by.
template <class T>
double check_labels(const Problem<T>& p, Executor& executor) {
  if (!p.indexed) return p.count();
  return parallel_sum(executor, p.positions(), 8192, 1, [&](int64_t begin, int64_t end) {
    return p.labels.visit([&](const auto* labels) {
      const int64_t ignored = p.ignore_index;
      const auto classes = static_cast<uint64_t>(p.classes);
      int64_t counted = 0, valid = 0;
      for (int64_t i = begin; i < end; ++i) {
        counted += labels[i] != ignored;
        valid += (labels[i] != ignored) & (static_cast<uint64_t>(labels[i]) < classes);
      }
      if (valid == counted && !p.weight) return static_cast<double>(counted);
      double weights = 0;
      for (int64_t i = begin; i < end; ++i) {
        if (labels[i] == ignored) continue;
        if (!p.in_range(labels[i])) {
          fail<std::out_of_range>("target is ", labels[i], " in row ", i / p.inner,
                                  p.inner > 1 ? join(" at position ", i % p.inner) : "",
                                  ", but takes a class from 0 to ", p.classes - 1,
                                  " or ignore_index, ", ignored);
        }
        weights += p.weight_of(labels[i]);
      }
      return weights;
    });
  });
}

// The targets of a vector of positions.
template <class T>
struct Targets {
  using A = Acc<T>;
  Vec<A> label, spike, scale;
  Mask<A> counted;

  ONNX_EXT_INLINE void read(const Problem<T>& p, int64_t first, int count, A factor) {
    label = A(-1), spike = A(0), counted = Mask<A>::first(count);
    scale = factor * (p.scale_each ? load(p.grad_scale + first, count) : Vec<A>(p.upstream(0)));
    if (!p.indexed) return;
    alignas(64) A labels[kLanes<A>], spikes[kLanes<A>];
    const auto convert = [&](int lanes) ONNX_EXT_LAMBDA {
      p.labels.visit([&](const auto* all) ONNX_EXT_LAMBDA {
        const int64_t ignored = p.ignore_index;
        for (int i = 0; i < lanes; ++i) {
          labels[i] = static_cast<A>(all[first + i] == ignored ? -1 : all[first + i]);
        }
      });
    };
    count == kLanes<A> ? convert(kLanes<A>) : convert(count);
    label = load(labels, count);
    counted = counted && label >= A(0);
    spike = p.kept;
    if (!p.weight) return;
    for (int i = 0; i < count; ++i) spikes[i] = labels[i] < 0 ? 0 : p.spike(p.labels[first + i]);
    spike = load(spikes, count);
  }

  // Stores the losses if they are wanted one by one, and returns them.
  ONNX_EXT_INLINE Vec<A> report(const Problem<T>& p, const Position<Vec<A>>& at, int64_t first,
                                int count) const {
    const Vec<A> losses = select(counted, at.loss(), A(0));
    if (p.items()) store(losses, p.items() + first, count);
    return losses;
  }
};

}  // namespace
}  // namespace onnx_ext::cross_entropy
