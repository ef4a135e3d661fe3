// Tiles of output points on the CPU: their coordinates, their taps, and the way back from the
// coordinates' gradient to dGrid or dTheta.
#pragma once

#include "core/memory.h"
#include "core/shuffle.h"
#include "grid_sample/math.h"

namespace onnx_ext::grid_sample {
namespace {

constexpr int kTile = 256;

// Consecutive output points of one image, with D values for each.
template <class A, int D>
struct Tile {
  static constexpr int kRoom = kTile + kLanes<A>;  // so that a whole vector may start at any point
  alignas(64) A values[D][kRoom];
  int64_t image, first;
  int count;

  void place(int64_t n, int64_t index, int64_t points) {
    image = n, first = index * kTile, count = static_cast<int>(min<int64_t>(kTile, points - first));
  }
};

// Calls body(i, count, place) for vectors that cover the tile and never cross an output row.
template <class T, int D, class Body>
ONNX_EXT_INLINE void for_lattice(const Problem<T, D>& p, const Tile<Acc<T>, D>& tile,
                                 const Body& body) {
  using A = Acc<T>;
  int64_t at[3] = {tile.first % p.out_size[0], tile.first / p.out_size[0], 0};
  if (D == 3) at[2] = at[1] / p.out_size[1], at[1] %= p.out_size[1];
  for (int i = 0; i < tile.count;) {
    const int run = static_cast<int>(min<int64_t>(p.out_size[0] - at[0], tile.count - i));
    Vec<A> place[D];
    for (int axis = 1; axis < D; ++axis) place[axis] = p.lattice[axis](static_cast<A>(at[axis]));
    for (int j = 0; j < run; j += kLanes<A>) {
      place[0] = p.lattice[0](Vec<A>::iota() + static_cast<A>(at[0] + j));
      body(i + j, min(run - j, kLanes<A>), place);
    }
    i += run, at[0] = 0;
    if (++at[1] == p.out_size[1]) at[1] = 0, ++at[2];
  }
}

// Fills a placed tile with its coordinates. Lanes past the end repeat the last point.
template <class T, int D>
[[gnu::noinline]] void read_coordinates(const Problem<T, D>& p, Tile<Acc<T>, D>& tile) {
  using A = Acc<T>;
  const int count = tile.count;
  if (p.affine) {
    A theta[D][D + 1];
    for (int i = 0; i < D * (D + 1); ++i) {
      theta[i / (D + 1)][i % (D + 1)] = p.where[tile.image * D * (D + 1) + i];
    }
    for_lattice(p, tile, [&](int i, int, const Vec<A>* place) ONNX_EXT_LAMBDA {
      for (int a = 0; a < D; ++a) store(transform<D>(theta[a], place), tile.values[a] + i);
    });
  } else {
    p.where.visit([&](const auto* grid) ONNX_EXT_LAMBDA {
      grid += (tile.image * p.points + tile.first) * D;
      if (count < kLanes<A>) {
        for (int i = 0; i < count * D; ++i) tile.values[i % D][i / D] = widen(grid[i]);
        return;
      }
      for (int next = 0; next < count; next += kLanes<A>) {
        const int i = min(next, count - kLanes<A>);  // the last vector overlaps the one before
        // The grid is read in bursts, between which the hardware stops fetching it.
        for (int a = 0; a < D; ++a) prefetch(grid, (i + 2 * kTile) * D + a * kLanes<A>);
        const auto coordinates = load_interleaved<D>(grid + i * D);
        for (int a = 0; a < D; ++a) store(coordinates[a], tile.values[a] + i);
      }
    });
  }
  if (count % kLanes<A> == 0) return;
  for (int a = 0; a < D; ++a) store(Vec<A>(tile.values[a][count - 1]), tile.values[a] + count);
}

// Takes a tile of gradients by the coordinates: into dGrid, or added to D x (D + 1) sums for
// dTheta.
template <class T, int D>
[[gnu::noinline]] void write_slopes(const Problem<T, D>& p, const Tile<Acc<T>, D>& tile,
                                    double* theta_sums) {
  using A = Acc<T>;
  const int count = tile.count;
  if (p.affine) {
    Vec<A> sums[D][D + 1];
    for (int i = 0; i < D * (D + 1); ++i) sums[i / (D + 1)][i % (D + 1)] = A(0);
    for_lattice(p, tile, [&](int i, int lanes, const Vec<A>* place) ONNX_EXT_LAMBDA {
      for (int a = 0; a < D; ++a) {
        const Vec<A> slope = load(tile.values[a] + i, lanes);
        for (int b = 0; b < D; ++b) sums[a][b] += slope * place[b];
        sums[a][D] += slope;
      }
    });
    for (int i = 0; i < D * (D + 1); ++i)
      theta_sums[i] += sum_lanes(sums[i / (D + 1)][i % (D + 1)]);
    return;
  }
  p.dwhere.visit([&](auto* dgrid) ONNX_EXT_LAMBDA {
    dgrid += (tile.image * p.points + tile.first) * D;
    if (count < kLanes<A>) {
      for (int i = 0; i < count * D; ++i) round_into(dgrid[i], tile.values[i % D][i / D]);
      return;
    }
    for (int next = 0; next < count; next += kLanes<A>) {
      const int i = min(next, count - kLanes<A>);
      std::array<Vec<A>, D> slopes;
      for (int a = 0; a < D; ++a) slopes[a] = load(tile.values[a] + i);
      store_interleaved(slopes, dgrid + i * D);
    }
  });
}

// Pixels [first, end) along the outermost axis: rows of an image, slices of a volume.
struct Band {
  int32_t first, end;

