// Counts a row's pairs by comparing every one when it has few targets, and by ranking each score
// among the sorted thresholds when it has many.
#include "core/memory.h"
#include "core/shuffle.h"
#include "core/sum.h"
#include "multilabel_margin/math.h"

namespace onnx_ext::multilabel_margin {
namespace {

// Calls body(label) for each of a row's targets.
template <class T, class Body>
ONNX_EXT_INLINE void for_targets(const Problem<T>& p, int64_t row, const Body& body) {
  p.target.visit([&](const auto* labels) ONNX_EXT_LAMBDA {
    labels += row * p.classes;
    for (int64_t k = 0; k < p.classes && labels[k] >= 0; ++k) {
      if (labels[k] >= p.classes) {
        fail<std::out_of_range>("target is ", labels[k], " in row ", row,
                                ", but takes a class from 0 to ", p.classes - 1, ", or -1");
      }
      body(static_cast<int32_t>(labels[k]));
    }
  });
}

// A vector of rows that each have at most a vector of classes. Here a lane is a row, and each
// pair's margin is added as it is.
template <class T>
double sum_short_rows(const Problem<T>& p, int64_t first, int rows) {
  using A = Acc<T>;
  using V = Vec<A>;
  const int classes = static_cast<int>(p.classes);
  alignas(64) A scores[kLanes<A>][kLanes<A>], mentions[kLanes<A>][kLanes<A>],
      slopes[kLanes<A>][kLanes<A>];
  transpose_block(p.x + first * classes, classes, scores[0], kLanes<A>, rows, classes);
  for (int c = 0; c < classes; ++c) store(V(0), mentions[c]), store(V(0), slopes[c]);
  for (int i = 0; i < rows; ++i) {
    for_targets(p, first + i, [&](int32_t label) ONNX_EXT_LAMBDA { mentions[label][i] += 1; });
  }
  V others[kLanes<A>], sums = A(0);
  for (int c = 0; c < classes; ++c)
    others[c] = select(load(mentions[c]) == A(0), load(scores[c], rows), -kInfinity<A>);
  for (int t = 0; t < classes; ++t) {
    const V times = load(mentions[t]);
    const V threshold = select(times > A(0), load(scores[t], rows) - A(1), kInfinity<A>);
    V margins = A(0), below = A(0);
    for (int c = 0; c < classes; ++c) {
      const Mask<A> exceeds = others[c] > threshold;
      margins = add_where(exceeds, margins, others[c] - threshold);
      below = add_where(exceeds, below, times);
      store(add_where(exceeds, load(slopes[c]), times), slopes[c]);
    }
    sums += times * margins;
    store(load(slopes[t]) - below, slopes[t]);
  }
  if (p.gradient) {
    const V upstream = p.scale_each ? load(p.grad_scale + first, rows) : V(p.upstream(0));
    for (int c = 0; c < classes; ++c)
      store(load(slopes[c]) * (upstream * p.pair_factor), slopes[c]);
    transpose_block(slopes[0], kLanes<A>, p.gradient + first * classes, classes, classes, rows);
  }
  const V losses = sums / static_cast<A>(classes);
  if (p.items()) store(losses, p.items() + first, rows);
  return sum_lanes(first_lanes(losses, rows));
}

template <class T>
class Rows {
  using A = Acc<T>;
  using V = Vec<A>;
  static constexpr int kStrip = 4;  // vectors of scores that meet each threshold at once
  static constexpr int kMostCompared = 12 * kLanes<A>;  // targets, above which ranking is faster

  struct Target {
    A threshold;
    int32_t label;
  };

 public:
  explicit Rows(const Problem<T>& p) : p_(p), padded_(ceil_div(p.classes, kLanes<A>) * kLanes<A>) {
    scores_ = scratch_.reserve(2 * padded_ + 1);
    above_ = scores_ + padded_;
    targets_.reserve(min<int64_t>(p.classes, 32));
  }

  double run(int64_t row) {
    const T* x = p_.x + row * p_.classes;
    for_vectors<A>(p_.classes, [&](int64_t c, int count) ONNX_EXT_LAMBDA {
      store(first_lanes(load(x + c, count), count, -kInfinity<A>), scores_ + c);
    });
    read_targets(row, x);
    std::ssize(targets_) <= kMostCompared ? compare() : rank();

    double sum = sum_above();
    for (size_t k = 0; k < targets_.size(); ++k) {
      const auto count = static_cast<double>(below_[k]);
      sum -= count * counted<double>(count, targets_[k].threshold);
    }
    if (p_.gradient) write_gradient(row);
    return p_.report(row, sum);
  }

