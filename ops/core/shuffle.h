// Moving data between lanes: transposes, and gathers that are built from plain loads.
#pragma once

#include "core/simd.h"

namespace onnx_ext {
inline namespace ONNX_EXT_BACKEND {

template <class A>
using Square = std::array<Vec<A>, kLanes<A>>;

template <class A>
ONNX_EXT_INLINE void transpose(Square<A>& rows) {
  const Tag<A> tag;
  constexpr int kSize = kLanes<A>, kBlock = 16 / sizeof(A);
  // First within 128-bit blocks, where shuffles are cheapest: log2(kBlock) perfect shuffles.
  ONNX_EXT_UNROLL
  for (int round = 1; round < kBlock; round *= 2) {
    const Square<A> old = rows;
    ONNX_EXT_UNROLL
    for (int i = 0; i < kSize; i += 2) {
      const int from = i / kBlock * kBlock + i % kBlock / 2;
      rows[i] = hn::InterleaveLower(tag, old[from].raw, old[from + kBlock / 2].raw);
      rows[i + 1] = hn::InterleaveUpper(tag, old[from].raw, old[from + kBlock / 2].raw);
    }
  }
  // Then the blocks themselves.
  if constexpr (kSize > kBlock) {
    ONNX_EXT_UNROLL
    for (int gap = kBlock; gap < kSize; gap *= 2) {
      ONNX_EXT_UNROLL
      for (int pair = 0; pair < kSize / 2; ++pair) {
        const int i = pair + pair / gap * gap;
        const auto a = rows[i].raw, b = rows[i + gap].raw;
        const bool halves = 2 * gap == kSize;
        rows[i] = halves ? hn::ConcatLowerLower(tag, b, a) : hn::InterleaveEvenBlocks(tag, a, b);
        rows[i + gap] =
            halves ? hn::ConcatUpperUpper(tag, b, a) : hn::InterleaveOddBlocks(tag, a, b);
      }
    }
  }
}

// The first `height` rows of a square, `width` lanes of each. The rest loads as 0.
template <class T>
ONNX_EXT_INLINE Square<Acc<T>> load_square(const T* from, int64_t stride, int height, int width) {
  Square<Acc<T>> rows;
  ONNX_EXT_UNROLL
  for (int i = 0; i < kLanes<Acc<T>>; ++i) {
    rows[i] = i < height ? load(from + i * stride, width) : Vec<Acc<T>>(0);
  }
  return rows;
}

template <class T>
ONNX_EXT_INLINE void store_square(const Square<Acc<T>>& rows, T* to, int64_t stride, int height,
                                  int width) {
  ONNX_EXT_UNROLL
  for (int i = 0; i < kLanes<Acc<T>>; ++i) {
    if (i < height) store(rows[i], to + i * stride, width);
  }
}

// to[j * to_stride + i] = from[i * from_stride + j], for at most a square. Not inlined: it is
// large.
template <class From, class To>
[[gnu::noinline]] void transpose_block(const From* from, int64_t from_stride, To* to,
                                       int64_t to_stride, int height, int width) {
  const auto copy = [&](int rows, int columns) ONNX_EXT_LAMBDA {
    auto square = load_square(from, from_stride, rows, columns);
    transpose<Acc<From>>(square);
    store_square(square, to, to_stride, columns, rows);
  };
  constexpr int kFull = kLanes<Acc<From>>;
  height == kFull&& width == kFull ? copy(kFull, kFull) : copy(height, width);
}

// The same, for a matrix of any size.
template <class From, class To>
void transpose_matrix(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                      int64_t height, int64_t width) {
  constexpr int64_t kSize = kLanes<Acc<From>>;
  for (int64_t i = 0; i < height; i += kSize) {
    for (int64_t j = 0; j < width; j += kSize) {
      transpose_block(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride,
                      static_cast<int>(min(height - i, kSize)),
                      static_cast<int>(min(width - j, kSize)));
    }
  }
}

namespace detail {

// A vector of runs of kRun elements, laid end to end.
template <int kRun, class D>
ONNX_EXT_INLINE hn::Vec<D> join_runs(D tag, const hn::TFromD<D>* base, const int32_t* offsets) {
  constexpr int kRuns = hn::MaxLanes(D()) / kRun;
  if constexpr (kRuns == 1) {
    return hn::LoadU(tag, base + offsets[0]);
  } else {
    const hn::Half<D> half;
    return hn::Combine(tag, join_runs<kRun>(half, base, offsets + kRuns / 2),
                       join_runs<kRun>(half, base, offsets));
  }
}

}  // namespace detail

// result[k][lane] = base[offsets[lane] + k]. One load for each lane's run and a few shuffles are
// up to three times as fast as kRun hardware gathers.
template <int kRun, class T>
ONNX_EXT_INLINE std::array<Vec<Acc<T>>, kRun> gather_runs(const T* base, const int32_t* offsets) {
  constexpr int kSize = kLanes<Acc<T>>;
  std::array<Vec<Acc<T>>, kRun> result;
  if constexpr (kRun > kSize) {
    const auto low = gather_runs<kRun / 2>(base, offsets);
    const auto high = gather_runs<kRun / 2>(base + kRun / 2, offsets);
    for (int k = 0; k < kRun / 2; ++k) result[k] = low[k], result[k + kRun / 2] = high[k];
  } else {
    // Hides that the last call had the same offsets: loading them again is cheaper than the spills.
    asm("" : "+r"(offsets) : "r"(base));
    const BitsTag<T> tag;
    std::array<hn::Vec<BitsTag<T>>, kRun> parts;
    ONNX_EXT_UNROLL
    for (int k = 0; k < kRun; ++k) {
      parts[k] = detail::join_runs<kRun>(tag, reinterpret_cast<const Bits<T>*>(base),
                                         offsets + k * (kSize / kRun));
    }
    ONNX_EXT_UNROLL
    for (int round = 1; round < kRun; round *= 2) {
      const auto old = parts;
      ONNX_EXT_UNROLL
      for (int k = 0; k < kRun / 2; ++k) {
        parts[k] = hn::ConcatEven(tag, old[2 * k + 1], old[2 * k]);
        parts[k + kRun / 2] = hn::ConcatOdd(tag, old[2 * k + 1], old[2 * k]);
      }
    }
    ONNX_EXT_UNROLL
    for (int k = 0; k < kRun; ++k) result[k] = from_bits<T>(parts[k]);
  }
  return result;
}

// result[k][lane] = from[lane * kWays + k]
template <int kWays, class T>
ONNX_EXT_INLINE std::array<Vec<Acc<T>>, kWays> load_interleaved(const T* from) {
  const auto* bits = reinterpret_cast<const Bits<T>*>(from);
  hn::Vec<BitsTag<T>> a, b, c;
  if constexpr (kWays == 2) {
    const BitsTag<T> tag;
    a = hn::LoadU(tag, bits), b = hn::LoadU(tag, bits + kLanes<Acc<T>>);
    return {from_bits<T>(hn::ConcatEven(tag, b, a)), from_bits<T>(hn::ConcatOdd(tag, b, a))};
  } else {
    hn::LoadInterleaved3(BitsTag<T>(), bits, a, b, c);
    return {from_bits<T>(a), from_bits<T>(b), from_bits<T>(c)};
  }
}

template <size_t kWays, class T>
ONNX_EXT_INLINE void store_interleaved(const std::array<Vec<Acc<T>>, kWays>& x, T* to) {
  auto* bits = reinterpret_cast<Bits<T>*>(to);
  const BitsTag<T> tag;
  const auto way = [&](int k) ONNX_EXT_LAMBDA { return to_bits<T>(x[k]); };
  if constexpr (kWays == 1) hn::StoreU(way(0), tag, bits);
  if constexpr (kWays == 2) hn::StoreInterleaved2(way(0), way(1), tag, bits);
  if constexpr (kWays == 3) hn::StoreInterleaved3(way(0), way(1), way(2), tag, bits);
  if constexpr (kWays == 4) hn::StoreInterleaved4(way(0), way(1), way(2), way(3), tag, bits);
}

// to[0 .. kRun) += from[0 .. kRun)
template <int kRun, class A>
ONNX_EXT_INLINE void add_run(const A* from, A* to) {
  const hn::CappedTag<A, kRun> tag;
  ONNX_EXT_UNROLL
  for (size_t k = 0; k < kRun; k += hn::MaxLanes(tag)) {
    hn::StoreU(hn::Add(hn::LoadU(tag, to + k), hn::LoadU(tag, from + k)), tag, to + k);
  }
}

}  // namespace ONNX_EXT_BACKEND
}  // namespace onnx_ext