  int64_t size() const { return max(end - first, 0); }
  bool meets(Band other) const { return max(first, other.first) < min(end, other.end); }
};

// Some channels of one image, within a band.
template <class T, int D>
struct Window {
  T* data;  // the band's first pixel
  int64_t strides[D], channel_stride;
  Band band;
  int64_t first_channel, channels;
  int64_t before = 0, after = 0;  // how many elements may be read on each side of `data`
};

template <class A>
constexpr int kVectors = kTile / kLanes<A>;

template <class A>
using IndexTag = hn::Rebind<int32_t, Tag<A>>;

// The taps of a vector of points, for kernels that visit one point at a time. Pixels along the
// outermost axis count from the start of the band, and those outside it are not inside.
template <class A, int D, int K>
struct LaneTaps {
  alignas(64) A weights[D][K][kLanes<A>], slopes[D][K][kLanes<A>], poison[kLanes<A>];
  alignas(64) int32_t pixels[D][K][kLanes<A>];  // negative where not inside
  uint64_t touching;                            // a bit for each lane with a tap in the band

  // Not inlined: one copy serves every kernel, and its results go through memory anyway.
  [[gnu::noinline]] void fill(const Axis<A, K>* axes, const Tile<A, D>& tile, int i, Band band) {
    const IndexTag<A> tag;
    auto any_inside = hn::MaskFalse(tag);
    Vec<A> poisons = A(0);
    ONNX_EXT_UNROLL
    for (int a = 0; a < D; ++a) {
      const auto taps = locate(load(tile.values[a] + i), axes[a]);
      ONNX_EXT_UNROLL
      for (int k = 0; k < K; ++k) {
        auto pixel = to_int32(select(taps.inside[k], taps.pixel[k], A(-1)));
        if (a == D - 1) {
          pixel = hn::IfThenElse(hn::Lt(pixel, hn::Set(tag, band.end)),
                                 hn::Sub(pixel, hn::Set(tag, band.first)), hn::Set(tag, -1));
          any_inside = hn::Or(any_inside, hn::Gt(pixel, hn::Set(tag, -1)));
        }
        hn::Store(pixel, tag, pixels[a][k]);
        store(taps.weight[k], weights[a][k]);
        store(taps.slope[k], slopes[a][k]);
      }
      poisons += taps.poison;
    }
    store(poisons, poison);
    touching = hn::BitsFromMask(tag, any_inside);
  }

