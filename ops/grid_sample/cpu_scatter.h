// Adds one tile's share of dX to a window. Two points may share a pixel, so points go one at a
// time, and a vector holds what one point adds: to a run of pixels, or to a pixel's channels.
#pragma once

#include <bit>

#include "grid_sample/cpu_points.h"

namespace onnx_ext::grid_sample {
namespace {

template <class T, int D>
const T* upstream_of(const Problem<T, D>& p, const Tile<Acc<T>, D>& tile, int64_t channel) {
  return p.dy + (tile.image * p.channels + channel) * p.points + tile.first;
}

// Calls body(lane) for each of the first `count` lanes that has a tap in the band.
template <class A, int D, int K, class Body>
ONNX_EXT_INLINE void for_touching(const LaneTaps<A, D, K>& taps, int count, const Body& body) {
  for (uint64_t left = taps.touching & ((uint64_t{1} << count) - 1); left; left &= left - 1) {
    body(std::countr_zero(left));
  }
}

// One vector of points, a tap at a time: for points too sparse to pay for margins.
template <class T, int D, int K>
[[gnu::noinline]] void scatter_singly(const Sampling<T, D, K>& s, const Window<Acc<T>, D>& window,
                                      const Tile<Acc<T>, D>& tile, int i) {
  using A = Acc<T>;
  const Window<A, D> w = window;  // a local copy, which no store can alias
  LaneTaps<A, D, K> taps;
  taps.fill(s.axes, tile, i, w.band);
  for (int64_t c = 0; c < w.channels; ++c) {
    const T* dy = upstream_of(s, tile, w.first_channel + c) + i;
    A* plane = w.data + c * w.channel_stride;
    for_touching(taps, min(tile.count - i, kLanes<A>), [&](int lane) ONNX_EXT_LAMBDA {
      spread<D, K>(taps.lane(lane), w.strides, 0, widen(dy[lane]),
                   [&](int64_t at, A share) ONNX_EXT_LAMBDA { plane[at] += share; });
    });
  }
}

// Into planes with a margin of K pixels all round. The margin takes every tap that is outside the
// image or the band, so no tap needs a test.
template <class T, int D, int K>
[[gnu::noinline]] void scatter_runs(const Sampling<T, D, K>& s, const Window<Acc<T>, D>& window,
                                    const Tile<Acc<T>, D>& tile) {
  using A = Acc<T>;
  constexpr int kRows = D == 2 ? K : K * K;
  const Window<A, D> w = window;  // a local copy, which no store can alias

  BoxTaps<A, D, K> boxes[kVectors<A>];
  int starts[kVectors<A>], vectors = 0;  // of those that touch the band
  for (int i = 0; i < tile.count; i += kLanes<A>) {
    const IndexTag<A> tag;
    auto touches = hn::FirstN(tag, kLanes<A>);
    const auto place = [&](int axis, Vec<A> start) ONNX_EXT_LAMBDA {
      const Band band = axis == D - 1 ? w.band : Band{0, static_cast<int32_t>(s.size[axis])};
      const auto low = hn::Set(tag, -K), high = hn::Set(tag, band.end - band.first);
      const auto pixel = to_int32(select(start <= s.axes[axis].last, start, A(-K)));
      const auto within = hn::Sub(pixel, hn::Set(tag, band.first));
      touches = hn::And(touches, hn::And(hn::Gt(within, low), hn::Lt(within, high)));
      return hn::Min(hn::Max(within, low), high);
    };
    boxes[vectors].template fill<false>(s.axes, tile, i, w.strides, place);
    if (!hn::AllFalse(tag, touches)) starts[vectors++] = i;
  }

  for (int64_t c = 0; c < w.channels; ++c) {
    const T* dy = upstream_of(s, tile, w.first_channel + c);
    alignas(64) A shares[kVectors<A>][kRows][K * kLanes<A>];
    for (int v = 0; v < vectors; ++v) {
      const BoxTaps<A, D, K>& taps = boxes[v];
      const int count = min(tile.count - starts[v], kLanes<A>);
      const Vec<A> upstream = load(dy + starts[v], count);
      ONNX_EXT_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Vec<A> share = upstream * taps.weight(1, row % K);
        if constexpr (D == 3) share *= taps.weight(2, row / K);
        std::array<Vec<A>, K> run;
        ONNX_EXT_UNROLL
        for (int k = 0; k < K; ++k) run[k] = share * taps.weight(0, k);
        store_interleaved(run, shares[v][row]);
      }
    }
    // Neighbours' runs overlap, and a load that half overlaps a recent store must wait for it. So
    // the same lane of every vector goes first.
    A* plane = w.data + c * w.channel_stride;
    for (int lane = 0; lane < kLanes<A>; ++lane) {
      for (int v = 0; v < vectors; ++v) {
        A* corner = plane + boxes[v].corners[lane];
        ONNX_EXT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          add_run<K>(shares[v][row] + lane * K,
                     corner + row % K * w.strides[1] + row / K * w.strides[D - 1]);
        }
      }
    }
  }
}

// Into pixels of kLanes channels.
template <class T, int D, int K>
[[gnu::noinline]] void scatter_channels(const Sampling<T, D, K>& s, const Window<Acc<T>, D>& window,
                                        const Tile<Acc<T>, D>& tile) {
  using A = Acc<T>;
  const Window<A, D> w = window;  // a local copy, which no store can alias
  const T* dy = upstream_of(s, tile, w.first_channel);
  const auto add = [&](int64_t at, Vec<A> share)
                       ONNX_EXT_LAMBDA { store(load(w.data + at) + share, w.data + at); };
  LaneTaps<A, D, K> taps;
  alignas(64) A by_point[kLanes<A>][kLanes<A>] = {};
  for (int i = 0; i < tile.count; i += kLanes<A>) {
    const int count = min(tile.count - i, kLanes<A>);
    taps.fill(s.axes, tile, i, w.band);
    if (!taps.touching) continue;
    transpose_block(dy + i, s.points, by_point[0], kLanes<A>, static_cast<int>(w.channels), count);
    for_touching(taps, count, [&](int lane) ONNX_EXT_LAMBDA {
      spread<D, K>(taps.lane(lane), w.strides, 0, load(by_point[lane]), add);
    });
  }
}

}  // namespace
}  // namespace onnx_ext::grid_sample
