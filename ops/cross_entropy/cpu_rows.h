// Cross entropy with a lane for each class.
#pragma once

#include "core/memory.h"
#include "cross_entropy/cpu_targets.h"

namespace onnx_ext::cross_entropy {
namespace {

// Classes are contiguous, and a lane is a class. Short rows go a vector of rows at a time, so that
// logarithms and divisions are vectorised too.
template <class T, bool kDense>
class Rows {
  using A = Acc<T>;
  using V = Vec<A>;

 public:
  Rows(const Problem<T>& p, A factor) : p_(p), factor_(factor), batch_(batch(p)) {}

  static int batch(const Problem<T>& p) {
    return static_cast<int>(
        clamp<int64_t>(kPieceLogits / max<int64_t>(p.classes, 1), 1, kLanes<A>));
  }

  double run(int64_t begin, int64_t end) {
    // Exponentials wait here for the gradient pass, if they fit the second-level cache.
    if (p_.gradient && p_.classes <= 16 * kPieceLogits) {
      stride_ = ceil_div(p_.classes, kLanes<A>) * kLanes<A>;
      kept_ = scratch_.reserve(batch_ * stride_ + 1);
    }
    WideSum total;
    for (int64_t row = begin; row < end; row += batch_) {
      total.add(run_batch(row, static_cast<int>(min<int64_t>(batch_, end - row))));
    }
    return total.total();
  }

 private:
  bool ignored(int64_t row) const { return p_.indexed && p_.labels[row] == p_.ignore_index; }

  // Calls body(dense_mass), a function of (c, count) for this row. The usual kinds of target get a
  // loop each, with no branch in it.
  template <class Body>
  ONNX_EXT_INLINE void with_dense_mass(int64_t row, const Body& body) const {
    const Problem<T> p = p_;  // a local copy, which no store can alias
    const int64_t first = row * p.classes;
    if (!kDense || (p.indexed && !p.weight)) {
      body([&](int64_t, int) ONNX_EXT_LAMBDA { return V(p.spread); });
    } else if (!p.weight && p.probabilities.narrow == kIsNarrow<T>) {
      const T* probabilities = static_cast<const T*>(p.probabilities.data) + first;
      body([&](int64_t c, int count)
               ONNX_EXT_LAMBDA { return p.dense_mass(load(probabilities + c, count), V(1)); });
    } else {
      body([&](int64_t c, int count) ONNX_EXT_LAMBDA {
        return p.dense_mass(p.indexed ? V(0) : load(p.probabilities, first + c, count),
                            p.weight ? load(p.weight, c, count) : V(1));
      });
    }
  }

  ONNX_EXT_INLINE A find_peak(const T* x) const {
    constexpr int kStep = 4 * kLanes<A>;
    V peaks[4] = {-kInfinity<A>, -kInfinity<A>, -kInfinity<A>, -kInfinity<A>};
    int64_t c = 0;
    for (; c + kStep <= p_.classes; c += kStep) {
      for (int j = 0; j < 4; ++j) peaks[j] = max(peaks[j], load(x + c + j * kLanes<A>));
    }
    for_vectors<A>(p_.classes - c, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
      peaks[0] = max(peaks[0], first_lanes(load(x + c + i, count), count, -kInfinity<A>));
    });
    return max_lanes(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
  }

