// Y and the coordinates' gradient are split into tasks by output points.
#pragma once

#include "grid_sample/cpu_gather_planes.h"
#include "grid_sample/cpu_tasks.h"

namespace onnx_ext::grid_sample {
namespace {

// Y or, with kSlopes, the gradient of the grid or theta.
template <bool kSlopes, class T, int D, int K>
class Gather {
  using A = Acc<T>;
  // A nearest pixel does not move with its coordinate.
  static constexpr bool kReads = !kSlopes || K > 1;

 public:
  Gather(const Sampling<T, D, K>& s, Executor& executor)
      : s_(s),
        tiles_(ceil_div(s.points, kTile)),
        width_(slab_width<A>(s.channels)),
        pixel_bytes_(width_ * sizeof(T)),
        packed_(wants_packing()),
        reach_(s, executor, packed_ && s.pixels * pixel_bytes_ > kCachedBytes) {
    // Slopes are summed over channels, in order, so one task takes them all.
    if (packed_) group_ = group_of_slabs(s, width_, kSlopes ? kEnoughTasks : s.batch);
    packed_ = packed_ && plan_packing();
    if (!packed_) parts_ = ceil_div(tiles_, s.channels > 16 ? 1 : 4), group_ = s.channels;
    shares_ = packed_ && !kSlopes ? ceil_div(s.channels, group_) : 1;
    if (kSlopes && s.affine) theta_sums_.resize(s.batch * parts_ * kTheta);
    if (kReads && s.channels_last) copy_last_pixels();

    const int64_t tasks = s.batch * parts_ * shares_;
    const double work = s.points * (kReads ? (s.channels + 2.0) * (kTaps<D, K> + 1) / 4 : 0.25);
    executor.parallel_for(tasks, work / max<int64_t>(parts_ * shares_, 1),
                          [&](int64_t begin, int64_t end) { run_tasks(begin, end); });
    if (kSlopes && s.affine) write_theta();
  }

 private:
  static constexpr int kTheta = D * (D + 1);

  // Whether a planar image is better copied into slabs. One load gives K taps from a plane, so a
  // few channels gain only where the grid is scattered, and every load would miss the cache.
  bool wants_packing() const {
    if (!kReads || s_.channels_last || s_.channels <= K) return false;
    if (s_.batch * s_.pixels * s_.points == 0) return false;
    if (s_.channels > max(kLanes<A> / 2, 2 * K)) return true;
    if (K == 1) return false;
    Tile<A, D> tile;
    tile.place(0, tiles_ / 2, s_.points);
    tile.count = min(tile.count, 2);
    read_coordinates(s_, tile);
    return outgrows_first_cache(s_) && rows_crossed(s_, tile) > 4 * kLanes<A>;
  }

  // Cuts the points into parts that each pack their own band. More parts mean bands that fit the
  // cache, but on a scattered grid each part packs everything. Says whether packing pays at all.
  bool plan_packing() {
    const int64_t tasks = s_.batch * (kSlopes ? 1 : ceil_div(s_.channels, group_));
    parts_ = max(ceil_div(s_.pixels * pixel_bytes_, kCachedBytes), ceil_div(kEnoughTasks, tasks));
    for (parts_ = min(parts_, tiles_); parts_ > 0; parts_ /= 2) {
      int64_t total = 0, most = 0;
      for (int64_t i = 0; i < s_.batch * parts_; ++i) {
        const int64_t pixels = band_of(i / parts_, i % parts_).size() * band_width(s_);
        total += pixels, most = max(most, pixels);
      }
      const int64_t points = s_.batch * s_.points;
      if (most * pixel_bytes_ > kScratchBytes) return false;
      // With one task there would be one thread at work, which is worse than packing twice.
      const bool fewest = parts_ == 1 || (tasks == 1 && parts_ < 4);
      if (fewest || total <= max(3 * s_.batch * s_.pixels / 2, points / 2)) {
        const int64_t loads = points * (kTaps<D, K> / K) * min<int64_t>(s_.channels, width_);
        return total * width_ <= 2 * loads;
      }
    }
    return false;
  }

  Band band_of(int64_t n, int64_t part) const {
    return reach_.of(n, cut(tiles_, parts_, part), cut(tiles_, parts_, part + 1));
  }

  // A channels-last image is read in place, in whole slabs, so the last few pixels would reach past
  // the tensor. They are read from a copy, which is followed by a pixel of zeros.
  void copy_last_pixels() {
    const int64_t all = s_.batch * s_.pixels * s_.channels;
    copied_ = min(ceil_div(width_, max<int64_t>(s_.channels, 1)) * s_.channels, all);
    last_pixels_.assign(s_.x + all - copied_, s_.x + all);
    last_pixels_.resize(copied_ + s_.channels + width_);
  }

