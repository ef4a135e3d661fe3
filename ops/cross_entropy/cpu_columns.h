// Cross entropy with a lane for each position.
#pragma once

#include "core/memory.h"
#include "core/shuffle.h"
#include "cross_entropy/cpu_targets.h"

namespace onnx_ext::cross_entropy {
namespace {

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
          const int64_t ahead = strip.ahead + strip.ahead_in_row + j * kLanes<A>;
          prefetch(p.logits, ahead);
          if (kDense && !p.indexed)
            p.probabilities.visit([&](auto* all) ONNX_EXT_LAMBDA { prefetch(all, ahead); });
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

}  // namespace
}  // namespace onnx_ext::cross_entropy
