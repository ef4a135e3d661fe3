// How the sampler's tiles become tasks. Y and the coordinates' gradient are split by output
// points. dX is split by bands of the image, so that no two tasks add to one pixel.
#include <cstring>

#include "core/memory.h"
#include "grid_sample/cpu_gather.h"
#include "grid_sample/cpu_scatter.h"

namespace onnx_ext::grid_sample {
namespace {

constexpr int64_t kCachedBytes = 384 << 10;  // of pixels that one task should keep in its own cache
constexpr int64_t kScratchBytes = 32 << 20;  // the most that a task packs, if it can be helped
constexpr int64_t kEnoughTasks = 16;
constexpr int kPlanesAtOnce = 4;  // of dX, that share one working-out of the taps

template <int D, int K>
constexpr int kTaps = D == 2 ? K * K : K * K * K;

// The band of the image that each tile of points touches. Smooth grids touch narrow ones.
class Reach {
 public:
  // Without `measure`, every tile is taken to touch the whole image.
  template <class T, int D, int K>
  Reach(const Sampling<T, D, K>& s, Executor& executor, bool measure)
      : tiles_(ceil_div(s.points, kTile)),
        whole_{0, static_cast<int32_t>(s.size[D - 1])},
        bands_(measure ? s.batch * tiles_ : 0) {
    using A = Acc<T>;
    executor.parallel_for(std::ssize(bands_), kTile, [&](int64_t begin, int64_t end) {
      Tile<A, D> tile;
      for (int64_t t = begin; t < end; ++t) {
        tile.place(t / tiles_, t % tiles_, s.points);
        read_coordinates(s, tile);
        Vec<A> first = A(1 << 30), last = A(-1);
        for (int i = 0; i < tile.count; i += kLanes<A>) {
          const auto taps = locate(load(tile.values[D - 1] + i), s.axes[D - 1]);
          for (int k = 0; k < K; ++k) {
            first = select(taps.inside[k], min(first, taps.pixel[k]), first);
            last = select(taps.inside[k], max(last, taps.pixel[k]), last);
          }
        }
        bands_[t] = {static_cast<int32_t>(min_lanes(first)),
                     static_cast<int32_t>(max_lanes(last)) + 1};
      }
    });
  }

  // Of tiles [begin, end) of image n.
  Band of(int64_t n, int64_t begin, int64_t end) const {
    if (bands_.empty()) return whole_;
    Band all = {whole_.end, 0};
    for (int64_t t = n * tiles_ + begin; t < n * tiles_ + end; ++t) {
      all = {min(all.first, bands_[t].first), max(all.end, bands_[t].end)};
    }
    return all;
  }

 private:
  int64_t tiles_;
  Band whole_;
  std::vector<Band> bands_;
};

// The start of part i, when `count` things are shared among `parts`.
int64_t cut(int64_t count, int64_t parts, int64_t i) {
  return parts == 1 ? count * i : count * i / parts;
}

template <class P, class T, int D>
Window<P, D> make_window(const Problem<T, D>& p, P* data, int64_t pixel_stride, Band band,
                         int64_t first_channel, int64_t group) {
  Window<P, D> window{data, {pixel_stride}, p.pixels,
                      band, first_channel,  min(group, p.channels - first_channel)};
  for (int a = 1; a < D; ++a) window.strides[a] = window.strides[a - 1] * p.size[a - 1];
  return window;
}

// Pixels in one step along the outermost axis.
template <class T, int D>
int64_t band_width(const Problem<T, D>& p) {
  return D == 2 ? p.size[0] : p.size[0] * p.size[1];
}

// Y or, with kSlopes, the gradient of the grid or theta.
template <bool kSlopes, class T, int D, int K>
class Gather {
  using A = Acc<T>;
  static constexpr int kWidth = kLanes<A>;
  static constexpr int64_t kPixelBytes = kWidth * sizeof(T);