  ONNX_EXT_INLINE Position<A> measure(int64_t row, A peak, A* kept) const {
    const int64_t classes = p_.classes, ahead = batch_ * classes;
    const T* x = p_.logits + row * classes;
    int64_t peaks = 0;
    std::array<WideSum, kDense ? 3 : 1> sums;
    with_dense_mass(row, [&](const auto& dense_mass) ONNX_EXT_LAMBDA {
      add_vectors<A>(sums, classes, [&](int64_t c, int count) ONNX_EXT_LAMBDA {
        prefetch(x, c + ahead);
        const V shifted = first_lanes(load(x + c, count) - peak, count, -1),
                exponential = exp(shifted);
        if (kept) store(exponential, kept + c);
        peaks += count_true(shifted == A(0));
        V below = select(shifted == A(0), A(0), exponential);
        if constexpr (kDense) {
          V q = dense_mass(c, count);
          return std::array<V, 3>{below, q, Position<V>::weigh(q, shifted)};
        } else {
          return below;
        }
      });
    });
    Position<A> at = {peak, static_cast<A>(sums[0].total() + static_cast<double>(peaks - 1)), 0, 0};
    if constexpr (kDense)
      at.mass = static_cast<A>(sums[1].total()), at.gap = static_cast<A>(-sums[2].total());
    if (p_.indexed) at.add_mass(p_.spike(p_.labels[row]), widen(x[p_.labels[row]]));
    return at;
  }

  ONNX_EXT_INLINE void write_gradient(int64_t row, const Slope<V> slope, const A* kept) const {
    const T* x = p_.logits + row * p_.classes;
    T* gradient = p_.gradient + row * p_.classes;
    const auto exponential = [&](int64_t c, int count) ONNX_EXT_LAMBDA {
      return kept ? load(kept + c) : exp(load(x + c, count) - slope.peak);
    };
    with_dense_mass(row, [&](const auto& dense_mass) ONNX_EXT_LAMBDA {
      for_vectors<A>(p_.classes, [&](int64_t c, int count) ONNX_EXT_LAMBDA {
        const V e = exponential(c, count);
        store(kDense ? slope(e, dense_mass(c, count)) : slope.of_softmax(e), gradient + c, count);
      });
      if (!p_.indexed) return;
      // The vector with the spike is done again, which keeps a comparison out of the loop.
      const int64_t label = p_.labels[row], c = label / kLanes<A> * kLanes<A>;
      const int count = static_cast<int>(min<int64_t>(p_.classes - c, kLanes<A>));
      V q = select(V::iota() == static_cast<A>(label - c), V(p_.spike(label)), V(0));
      if (kDense) q += dense_mass(c, count);
      store(slope(exponential(c, count), q), gradient + c, count);
    });
  }

  V run_batch(int64_t first, int count) const {
    alignas(64) A peak[kLanes<A>] = {}, rest[kLanes<A>] = {}, mass[kLanes<A>] = {},
                  gap[kLanes<A>] = {};
    const auto kept = [&](int i) { return kept_ ? kept_ + i * stride_ : nullptr; };
    for (int i = 0; i < count; ++i) {
      if (!ignored(first + i)) peak[i] = find_peak(p_.logits + (first + i) * p_.classes);
    }
    for (int i = 0; i < count; ++i) {
      if (ignored(first + i)) continue;
      const Position<A> at = measure(first + i, peak[i], kept(i));
      rest[i] = at.rest, mass[i] = at.mass, gap[i] = at.gap;
    }
    const Position<V> at = {load(peak), load(rest), load(mass), load(gap)};
    Targets<T> targets;
    targets.read(p_, first, count, factor_);
    if (p_.gradient) {
      const Slope<V> slopes(at, targets.scale);
      alignas(64) A softmax_scale[kLanes<A>], scale[kLanes<A>];
      store(slopes.softmax_scale, softmax_scale), store(slopes.scale, scale);
      for (int i = 0; i < count; ++i) {
        if (ignored(first + i)) {
          std::fill_n(p_.gradient + (first + i) * p_.classes, p_.classes, T{});
          continue;
        }
        Slope<V> slope;
        slope.peak = peak[i], slope.softmax_scale = softmax_scale[i], slope.scale = scale[i];
        write_gradient(first + i, slope, kept(i));
      }
    }
    return targets.report(p_, at, first, count);
  }

  const Problem<T> p_;
  const A factor_;
  const int batch_;
  Scratch<A> scratch_;
  A* kept_ = nullptr;
  int64_t stride_ = 0;
};

}  // namespace
}  // namespace onnx_ext::cross_entropy