  struct Lane {
    const LaneTaps& all;
    int lane;

    ONNX_EXT_INLINE A weight(int axis, int k) const { return all.weights[axis][k][lane]; }
    ONNX_EXT_INLINE A slope(int axis, int k) const { return all.slopes[axis][k][lane]; }
    ONNX_EXT_INLINE int64_t pixel(int axis, int k) const { return all.pixels[axis][k][lane]; }
    ONNX_EXT_INLINE bool inside(int axis, int k) const {
      return __builtin_expect(pixel(axis, k) >= 0, true);
    }
  };

  ONNX_EXT_INLINE Lane lane(int index) const { return {*this, index}; }
};

// The taps of a vector of points, for kernels that treat them as a box of K pixels on each side.
// A row of a box is one run in memory.
template <class A, int D, int K>
struct BoxTaps {
  Vec<A> weights[D][K], slopes[D][K], poison;
  alignas(64) int32_t corners[kLanes<A>];
  Mask<A> insides[D][K];

  ONNX_EXT_INLINE Vec<A> weight(int axis, int k) const { return weights[axis][k]; }
  ONNX_EXT_INLINE Vec<A> slope(int axis, int k) const { return slopes[axis][k]; }
  ONNX_EXT_INLINE Mask<A> inside(int axis, int k) const { return insides[axis][k]; }

  // `place(axis, start)` says where the box starts along an axis.
  template <bool kSlopes, class Place>
  ONNX_EXT_INLINE void fill(const Axis<A, K>* axes, const Tile<A, D>& tile, int i,
                            const int64_t* strides, const Place& place) {
    const IndexTag<A> tag;
    auto corner = hn::Zero(tag);
    Vec<A> poisons = A(0);
    ONNX_EXT_UNROLL
    for (int a = 0; a < D; ++a) {
      const auto taps = locate(load(tile.values[a] + i), axes[a]);
      Vec<A> first = taps.start;
      ONNX_EXT_UNROLL
      for (int k = 0; k < K; ++k) {
        weights[a][k] = taps.weight[k].raw, insides[a][k].raw = taps.inside[k].raw;
        if (kSlopes) slopes[a][k] = taps.slope[k].raw;
      }
      if (K == 4 && axes[a].padding != Padding::zeros) {
        first = clamp(first, Vec<A>(0), Vec<A>(max<A>(axes[a].last - (K - 1), 0)));
        if (!all(first == taps.start && taps.pixel[K - 1] == first + A(K - 1)))
          merge<kSlopes>(a, taps, first);
      }
      poisons += taps.poison;
      const auto start = place(a, first);
      const auto stride = hn::Set(tag, static_cast<int32_t>(strides[a]));
      corner = a == 0 ? start : hn::MulAdd(start, stride, corner);
    }
    poison = poisons;
    hn::Store(corner, tag, corners);
  }

  // Padding moves cubic taps onto each other, but never out of the run that begins at `first`.
  template <bool kSlopes>
  ONNX_EXT_INLINE void merge(int axis, const Taps<Vec<A>, K>& taps, Vec<A> first) {
    ONNX_EXT_UNROLL
    for (int j = 0; j < K; ++j) {
      Vec<A> weight = A(0), slope = A(0);
      Mask<A> used = Mask<A>::first(0);
      ONNX_EXT_UNROLL
      for (int k = 0; k < K; ++k) {
        const Mask<A> here = taps.pixel[k] == first + A(j);
        weight = add_where(here, weight, taps.weight[k]),
        slope = add_where(here, slope, taps.slope[k]);
        used = used || here;
      }
      weights[axis][j] = weight, insides[axis][j] = used;
      if (kSlopes) slopes[axis][j] = slope;
    }
  }
};

}  // namespace
}  // namespace onnx_ext::grid_sample