 public:
  Gather(const Sampling<T, D, K>& s, Executor& executor)
      : s_(s),
        tiles_(ceil_div(s.points, kTile)),
        packed_(!s.channels_last && (K > 1 ? 2 : 1) * s.channels >= kWidth && s.pixels > 0),
        reach_(s, executor, packed_ && s.pixels * kPixelBytes > kCachedBytes) {
    packed_ = packed_ && plan_packing();
    if (!packed_) parts_ = ceil_div(tiles_, 4);
    group_ = packed_ ? kWidth : s.channels;
    // Slopes are summed over channels, in order, so one task takes them all.
    shares_ = packed_ && !kSlopes ? ceil_div(s.channels, group_) : 1;
    if (kSlopes && s.affine) theta_sums_.resize(s.batch * parts_ * kTheta);

    const int64_t tasks = s.batch * parts_ * shares_;
    const double work = static_cast<double>(s.points) * (s.channels + 1) * kTaps<D, K> / 4;
    executor.parallel_for(tasks, work / max<int64_t>(parts_ * shares_, 1),
                          [&](int64_t begin, int64_t end) { run_tasks(begin, end); });
    if (kSlopes && s.affine) write_theta();
  }

 private:
  static constexpr int kTheta = D * (D + 1);

  // Cuts the points into parts that each pack their own band. More parts mean bands that fit the
  // cache, but on a scattered grid each part packs everything. Says whether packing pays at all.
  bool plan_packing() {
    const int64_t tasks = s_.batch * (kSlopes ? 1 : ceil_div(s_.channels, kWidth));
    parts_ = max(ceil_div(s_.pixels * kPixelBytes, kCachedBytes),
                 ceil_div(kEnoughTasks, max<int64_t>(tasks, 1)));
    for (parts_ = min(parts_, tiles_); parts_ > 0; parts_ /= 2) {
      int64_t total = 0, most = 0;
      for (int64_t i = 0; i < s_.batch * parts_; ++i) {
        const int64_t pixels = band_of(i / parts_, i % parts_).size() * band_width(s_);
        total += pixels, most = max(most, pixels);
      }
      const int64_t points = s_.batch * s_.points;
      if (most * kPixelBytes > kScratchBytes) return false;
      // With one task there would be one thread at work, which is worse than packing twice.
      const bool fewest = parts_ == 1 || (tasks == 1 && parts_ < 4);
      if (fewest || total <= max(3 * s_.batch * s_.pixels / 2, points / 2)) {
        return total * kWidth <= points * kTaps<D, K> * min<int64_t>(s_.channels, kWidth);
      }
    }
    return false;
  }

  Band band_of(int64_t n, int64_t part) const {
    return reach_.of(n, cut(tiles_, parts_, part), cut(tiles_, parts_, part + 1));
  }

