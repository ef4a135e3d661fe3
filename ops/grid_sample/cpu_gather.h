// Y, or the coordinates' gradient, for one tile. Lanes are used in one of two ways.
//
// Across points: a lane is a point, and pixels are gathered from a plane. Right for few channels.
// Across channels: a lane is a channel, and a tap is one plain load from channels-last pixels,
// however scattered the grid is. Planar images are packed that way first.
#pragma once

#include "core/memory.h"
#include "grid_sample/cpu_points.h"

namespace onnx_ext::grid_sample {
namespace {

// Where a vector of points' results go, channel by channel: values into Y, or slopes times dY into
// a tile of sums.
template <class T, int D, bool kSlopes>
struct Results {
  using A = Acc<T>;
  static constexpr int kParts = kSlopes ? D : 1;

  std::conditional_t<kSlopes, const T, T>* first_channel;  // of dY or Y
  int64_t stride;
  Tile<A, D>* slopes;
  Vec<A> sums[kParts];

  ONNX_EXT_INLINE Results(const Problem<T, D>& p, const Tile<A, D>& tile, int64_t channel,
                          Tile<A, D>* slope_sums)
      : stride(p.points), slopes(slope_sums) {
    for (Vec<A>& sum : sums) sum = A(0);
    const int64_t offset = (tile.image * p.channels + channel) * p.points + tile.first;
    if constexpr (kSlopes) {
      first_channel = p.dy + offset;
    } else {
      first_channel = p.y + offset;
    }
  }

  template <class R>
  static ONNX_EXT_INLINE R part(const Jet<R, D>& jet, int j) {
    return kSlopes ? jet.slope[j] : jet.value;
  }

  ONNX_EXT_INLINE void take(int j, int64_t channel, int i, int count, Vec<A> result) {
    if constexpr (kSlopes) {
      sums[j] += result * load(first_channel + channel * stride + i, count);
    } else {
      store(result, first_channel + channel * stride + i, count);
    }
  }

  ONNX_EXT_INLINE void next_vector(int i) {
    if constexpr (kSlopes) {
      for (int a = 0; a < D; ++a) {
        store(load(slopes->values[a] + i) + sums[a], slopes->values[a] + i);
        sums[a] = A(0);
      }
    }
  }
};

// `pixels` for a vector of points whose taps each fill a box: every row of it is one run.
template <class T, int K>
struct Boxes {
  const T* data;
  const int64_t* strides;
  const int32_t* corners;

  struct Row {
    std::array<Vec<Acc<T>>, K> values;

    template <int kAxis, class PointTaps>
    ONNX_EXT_INLINE Vec<Acc<T>> at(const PointTaps&, int k) const {
      return values[k];
    }
  };