  struct Source {
    Window<const T, D> window;
    PixelMap<D> map;
  };

  Source open(int64_t n, int64_t part, int64_t channel, Scratch<T>& scratch) const {
    const Band whole = {0, static_cast<int32_t>(s_.size[D - 1])};
    const Window<const T, D> image(s_, s_.x, n, packed_ ? band_of(n, part) : whole, channel,
                                   group_);
    if (!packed_) {
      PixelMap<D> map = image.map(last_pixels_.data() + copied_);
      const int64_t size = s_.pixels * s_.channels, before_copy = (s_.batch - n) * size - copied_;
      if (before_copy < size && s_.channels % width_ != 0) {
        map.moved_from = before_copy * static_cast<int64_t>(sizeof(T));
        map.moved_to = reinterpret_cast<intptr_t>(last_pixels_.data());
      }
      return {image, map};
    }
    Window<T, D> slabs(s_, image, width_, 0);
    slabs.data = scratch.reserve(slabs.elements());
    dispatch_width<A>(width_, [&](auto width) {
      for (int64_t c = 0; c < slabs.channels; c += width) {
        interleave<width>(image.slab(c), s_.pixels, slabs.channels_in(c, width),
                          slabs.band.size() * band_width(s_), slabs.slab(c));
        std::fill_n(slabs.spare_pixel() + c * slabs.channel_stride, width(), T{});
      }
    });
    Window<const T, D> packed(s_, image, width_, 0);
    packed.data = slabs.data;
    return {packed, slabs.map(slabs.spare_pixel())};
  }

  void gather(const Source& from, const Tile<A, D>& tile, Tile<A, D>* slopes) const {
    if (!packed_ && !s_.channels_last)
      return gather_from_planes<kSlopes>(s_, from.window, tile, slopes);
    dispatch_width<A>(width_, [&](auto width) {
      gather_from_slabs<width, kSlopes>(s_, from.window, from.map, tile, slopes);
    });
  }

  void run_tasks(int64_t begin, int64_t end) {
    Scratch<T> packed;
    Scratch<Tile<A, D>> slope_scratch;
    Tile<A, D> tile;
    int64_t n = begin / shares_ / parts_, part = begin / shares_ % parts_, share = begin % shares_;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = cut(tiles_, parts_, part),
                    count = cut(tiles_, parts_, part + 1) - first;
      Tile<A, D>* slopes = kSlopes ? slope_scratch.reserve(count) : nullptr;
      for (int64_t t = 0; kSlopes && t < count; ++t) {
        slopes[t].place(n, first + t, s_.points);
        for (auto& sums : slopes[t].values) {
          for (int i = 0; i < slopes[t].count; i += kLanes<A>) store(Vec<A>(0), sums + i);
        }
      }
      if constexpr (kReads) {
        for (int64_t c = share * group_; c < s_.channels; c += shares_ * group_) {
          const Source source = open(n, part, c, packed);
          for (int64_t t = 0; t < count; ++t) {
            tile.place(n, first + t, s_.points);
            read_coordinates(s_, tile);
            gather(source, tile, kSlopes ? slopes + t : nullptr);
          }
        }
      }
      for (int64_t t = 0; kSlopes && t < count; ++t) {
        write_slopes(s_, slopes[t], s_.affine ? &theta_sums_[task * kTheta] : nullptr);
      }
      if (++share < shares_) continue;
      share = 0;
      if (++part == parts_) part = 0, ++n;
    }
  }

  void write_theta() const {
    for (int64_t i = 0; i < s_.batch * kTheta; ++i) {
      double sum = 0;
      for (int64_t part = 0; part < parts_; ++part) {
        sum += theta_sums_[(i / kTheta * parts_ + part) * kTheta + i % kTheta];
      }
      s_.dwhere.set(i, static_cast<A>(sum));
    }
  }

  const Sampling<T, D, K>& s_;
  const int64_t tiles_;  // of one image
  const int width_;      // of a slab
  const int64_t pixel_bytes_;
  bool packed_;
  const Reach reach_;
  int64_t group_ = 0;   // channels in a window
  int64_t parts_ = 0;   // of one image's points
  int64_t shares_ = 0;  // of the channels, among tasks
  std::vector<double> theta_sums_;
  std::vector<T> last_pixels_;
  int64_t copied_ = 0;  // elements of those
};

}  // namespace
}  // namespace onnx_ext::grid_sample
