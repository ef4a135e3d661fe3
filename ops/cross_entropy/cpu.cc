// Cross entropy in three passes over a piece that stays in cache: the peak, the sums, the gradient.
// The second pass is all arithmetic, so it prefetches the next piece: memory never stands idle.
#include "core/memory.h"
#include "core/shuffle.h"
#include "core/sum.h"
#include "cross_entropy/math.h"

namespace onnx_ext::cross_entropy {
namespace {

constexpr int64_t kPieceLogits = 4096;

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

  ONNX_EXT_INLINE V dense_mass(int64_t row, int64_t c, int count) const {
    const V probability = p_.indexed ? V(0) : load(p_.probabilities, row * p_.classes + c, count);
    return p_.dense_mass(probability, p_.weight ? load(p_.weight, c, count) : V(1));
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
    Position<A> at = {peak, 0, 0, 0};
    int64_t peaks = 0;
    const double below = sum_vectors<A>(classes, [&](int64_t c, int count) ONNX_EXT_LAMBDA {
      prefetch(x, c + ahead);
      const V shifted = first_lanes(load(x + c, count) - peak, count, -1),
              exponential = exp(shifted);
      if (kept) store(exponential, kept + c);
      peaks += count_true(shifted == A(0));
      return select(shifted == A(0), A(0), exponential);
    });
    at.rest = static_cast<A>(below + static_cast<double>(peaks - 1));
    if constexpr (kDense) {
      at.mass = static_cast<A>(sum_vectors<A>(classes, [&](int64_t c, int count) ONNX_EXT_LAMBDA {
        return dense_mass(row, c, count);
      }));
      at.gap = static_cast<A>(sum_vectors<A>(classes, [&](int64_t c, int count) ONNX_EXT_LAMBDA {
        return Position<V>::weigh(dense_mass(row, c, count), peak - load(x + c, count));
      }));
    }
    if (p_.indexed) at.add_mass(p_.spike(p_.labels[row]), widen(x[p_.labels[row]]));
    return at;
  }