  Window<const T, D> open(int64_t n, int64_t part, int64_t channel, Scratch<T>& scratch) const {
    const int64_t offset = n * s_.channels * s_.pixels + channel * s_.channel_stride;
    if (!packed_) {
      const Band whole = {0, static_cast<int32_t>(s_.size[D - 1])};
      auto window = make_window(s_, s_.x + offset, s_.strides[0], whole, channel, group_);
      window.before = offset, window.after = s_.batch * s_.channels * s_.pixels - offset;
      return window;
    }
    const Band band = band_of(n, part);
    const int64_t pixels = band.size() * band_width(s_);
    T* packed = scratch.reserve((pixels + 1) * kWidth);
    auto window = make_window<const T>(s_, packed, kWidth, band, channel, group_);
    window.after = (pixels + 1) * kWidth;
    // Lanes without a channel are never used, but must not hold denormals, which are slow.
    if (window.channels < kWidth) std::memset(packed, 0, pixels * kPixelBytes);
    transpose_matrix(s_.x + offset + band.first * band_width(s_), s_.pixels, packed, kWidth,
                     window.channels, pixels);
    return window;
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
          for (int i = 0; i < slopes[t].count; i += kWidth) store(Vec<A>(0), sums + i);
        }
      }
      // A nearest pixel does not move with its coordinate.
      if constexpr (!kSlopes || K > 1) {
        for (int64_t c = share * group_; c < s_.channels; c += shares_ * group_) {
          const Window<const T, D> window = open(n, part, c, packed);
          for (int64_t t = 0; t < count; ++t) {
            tile.place(n, first + t, s_.points);
            read_coordinates(s_, tile);
            Tile<A, D>* sums = kSlopes ? slopes + t : nullptr;
            packed_ || s_.channels_last ? gather_across_channels<kSlopes>(s_, window, tile, sums)
                                        : gather_across_points<kSlopes>(s_, window, tile, sums);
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
  bool packed_;
  const Reach reach_;
  int64_t group_ = 0;   // channels in a window
  int64_t parts_ = 0;   // of one image's points
  int64_t shares_ = 0;  // of the channels, among tasks
  std::vector<double> theta_sums_;
};

// dX. A task owns a band of a group of channels, and visits every tile that reaches it.
template <class T, int D, int K>
class Scatter {
  using A = Acc<T>;
  static constexpr int kWidth = kLanes<A>;

  // Where a task sums. A copy of its band pays only if points are dense enough.
  enum class Sums { packed, with_margins, plain };

 public:
  Scatter(const Sampling<T, D, K>& s, Executor& executor)
      : s_(s),
        tiles_(ceil_div(s.points, kTile)),
        sums_(choose_sums()),
        group_(sums_ == Sums::packed ? kWidth : min<int64_t>(s.channels, kPlanesAtOnce)),
        groups_(ceil_div(s.channels, group_)),
        bands_(most_bands()),
        reach_(s, executor, bands_ > 1) {
    // A tile that straddles bands is visited by each.
    const int64_t fewest =
        max<int64_t>(ceil_div(group_bytes(), kScratchBytes), 1 + (s.batch * groups_ == 1));
    while (bands_ / 2 >= fewest && bands_ * mean_reach() > 1) bands_ /= 2;

    const double work = (static_cast<double>(s.points) * kTaps<D, K> + s.pixels / 8.0) *
                        (sums_ == Sums::packed ? 3 : group_);
    executor.parallel_for(
        s.batch * groups_ * bands_, work / bands_, [&](int64_t begin, int64_t end) {
          Scratch<A> scratch;
          for (int64_t task = begin; task < end; ++task) {
            const int64_t index = task % bands_, extent = s.size[D - 1];
            const Band band = {static_cast<int32_t>(cut(extent, bands_, index)),
                               static_cast<int32_t>(cut(extent, bands_, index + 1))};
            run_task(task / bands_ / groups_, task / bands_ % groups_ * group_, band, scratch);
          }
        });
  }

 private:
  Sums choose_sums() const {
    const bool dense = 4 * s_.points * kTaps<D, K> >= s_.pixels;
    const bool many = 2 * s_.channels >= kWidth;
    if (many && (dense || s_.channels_last)) return Sums::packed;
    // Corners are 32-bit, and a thin image would be mostly margin.
    const bool fits = band_width(s_) < (1 << 22) && s_.size[D - 1] >= K;
    return dense && fits ? Sums::with_margins : Sums::plain;
  }

  int64_t group_bytes() const { return s_.pixels * group_ * sizeof(A); }

  int64_t most_bands() const {
    const int64_t for_threads = min(ceil_div(kEnoughTasks, s_.batch * groups_), tiles_ / 8);
    const int64_t wanted = max(ceil_div(group_bytes(), kCachedBytes), for_threads);
    return min<int64_t>(std::bit_ceil(static_cast<uint64_t>(wanted)), s_.size[D - 1]);
  }

  // As a share of the image.
  double mean_reach() const {
    double total = 0;
    for (int64_t n = 0; n < s_.batch; ++n) {
      for (int64_t t = 0; t < tiles_; ++t) total += reach_.of(n, t, t + 1).size();
    }
    return total / max<int64_t>(s_.batch * tiles_ * s_.size[D - 1], 1);
  }

  void run_task(int64_t n, int64_t channel, Band band, Scratch<A>& scratch) const {
    T* dx = s_.dx + n * s_.channels * s_.pixels + channel * s_.channel_stride +
            band.first * s_.strides[D - 1];
    const bool in_place = sums_ == Sums::plain && !kIsNarrow<T> && !s_.channels_last;
    auto sums = make_window(s_, reinterpret_cast<A*>(dx), 1, band, channel, group_);
    if (in_place) {
      for (int c = 0; c < sums.channels; ++c) {
        std::fill_n(sums.data + c * s_.pixels, band.size() * band_width(s_), A(0));
      }
    } else {
      move_to_scratch(sums, scratch);
    }

    Tile<A, D> tile;
    for (int64_t t = 0; t < tiles_; ++t) {
      if (!reach_.of(n, t, t + 1).meets(band)) continue;
      tile.place(n, t, s_.points);
      read_coordinates(s_, tile);
      if (sums_ == Sums::packed) scatter_channels(s_, sums, tile);
      if (sums_ == Sums::with_margins) scatter_runs(s_, sums, tile);
      for (int i = 0; sums_ == Sums::plain && i < tile.count; i += kWidth) {
        scatter_singly(s_, sums, tile, i);
      }
    }
    if (!in_place) sums_ == Sums::packed ? write_packed(sums, dx) : write_planes(sums, dx);
  }

  void move_to_scratch(Window<A, D>& sums, Scratch<A>& scratch) const {
    const int margin = sums_ == Sums::with_margins ? K : 0;
    int64_t stride = sums_ == Sums::packed ? kWidth : 1, origin = 0;
    for (int a = 0; a < D; ++a) {
      sums.strides[a] = stride, origin += margin * stride;
      stride *= (a == D - 1 ? sums.band.size() : s_.size[a]) + 2 * margin;
    }
    const int64_t count = sums_ == Sums::packed ? stride : stride * sums.channels;
    sums.channel_stride = stride;
    sums.data = std::fill_n(scratch.reserve(count), count, A(0)) - count + origin;
  }

  void write_packed(const Window<A, D>& sums, T* dx) const {
    const int64_t pixels = sums.band.size() * band_width(s_);
    if (!s_.channels_last)
      return transpose_matrix(sums.data, kWidth, dx, s_.pixels, pixels, sums.channels);
    for (int64_t i = 0; i < pixels; ++i) {
      store(load(sums.data + i * kWidth), dx + i * s_.channels, static_cast<int>(sums.channels));
    }
  }

  void write_planes(const Window<A, D>& sums, T* dx) const {
    const int64_t width = s_.size[0], height = D == 2 ? sums.band.size() : s_.size[1];
    for (int64_t z = 0; z < (D == 2 ? 1 : sums.band.size()); ++z) {
      for (int64_t y = 0; y < height; ++y, dx += s_.strides[1]) {
        for (int64_t c = 0; c < sums.channels; ++c) {
          const A* row =
              sums.data + c * sums.channel_stride + z * sums.strides[D - 1] + y * sums.strides[1];
          if (s_.channels_last) {
            for (int64_t x = 0; x < width; ++x) round_into(dx[x * s_.channels + c], row[x]);
            continue;
          }
          for_vectors<A>(width, [&](int64_t x, int count) ONNX_EXT_LAMBDA {
            store(load(row + x, count), dx + c * s_.pixels + x, count);
          });
        }
      }
    }
  }

  const Sampling<T, D, K>& s_;
  const int64_t tiles_;  // of one image
  const Sums sums_;
  const int64_t group_;  // channels in a window
  const int64_t groups_;
  int64_t bands_;
  const Reach reach_;
};

}  // namespace

template <>
void Sampler::run<kThisBackend>(const Call& call) const {
  dispatch_sampling(*this, call, [&]<class T, int D, int K>(const Sampling<T, D, K>& s) {
    if (s.y) Gather<false, T, D, K>(s, call.executor);
    if (s.dwhere) Gather<true, T, D, K>(s, call.executor);
    if (s.dx && s.batch * s.channels * s.pixels > 0) Scatter<T, D, K>(s, call.executor);
  });
}

}  // namespace onnx_ext::grid_sample
