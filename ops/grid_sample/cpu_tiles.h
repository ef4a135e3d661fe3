// The sampler's work on one tile and one group of channels, with lanes used in one of two ways.
//
// Across points: a lane is a point, and pixels are gathered from a plane. Right for few channels.
// Across channels: a lane is a channel, and a tap is one plain load from channels-last pixels,
// however scattered the grid is. Planar images are packed that way first.
#pragma once

#include <bit>

#include "grid_sample/cpu_points.h"

namespace onnx_ext::grid_sample {
namespace {

// Some channels of one image, within a band.
template <class T, int D>
struct Window {
  T* data;  // the band's first pixel
  int64_t strides[D], channel_stride;
  Band band;
  int64_t first_channel;
  int channels;
  int64_t before = 0, after = 0;  // how many elements may be read on each side of `data`
};

// Where a vector of points' results go, channel by channel: values into Y, or slopes times dY into
// a tile of sums.
template <class T, int D, bool kSlopes>
struct Results {
  using A = Acc<T>;
  static constexpr int kParts = kSlopes ? D : 1;

  std::conditional_t<kSlopes, const T, T>* first_channel;  // of dY or Y
  int64_t stride;
  Tile<A, D>* slopes;
  Vec<A> sums[kParts] = {};

  ONNX_EXT_INLINE Results(const Problem<T, D>& p, const Tile<A, D>& tile, int64_t channel,
                          Tile<A, D>* slope_sums)
      : stride(p.points), slopes(slope_sums) {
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

  ONNX_EXT_INLINE void take(int j, int channel, int i, int count, Vec<A> result) {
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

// Finds each point's box, and says whether all can be read whole. A box may hang over the image's
// edge, since those taps are masked, but not over the tensor's.
template <class T, int D, int K>
class BoxFinder {
  using A = Acc<T>;

 public:
  ONNX_EXT_INLINE BoxFinder(const Sampling<T, D, K>& s, const Window<const T, D>& window) : s_(s) {
    int64_t extent = (window.channels - 1) * s.pixels, reach = K;
    for (int a = 0; a < D; ++a) extent += (K - 1) * s.strides[a];
    for (int a = 0; a < D; ++a) reach *= s.size[a] + K;
    const int64_t limit = std::numeric_limits<int32_t>::max();
    // Corners are 32-bit. A larger plane gets an empty range, and so goes point by point.
    lowest_ = static_cast<int32_t>(max(-window.before, -limit));
    end_ = reach / K < limit ? static_cast<int32_t>(clamp(window.after - extent, -limit, limit))
                             : lowest_;
  }

  ONNX_EXT_INLINE bool find(const VectorTaps<A, D, K>& taps, int32_t* corners) const {
    const hn::Rebind<int32_t, Tag<A>> tag;
    auto corner = hn::Zero(tag);
    ONNX_EXT_UNROLL
    for (int a = D - 1; a >= 0; --a) {
      const Taps<Vec<A>, K>& axis = taps.axes[a];
      // Cubic taps that padding has moved are no longer a run.
      if (K == 4 && s_.padding != Padding::zeros &&
          !all(axis.pixel[0] == axis.start && axis.pixel[K - 1] == axis.start + A(K - 1))) {
        return false;
      }
      // A point with no tap inside reads the first pixel, and masks it.
      const auto near = axis.start > A(-K) && axis.start <= s_.axes[a].last;
      const auto start = to_int32(select(near, axis.start, A(0)));
      const auto size = hn::Set(tag, static_cast<int32_t>(s_.size[a]));
      corner = a == D - 1 ? start : hn::Add(hn::Mul(corner, size), start);
    }
    hn::Store(corner, tag, corners);
    return hn::AllTrue(
        tag, hn::AndNot(hn::Lt(corner, hn::Set(tag, lowest_)), hn::Lt(corner, hn::Set(tag, end_))));
  }

 private:
  const Sampling<T, D, K>& s_;
  int32_t lowest_, end_;
};

// One vector of points, a point at a time: for the few that have no readable box.
template <bool kSlopes, class T, int D, int K>
[[gnu::noinline]] void gather_singly(const Sampling<T, D, K>& s, const Window<const T, D>& window,
                                     const Tile<Acc<T>, D>& tile, int i, int count,
                                     Tile<Acc<T>, D>* slopes) {
  using A = Acc<T>;
  Results<T, D, kSlopes> results(s, tile, window.first_channel, slopes);
  StoredTaps<A, D, K> taps;
  taps.fill(s, tile, i, window.band);
  const auto read = [](const T* pixel) ONNX_EXT_LAMBDA { return widen(*pixel); };
  for (int c = 0; c < window.channels; ++c) {
    const StridedPixels<T, decltype(read)> pixels{window.data + c * s.pixels, s.strides, read};
    alignas(64) A parts[results.kParts][kLanes<A>];
    for (int lane = 0; lane < kLanes<A>; ++lane) {
      const auto jet = interpolate<A, D, K, kSlopes>(taps[lane], pixels);
      for (int j = 0; j < results.kParts; ++j) parts[j][lane] = results.part(jet, j);
    }
    for (int j = 0; j < results.kParts; ++j) {
      results.take(j, c, i, count, load(parts[j]) + load(taps.poison));
    }
  }
  results.next_vector(i);
}

template <bool kSlopes, class T, int D, int K>
[[gnu::noinline]] void gather_across_points(const Sampling<T, D, K>& s,
                                            const Window<const T, D>& window,
                                            const Tile<Acc<T>, D>& tile, Tile<Acc<T>, D>* slopes) {
  using A = Acc<T>;
  Results<T, D, kSlopes> results(s, tile, window.first_channel, slopes);
  const BoxFinder<T, D, K> finder(s, window);
  for (int i = 0; i < tile.count; i += kLanes<A>) {
    const int count = min(tile.count - i, kLanes<A>);
    const VectorTaps<A, D, K> taps(s, tile, i);
    alignas(64) int32_t corners[kLanes<A>];
    if (!finder.find(taps, corners)) {
      gather_singly<kSlopes>(s, window, tile, i, count, slopes);
      continue;
    }
    for (int c = 0; c < window.channels; ++c) {
      // Corners come back as loads. Left alone, the compiler extracts them from the register.
      asm volatile("" : "+m"(corners));
      const Boxes<T, K> boxes{window.data + c * s.pixels, s.strides, corners};
      const auto jet = interpolate<Vec<A>, D, K, kSlopes>(taps, boxes);
      ONNX_EXT_UNROLL
      for (int j = 0; j < results.kParts; ++j) {
        results.take(j, c, i, count, results.part(jet, j) + taps.poison());
      }
    }
    results.next_vector(i);
  }
}

template <bool kSlopes, class T, int D, int K>
[[gnu::noinline]] void gather_across_channels(const Sampling<T, D, K>& s,
                                              const Window<const T, D>& window,
                                              const Tile<Acc<T>, D>& tile,
                                              Tile<Acc<T>, D>* slopes) {
  using A = Acc<T>;
  Results<T, D, kSlopes> results(s, tile, window.first_channel, slopes);
  const Window<const T, D> w = window;  // a local copy, which no store can alias
  // Spare lanes read the next pixel's channels and are dropped, except at the tensor's end.
  const T* const last_whole = w.data + w.after - kLanes<A>;
  const auto read = [&](const T* pixel) ONNX_EXT_LAMBDA {
    return __builtin_expect(pixel <= last_whole, true) ? load(pixel)
                                                       : load_rarely(pixel, w.channels);
  };
  const StridedPixels<T, decltype(read)> pixels{w.data, w.strides, read};
  StoredTaps<A, D, K> taps;
  for (int i = 0; i < tile.count; i += kLanes<A>) {
    const int count = min(tile.count - i, kLanes<A>);
    taps.fill(s, tile, i, w.band);
    Square<A> parts[results.kParts];
    for (int lane = 0; lane < kLanes<A>; ++lane) {
      const auto jet = interpolate<Vec<A>, D, K, kSlopes>(taps[lane], pixels);
      ONNX_EXT_UNROLL
      for (int j = 0; j < results.kParts; ++j) parts[j][lane] = results.part(jet, j);
    }
    const Vec<A> poison = load(taps.poison);
    ONNX_EXT_UNROLL
    for (int j = 0; j < results.kParts; ++j) {
      Square<A> by_channel = parts[j];
      transpose<A>(by_channel);
      ONNX_EXT_UNROLL
      for (int c = 0; c < kLanes<A>; ++c) {
        if (c < w.channels) results.take(j, c, i, count, by_channel[c] + poison);
      }
    }
    results.next_vector(i);
  }
}

// Adds the tile's share of dX to `window`, point by point and in order: two points may share a
// pixel, and the order of the sum is then the same however the image is cut into bands.
template <bool kAcrossChannels, class T, int D, int K>
[[gnu::noinline]] void scatter(const Sampling<T, D, K>& s, const Window<Acc<T>, D>& window,
                               const Tile<Acc<T>, D>& tile) {
  using A = Acc<T>;
  const Window<A, D> w = window;  // a local copy, which no store can alias
  const T* dy = s.dy + (tile.image * s.channels + w.first_channel) * s.points + tile.first;
  StoredTaps<A, D, K> taps;
  for (int i = 0; i < tile.count; i += kLanes<A>) {
    const int count = min(tile.count - i, kLanes<A>);
    taps.fill(s, tile, i, w.band);
    const uint64_t lanes = taps.touching & ((uint64_t{1} << count) - 1);
    if (!lanes) continue;
    if constexpr (kAcrossChannels) {
      alignas(64) A by_point[kLanes<A>][kLanes<A>];
      std::fill_n(by_point[0], w.channels < kLanes<A> ? kLanes<A> * kLanes<A> : 0, A(0));
      transpose_block(dy + i, s.points, by_point[0], kLanes<A>, w.channels, count);
      for (uint64_t left = lanes; left; left &= left - 1) {
        const int lane = std::countr_zero(left);
        spread<D, K>(taps[lane], w.strides, 0, load(by_point[lane]),
                     [&](int64_t at, Vec<A> share)
                         ONNX_EXT_LAMBDA { store(load(w.data + at) + share, w.data + at); });
      }
    } else {
      for (int c = 0; c < w.channels; ++c) {
        alignas(64) A values[kLanes<A>];
        store(load(dy + c * s.points + i, count), values);
        A* plane = w.data + c * w.channel_stride;
        for (uint64_t left = lanes; left; left &= left - 1) {
          const int lane = std::countr_zero(left);
          spread<D, K>(taps[lane], w.strides, 0, values[lane],
                       [&](int64_t at, A share) ONNX_EXT_LAMBDA { plane[at] += share; });
        }
      }
    }
  }
}

}  // namespace
}  // namespace onnx_ext::grid_sample