  ONNX_EXT_INLINE void write_gradient(int64_t row, const Slope<V>& slope, const A* kept) const {
    const T* x = p_.logits + row * p_.classes;
    T* gradient = p_.gradient + row * p_.classes;
    const auto exponential = [&](int64_t c, int count) ONNX_EXT_LAMBDA {
      return kept ? load(kept + c) : exp(load(x + c, count) - slope.peak);
    };
    for_vectors<A>(p_.classes, [&](int64_t c, int count) ONNX_EXT_LAMBDA {
      const V e = exponential(c, count);
      store(kDense ? slope(e, dense_mass(row, c, count)) : slope.of_softmax(e), gradient + c,
            count);
    });
    if (!p_.indexed) return;
    // The vector with the spike is done again, which keeps a comparison out of the loop.
    const int64_t label = p_.labels[row], c = label / kLanes<A> * kLanes<A>;
    const int count = static_cast<int>(min<int64_t>(p_.classes - c, kLanes<A>));
    V q = select(V::iota() == static_cast<A>(label - c), V(p_.spike(label)), V(0));
    if (kDense) q += dense_mass(row, c, count);
    store(slope(exponential(c, count), q), gradient + c, count);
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

// Classes are strided, and a lane is a position. Planes are many streams, often a power of two
// apart, so each is read once, into scratch, and prefetched and written in runs of a whole piece.
template <class T, bool kDense>
class Columns {
  using A = Acc<T>;
  using V = Vec<A>;
  static constexpr int kStrip = 4;      // vectors of positions that are worked on at once
  static constexpr int kSumEvery = 32;  // classes, after which partial sums are set aside

 public:
  Columns(const Problem<T>& p, A factor) : p_(p), factor_(factor), width_(width(p)) {}

  // Positions in a piece.
  static int64_t width(const Problem<T>& p) {
    constexpr int64_t kUnit = kStrip * kLanes<A>;
    const int64_t wanted = clamp<int64_t>(16 * kPieceLogits / (p.classes + 1), kUnit, 256);
    return min(wanted / kUnit * kUnit, ceil_div(max<int64_t>(p.inner, 1), kLanes<A>) * kLanes<A>);
  }

  // `base` numbers the problem's first position, among the labels and the items of the loss.
  double run(int64_t begin, int64_t end, int64_t base = 0) {
    const Problem<T> p = p_;  // a local copy, which no store can alias
    const int64_t pieces = ceil_div(p.inner, width_), pitch = (width_ / kLanes<A> | 1) * kLanes<A>;
    A* const piece = scratch_.reserve(p.classes * pitch + 1);
    WideSum total;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t n = i / pieces, start = i % pieces * width_,
                    size = min(width_, p.inner - start);
      const int64_t origin = n * p.classes * p.inner + start;
      Strip strip = {piece, pitch, base + n * p.inner + start, origin, origin + width_};
      int64_t left = size;
      for (; left >= kStrip * kLanes<A>; left -= kStrip * kLanes<A>) {
        run_strip<kStrip>(p, strip, kLanes<A>, total);
      }
      for (; left > 0; left -= kLanes<A>) {
        run_strip<1>(p, strip, static_cast<int>(min<int64_t>(left, kLanes<A>)), total);
      }
      for (int64_t c = 0; p.gradient && c < p.classes; ++c) {
        for_vectors<A>(size, [&](int64_t j, int count) ONNX_EXT_LAMBDA {
          store(load(piece + c * pitch + j), p.gradient + origin + c * p.inner + j, count);
        });
      }
    }
    return total.total();
  }

 private:
  struct Strip {
    A* values;  // logits, then exponentials, then the gradient
    int64_t pitch, position, offset;
    int64_t ahead, ahead_in_row = 0;  // the next piece's line to prefetch, in the order of memory
  };

  // Does the strip, and moves it on.
  template <int kVectors>
  ONNX_EXT_INLINE void run_strip(const Problem<T>& p, Strip& strip, int count,
                                 WideSum& total) const {
    const int64_t width = width_;
    const auto each = [&](const auto& body) ONNX_EXT_LAMBDA {
      ONNX_EXT_UNROLL
      for (int j = 0; j < kVectors; ++j) body(j);
    };
    const auto slot = [&](int64_t c, int j) {
      return strip.values + c * strip.pitch + j * kLanes<A>;
    };
    const auto offset = [&](int64_t c, int j) {
      return strip.offset + c * p.inner + j * kLanes<A>;
    };
    const auto dense_mass = [&](int64_t c, int j) ONNX_EXT_LAMBDA {
      return p.dense_mass(p.indexed ? V(0) : load(p.probabilities, offset(c, j), count),
                          V(p.weight_of(c)));
    };

    Targets<T> targets[kVectors];
    V peak[kVectors];
    V picked[kVectors], ties[kVectors];  // the label's logit, and how many others equal the peak
    each([&](int j) ONNX_EXT_LAMBDA {
      targets[j].read(p, strip.position + j * kLanes<A>, count, factor_);
      peak[j] = -kInfinity<A>, picked[j] = A(0), ties[j] = A(-1);
    });
    V index = A(0);
    for (int64_t c = 0; c < p.classes; ++c, index += A(1)) {
      each([&](int j) ONNX_EXT_LAMBDA {
        const V x = load(p.logits + offset(c, j), count);
        store(x, slot(c, j));
        peak[j] = max(peak[j], x);
        picked[j] = select(targets[j].label == index, x, picked[j]);
      });
    }

    Position<V> at[kVectors];
    each([&](int j) ONNX_EXT_LAMBDA { at[j] = {peak[j], A(0), A(0), A(0)}; });
    for (int64_t block = 0; block < p.classes; block += kSumEvery) {
      Position<V> part[kVectors];
      each([&](int j) ONNX_EXT_LAMBDA { part[j] = {peak[j], A(0), A(0), A(0)}; });
      for (int64_t c = block; c < min(p.classes, block + kSumEvery); ++c) {
        each([&](int j) ONNX_EXT_LAMBDA {
          prefetch(p.logits, strip.ahead + strip.ahead_in_row + j * kLanes<A>);
          const V x = load(slot(c, j)), exponential = exp(x - peak[j]);
          if (kDense) part[j].add_mass(dense_mass(c, j), x);
          store(exponential, slot(c, j));
          // 1 at the peak, else 0. Taking it from each term keeps the small ones exact.
          const V whole = floor(exponential);
          part[j].rest += exponential - whole;
          ties[j] += whole;
        });
        strip.ahead_in_row += kVectors * kLanes<A>;
        if (strip.ahead_in_row >= width) strip.ahead_in_row = 0, strip.ahead += p.inner;
      }
      each([&](int j) ONNX_EXT_LAMBDA {
        at[j].rest += part[j].rest, at[j].mass += part[j].mass, at[j].gap += part[j].gap;
      });
    }
    each([&](int j) ONNX_EXT_LAMBDA {
      at[j].rest += ties[j];
      at[j].add_mass(targets[j].spike, picked[j]);
      total.add(targets[j].report(p, at[j], strip.position + j * kLanes<A>, count));
    });

    for (int j = 0; p.gradient && j < kVectors; ++j) {
      const Slope<V> slope(at[j], targets[j].scale);
      const Targets<T> target = targets[j];
      index = A(0);
      for (int64_t c = 0; c < p.classes; ++c, index += A(1)) {
        V q = select(target.label == index, target.spike, A(0));
        if (kDense) q += dense_mass(c, j);
        store(select(target.counted, slope(load(slot(c, j)), q), A(0)), slot(c, j));
      }
    }
    constexpr int kWidth = kVectors * kLanes<A>;
    strip.position += kWidth, strip.offset += kWidth;
    if (p.gradient) strip.values += kWidth;
  }

  const Problem<T>& p_;
  const A factor_;
  const int64_t width_;
  Scratch<A> scratch_;
};

// Rows of a few classes would leave most lanes idle. They are transposed, and run as columns.
template <class T, bool kDense>
class ShortRows {
  using A = Acc<T>;