  template <int kAxis, class PointTaps>
  ONNX_EXT_INLINE auto at(const PointTaps&, int k) const {
    if constexpr (kAxis == 1) {
      return Row{gather_runs<K>(data + k * strides[1], corners)};
    } else {
      return Boxes{data + k * strides[kAxis], strides, corners};
    }
  }
};

// One vector of points, a point at a time: for the few that have no readable box.
template <bool kSlopes, class T, int D, int K>
[[gnu::noinline]] void gather_singly(const Sampling<T, D, K>& s, const Window<const T, D>& window,
                                     const Tile<Acc<T>, D>& tile, int i, Tile<Acc<T>, D>* slopes) {
  using A = Acc<T>;
  Results<T, D, kSlopes> results(s, tile, window.first_channel, slopes);
  LaneTaps<A, D, K> taps;
  taps.fill(s.axes, tile, i, window.band);
  const auto read = [](const T* pixel) ONNX_EXT_LAMBDA { return widen(*pixel); };
  for (int64_t c = 0; c < window.channels; ++c) {
    const StridedPixels<T, decltype(read)> pixels{window.data + c * s.pixels, s.strides, read};
    alignas(64) A parts[results.kParts][kLanes<A>];
    for (int lane = 0; lane < kLanes<A>; ++lane) {
      const auto jet = interpolate<A, D, K, kSlopes>(taps.lane(lane), pixels);
      for (int j = 0; j < results.kParts; ++j) parts[j][lane] = results.part(jet, j);
    }
    for (int j = 0; j < results.kParts; ++j) {
      results.take(j, c, i, min(tile.count - i, kLanes<A>), load(parts[j]) + load(taps.poison));
    }
  }
  results.next_vector(i);
}

// The hardware follows streams, not a warp's slanted lines, so each plane's pixels are asked for a
// pass early. On a smooth grid two of a vector's points cover the rest.
template <int D, int K, class T>
ONNX_EXT_INLINE void prefetch_boxes(const T* plane, const int64_t* strides, const int32_t* corners,
                                    bool scattered) {
  const auto prefetch_box = [&](int lane) ONNX_EXT_LAMBDA {
    ONNX_EXT_UNROLL
    for (int z = 0; z < (D == 3 ? K : 1); ++z) {
      ONNX_EXT_UNROLL
      for (int y = 0; y < K; y += max(K - 1, 1)) {
        prefetch<1>(plane, corners[lane] + y * strides[1] + z * strides[D - 1]);
      }
    }
  };
  if (scattered) {
    for (int lane = 0; lane < kLanes<Acc<T>>; ++lane) prefetch_box(lane);
  } else {
    prefetch_box(0), prefetch_box(kLanes<Acc<T>> / 2);
  }
}

// Works out the tile's taps once, then runs each channel over them.
template <bool kSlopes, class T, int D, int K>
[[gnu::noinline]] void gather_across_points(const Sampling<T, D, K>& s,
                                            const Window<const T, D>& window,
                                            const Tile<Acc<T>, D>& tile, Tile<Acc<T>, D>* slopes) {
  using A = Acc<T>;
  const Window<const T, D> w = window;  // a local copy, which no store can alias
  const int vectors = static_cast<int>(ceil_div(tile.count, kLanes<A>));

  // A box may hang over the image's edge, since those taps are masked, but not over the tensor's.
  // Corners are 32-bit, so a plane too large for that gets an empty range.
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  int64_t extent = (w.channels - 1) * s.pixels;
  for (int a = 0; a < D; ++a) extent += (K - 1) * w.strides[a];
  const int64_t lowest = max(-w.before, -kLimit);
  const int64_t end = s.pixels < kLimit / K ? clamp(w.after - extent, -kLimit, kLimit) : lowest;

  BoxTaps<A, D, K> boxes[kVectors<A>];
  bool readable[kVectors<A>];
  for (int v = 0; v < vectors; ++v) {
    // A point with no tap inside reads the first pixel, and masks it.
    const auto place = [&](int axis, Vec<A> start) ONNX_EXT_LAMBDA {
      return to_int32(select(start > A(-K) && start <= s.axes[axis].last, start, A(0)));
    };
    boxes[v].template fill<kSlopes>(s.axes, tile, v * kLanes<A>, w.strides, place);
  }
  const A climb =
      abs(tile.values[1][0] - tile.values[1][kLanes<A> - 1]) * s.axes[1].scale;  // in rows
  const bool scattered = s.pixels * sizeof(T) > 1 << 20 && climb > kLanes<A> / 4;
  // A loop of its own: at the end of that long chain, these would keep the next vector waiting.
  for (int v = 0; v < vectors; ++v) {
    const IndexTag<A> tag;
    const auto corner = hn::Load(tag, boxes[v].corners);
    readable[v] =
        hn::AllTrue(tag, hn::AndNot(hn::Lt(corner, hn::Set(tag, static_cast<int32_t>(lowest))),
                                    hn::Lt(corner, hn::Set(tag, static_cast<int32_t>(end)))));
    prefetch_boxes<D, K>(w.data, w.strides, boxes[v].corners, scattered);
  }

  Results<T, D, kSlopes> results(s, tile, w.first_channel, slopes);
  const int points = tile.count;
  for (int64_t c = 0; c < w.channels; ++c) {
    const T* plane = w.data + c * w.channel_stride;
    for (int v = 0; v < vectors; ++v) {
      const BoxTaps<A, D, K>& taps = boxes[v];
      const int i = v * kLanes<A>;
      if (!readable[v]) {
        if (c == 0) gather_singly<kSlopes>(s, window, tile, i, slopes);
        continue;
      }
      if (c + 1 < w.channels)
        prefetch_boxes<D, K>(plane + w.channel_stride, w.strides, taps.corners, scattered);
      const auto jet =
          interpolate<Vec<A>, D, K, kSlopes>(taps, Boxes<T, K>{plane, w.strides, taps.corners});
      ONNX_EXT_UNROLL
      for (int j = 0; j < results.kParts; ++j) {
        results.take(j, c, i, min(points - i, kLanes<A>), results.part(jet, j) + taps.poison);
      }
      results.next_vector(i);
    }
  }
}

template <bool kSlopes, class T, int D, int K>
[[gnu::noinline]] void gather_across_channels(const Sampling<T, D, K>& s,
                                              const Window<const T, D>& window,
                                              const Tile<Acc<T>, D>& tile,
                                              Tile<Acc<T>, D>* slopes) {
  using A = Acc<T>;
  const Window<const T, D> w = window;  // a local copy, which no store can alias
  const int vectors = static_cast<int>(ceil_div(tile.count, kLanes<A>));
  LaneTaps<A, D, K> taps[kVectors<A>];
  for (int v = 0; v < vectors; ++v) taps[v].fill(s.axes, tile, v * kLanes<A>, w.band);

  for (int64_t first = 0; first < w.channels; first += kLanes<A>) {
    const int channels = static_cast<int>(min<int64_t>(w.channels - first, kLanes<A>));
    Results<T, D, kSlopes> results(s, tile, w.first_channel + first, slopes);
    // Spare lanes read the next pixel's channels and are dropped, except at the tensor's end.
    const T* const last_whole = w.data + w.after - kLanes<A>;
    const auto read = [&](const T* pixel) ONNX_EXT_LAMBDA {
      return __builtin_expect(pixel <= last_whole, true) ? load(pixel)
                                                         : load_rarely(pixel, channels);
    };
    const StridedPixels<T, decltype(read)> pixels{w.data + first, w.strides, read};
    for (int v = 0; v < vectors; ++v) {
      const int i = v * kLanes<A>, count = min(tile.count - i, kLanes<A>);
      Square<A> parts[results.kParts];
      for (int lane = 0; lane < kLanes<A>; ++lane) {
        const auto jet = interpolate<Vec<A>, D, K, kSlopes>(taps[v].lane(lane), pixels);
        ONNX_EXT_UNROLL
        for (int j = 0; j < results.kParts; ++j) parts[j][lane] = results.part(jet, j);
      }
      const Vec<A> poison = load(taps[v].poison);
      ONNX_EXT_UNROLL
      for (int j = 0; j < results.kParts; ++j) {
        Square<A> by_channel;
        ONNX_EXT_UNROLL
        for (int lane = 0; lane < kLanes<A>; ++lane) by_channel[lane] = parts[j][lane].raw;
        transpose<A>(by_channel);
        ONNX_EXT_UNROLL
        for (int c = 0; c < kLanes<A>; ++c) {
          if (c < channels) results.take(j, c, i, count, by_channel[c] + poison);
        }
      }
      results.next_vector(i);
    }
  }
}

}  // namespace
}  // namespace onnx_ext::grid_sample