 private:
  // A target's own score becomes -inf, which exceeds no threshold.
  void read_targets(int64_t row, const T* x) {
    targets_.clear();
    for_targets(p_, row, [&](int32_t label) ONNX_EXT_LAMBDA {
      targets_.push_back({threshold_of(widen(x[label])), label});
      scores_[label] = -kInfinity<A>;
    });
    below_.assign(targets_.size() + 1, 0);
  }

  template <int kVectors>
  ONNX_EXT_INLINE void compare_strip(int64_t c) {
    V scores[kVectors], above[kVectors];
    for (int j = 0; j < kVectors; ++j)
      scores[j] = load(scores_ + c + j * kLanes<A>), above[j] = A(0);
    const Target* targets = targets_.data();
    int64_t* below = below_.data();
    for (size_t k = 0, count = targets_.size(); k < count; ++k) {
      int64_t pairs = 0;
      ONNX_EXT_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Mask<A> exceeds = scores[j] > targets[k].threshold;
        above[j] = add_where(exceeds, above[j], A(1));
        pairs += count_true(exceeds);
      }
      below[k] += pairs;
    }
    for (int j = 0; j < kVectors; ++j) store(above[j], above_ + c + j * kLanes<A>);
  }

  void compare() {
    int64_t c = 0;
    for (; c + kStrip * kLanes<A> <= padded_; c += kStrip * kLanes<A>) compare_strip<kStrip>(c);
    for (; c < padded_; c += kLanes<A>) compare_strip<1>(c);
  }

  void rank() {
    std::stable_sort(targets_.begin(), targets_.end(),
                     [](const Target& a, const Target& b) { return a.threshold < b.threshold; });
    const int size = static_cast<int>(targets_.size());
    thresholds_.resize(size);
    for (int k = 0; k < size; ++k) thresholds_[k] = targets_[k].threshold;

    // below_[r] first counts the scores of rank r. Those exceed thresholds 0 to r - 1.
    for (int64_t c = 0; c < padded_; c += kLanes<A>) {
      int ranks[kLanes<A>];
      rank_among(thresholds_.data(), size, scores_ + c, ranks);
      for (int i = 0; i < kLanes<A>; ++i)
        above_[c + i] = static_cast<A>(ranks[i]), ++below_[ranks[i]];
    }
    int64_t left = padded_;
    for (int64_t& count : below_) count = left -= count;
  }

  double sum_above() const {
    WideSum sum;
    for (int64_t c = 0; c < padded_; c += kLanes<A>) {
      const V above = load(above_ + c);
      sum.add_product(above, counted(above, load(scores_ + c)));
    }
    return sum.total();
  }

  void write_gradient(int64_t row) {
    for (size_t k = 0; k < targets_.size(); ++k) {
      above_[targets_[k].label] -= static_cast<A>(below_[k]);
    }
    const A unit = p_.unit(row);
    T* gradient = p_.gradient + row * p_.classes;
    for_vectors<A>(p_.classes, [&](int64_t c, int count) ONNX_EXT_LAMBDA {
      store(load(above_ + c) * unit, gradient + c, count);
    });
  }

  const Problem<T> p_;
  const int64_t padded_;
  Scratch<A> scratch_;
  A *scores_, *above_;
  std::vector<Target> targets_;
  std::vector<A> thresholds_;
  std::vector<int64_t> below_;
};

}  // namespace

template <>
void MultiLabelMarginLoss::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(*this, call);
    constexpr int64_t kWidth = kLanes<Acc<T>>;
    const bool short_rows = p.classes <= kWidth;
    const auto sum_rows = [&](int64_t begin, int64_t end) {
      double sum = 0;
      if (short_rows) {
        for (int64_t row = begin; row < end; row += kWidth) {
          sum += sum_short_rows(p, row, static_cast<int>(min(end - row, kWidth)));
        }
        return sum;
      }
      Rows<T> rows(p);
      for (int64_t row = begin; row < end; ++row) sum += rows.run(row);
      return sum;
    };
    const int64_t cycles = 2 * p.classes + (short_rows ? 10 : 100);
    p.finish(parallel_sum(call.executor, p.rows, ceil_div(16'000, cycles), cycles, sum_rows),
             static_cast<double>(p.rows));
  });
}

}  // namespace onnx_ext::multilabel_margin