 public:
  static constexpr int64_t kMostClasses = 3 * kLanes<A>, kRows = 128;

  ShortRows(const Problem<T>& p, A factor) : p_(p), factor_(factor) {}

  double run(int64_t begin, int64_t end) const {
    alignas(64) T logits[kMostClasses * kRows], gradient[kMostClasses * kRows];
    alignas(64) A probabilities[kMostClasses * kRows];
    Problem<T> turned = p_;
    turned.outer = 1, turned.inner = kRows, turned.logits = logits;
    turned.probabilities.data = probabilities, turned.probabilities.narrow = false;
    if (p_.gradient) turned.gradient = gradient;
    Columns<T, kDense> columns(turned, factor_);

    double sum = 0;
    for (int64_t row = begin; row < end; row += kRows) {
      const int64_t rows = turned.inner = min(end - row, kRows), classes = p_.classes,
                    at = row * classes;
      transpose_matrix(p_.logits + at, classes, logits, rows, rows, classes);
      if (!p_.indexed) {
        p_.probabilities.visit([&](const auto* all) {
          transpose_matrix(all + at, classes, probabilities, rows, rows, classes);
        });
      }
      sum += columns.run(0, 1, row);
      if (p_.gradient) transpose_matrix(gradient, rows, p_.gradient + at, classes, classes, rows);
    }
    return sum;
  }

 private:
  const Problem<T>& p_;
  const A factor_;
};

template <class T, bool kDense>
double sum_losses(const Problem<T>& p, Acc<T> factor, Executor& executor) {
  const auto sum = [&]<class Kernel>(int64_t items, int64_t logits_each, int64_t multiple) {
    // Long enough that prefetching pays, as long as that leaves enough parts to share out.
    const int64_t logits = clamp(items * logits_each / 64, 8 * kPieceLogits, 64 * kPieceLogits);
    const int64_t step = ceil_div(logits, max<int64_t>(logits_each, 16) * multiple);
    return parallel_sum(
        executor, items, step * multiple, 0.5 * logits_each + 8,
        [&](int64_t begin, int64_t end) { return Kernel(p, factor).run(begin, end); });
  };
  using ByRow = Rows<T, kDense>;
  using ByColumn = Columns<T, kDense>;
  using Turned = ShortRows<T, kDense>;
  if (p.inner == 1 && p.classes <= Turned::kMostClasses) {
    return sum.template operator()<Turned>(p.outer, p.classes, Turned::kRows);
  }
  if (p.inner == 1) return sum.template operator()<ByRow>(p.outer, p.classes, ByRow::batch(p));
  const int64_t width = ByColumn::width(p);
  return sum.template operator()<ByColumn>(p.outer * ceil_div(p.inner, width), p.classes * width,
                                           1);
}

}  // namespace

template <>
void CrossEntropyLoss::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(*this, call);
    const double denominator = check_labels(p, call.executor);
    const auto factor = static_cast<Acc<T>>(p.factor(denominator));
    p.finish(p.dense ? sum_losses<T, true>(p, factor, call.executor)
                     : sum_losses<T, false>(p, factor, call.executor),
             denominator);
  });
}

}  // namespace onnx_ext::cross_entropy
