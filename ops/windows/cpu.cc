// Every plane has the same geometry, so it is worked out once, as a table.
#include "core/memory.h"
#include "core/shuffle.h"
#include "windows/math.h"

namespace onnx_ext::windows {
namespace {

// Windows along one row for which a tap is inside the image.
struct Run {
  int32_t tap, window, pixel, count;
};

template <class T>
std::vector<Run> find_runs(const Problem<T>& p) {
  const Axis& x = p.axes[2];
  std::vector<Run> runs;
  for (int32_t tap = 0; tap < p.taps; ++tap) {
    const int64_t shift = x.padding - tap % x.taps * x.dilation;
    const int64_t first = ceil_div(max<int64_t>(shift, 0), x.stride);
    const int64_t end = min(ceil_div(max<int64_t>(x.pixels + shift, 0), x.stride), x.windows);
    for (int64_t row = 0; first < end && row < p.windows; row += x.windows) {
      const auto window = static_cast<int32_t>(row + first);
      const int32_t pixel = p.pixel_of(window, tap);
      if (pixel >= 0) runs.push_back({tap, window, pixel, static_cast<int32_t>(end - first)});
    }
  }
  return runs;
}

// pixels[tap * pitch + window], negative for padding.
template <class T>
std::vector<int32_t> find_pixels(const Problem<T>& p, int64_t pitch) {
  std::vector<int32_t> pixels(p.taps * pitch, -1);
  for (const Run run : find_runs(p)) {
    for (int i = 0; i < run.count; ++i) {
      pixels[run.tap * pitch + run.window + i] =
          run.pixel + i * static_cast<int32_t>(p.axes[2].stride);
    }
  }
  return pixels;
}

// Calls body(c, first, count, scratch) for groups of one channel's images that fit the first cache.
// Threads split the batch, as the matrix product does, so that columns stay in one core's cache.
template <class T, class Body>
void for_groups(const Problem<T>& p, Executor& executor, const Body& body) {
  const int64_t group = clamp<int64_t>(2048 / p.pixels, 1, 16), groups = ceil_div(p.batch, group);
  executor.parallel_for(p.channels * groups, 0.5 * group * p.taps * p.windows,
                        [&](int64_t begin, int64_t end) {
                          Scratch<Acc<T>> scratch;
                          for (int64_t i = begin; i < end; ++i) {
                            const int64_t first = i / p.channels * group;
                            body(i % p.channels, first, min(group, p.batch - first), scratch);
                          }
                        });
}

template <class T>
void write_plane(const Acc<T>* sums, T* plane, int64_t size) {
  for_vectors<Acc<T>>(size, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
    store(load(sums + i, count), plane + i, count);
  });
}

template <class T>
void unfold(const Problem<T>& problem, Executor& executor) {
  const std::vector<Run> runs = find_runs(problem);
  int64_t covered = 0;
  for (const Run run : runs) covered += run.count;
  for_groups(problem, executor, [&](int64_t c, int64_t first, int64_t images, auto&) {
    const Problem<T> p = problem;  // a local copy, which no store can alias
    for (int64_t tap = 0; covered < p.taps * p.windows && tap < p.taps; ++tap) {
      std::fill_n(p.out + p.column(first, c, tap), images * p.windows, T{});
    }
    const int64_t stride = p.axes[2].stride, image = p.channels * p.pixels;
    for (const Run run : runs) {
      const T* from = p.in + first * image + c * p.pixels + run.pixel;
      T* to = p.out + p.column(first, c, run.tap) + run.window;
      for_vectors<Acc<T>>(run.count, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
        for (int64_t n = 0; stride == 1 && n < images; ++n) {
          store(load(from + n * image + i, count), to + n * p.windows + i, count);
        }
        for (int64_t n = 0; stride != 1 && n < images; ++n) {
          for (int64_t j = i; j < i + count; ++j)
            to[n * p.windows + j] = from[n * image + j * stride];
        }
      });
    }
  });
}

// Images are the inner loop: runs of one image overlap, and would wait for each other's stores.
template <class T>
void fold(const Problem<T>& problem, Executor& executor) {
  using A = Acc<T>;
  const std::vector<Run> runs = find_runs(problem);
  for_groups(problem, executor, [&](int64_t c, int64_t first, int64_t images, Scratch<A>& scratch) {
    const Problem<T> p = problem;  // a local copy, which no store can alias
    const int64_t stride = p.axes[2].stride, pitch = p.pixels + kLanes<A>;
    A* sums = scratch.reserve(images * pitch);
    std::fill_n(sums, images * pitch, A(0));
    for (const Run run : runs) {
      const T* from = p.in + p.column(first, c, run.tap) + run.window;
      A* to = sums + run.pixel;
      for_vectors<A>(run.count, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
        for (int64_t n = 0; stride == 1 && n < images; ++n) {
          store(load(to + n * pitch + i) + load(from + n * p.windows + i, count),
                to + n * pitch + i);
        }
        for (int64_t n = 0; stride != 1 && n < images; ++n) {
          for (int64_t j = i; j < i + count; ++j)
            to[n * pitch + j * stride] += widen(from[n * p.windows + j]);
        }
      });
    }
    for (int64_t n = 0; n < images; ++n) {
      write_plane(sums + n * pitch, p.out + ((first + n) * p.channels + c) * p.pixels, p.pixels);
    }
  });
}

template <class T>
void window_max(const Problem<T>& problem, Acc<T>* choice, Executor& executor) {
  using A = Acc<T>;
  const int64_t pitch = ceil_div(problem.windows, kLanes<A>) * kLanes<A>;
  std::vector<int32_t> pixels = find_pixels(problem, pitch);
  const std::vector<A> signs(pixels.begin(), pixels.end());
  for (int32_t& pixel : pixels) pixel = max(pixel, 0);
  executor.parallel_for(
      problem.planes(), 1.5 * problem.taps * pitch, [&](int64_t begin, int64_t end) {
        const Problem<T> p = problem;  // a local copy, which no store can alias
        for (int64_t plane = begin; plane < end; ++plane) {
          for_vectors<A>(p.windows, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
            Best<Vec<A>> best = {-kInfinity<A>, A(-1)};
            for (int64_t tap = 0, at = i; tap < p.taps; ++tap, at += pitch) {
              best.offer(gather_runs<1>(p.in + plane * p.pixels, &pixels[at])[0][0],
                         static_cast<A>(tap), load(&signs[at]) >= A(0));
            }
            if (p.out) store(best.value, p.out + plane * p.windows + i, count);
            if (choice) store(best.tap, choice + plane * p.windows + i, count);
          });
        }
      });
}

template <class T>
void window_max_grad(const Problem<T>& problem, const Acc<T>* choice, Executor& executor) {
  using A = Acc<T>;
  const std::vector<int32_t> pixels = find_pixels(problem, problem.windows);
  executor.parallel_for(problem.planes(), 3.0 * problem.windows, [&](int64_t begin, int64_t end) {
    const Problem<T> p = problem;  // a local copy, which no store can alias
    Scratch<A> scratch;
    A* sums = scratch.reserve(p.pixels);
    for (int64_t plane = begin; plane < end; ++plane) {
      std::fill_n(sums, p.pixels, A(0));
      for (int64_t w = 0, at = plane * p.windows; w < p.windows; ++w, ++at) {
        if (!(choice[at] >= 0 && choice[at] < static_cast<A>(p.taps - 1) + 0.5f)) continue;
        const int32_t pixel = pixels[static_cast<int64_t>(choice[at]) * p.windows + w];
        if (pixel >= 0) sums[pixel] += widen(p.in[at]);
      }
      write_plane(sums, p.out + plane * p.pixels, p.pixels);
    }
  });
}

}  // namespace

template <>
void Unfold::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    if (call.outputs[0]) unfold(Problem<T>(call, call.inputs[0]), call.executor);
  });
}

template <>
void Fold::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype,
                [&]<class T>(T) { fold(Problem<T>(call, call.outputs[0]), call.executor); });
}

template <>
void WindowMax::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    window_max(Problem<T>(call, call.inputs[0]), call.outputs[1].as<Acc<T>>(), call.executor);
  });
}

template <>
void WindowMaxGrad::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    window_max_grad(Problem<T>(call, call.outputs[0]), call.inputs[2].as<Acc<T>>(), call.executor);
  });
}

}  // namespace onnx_ext::windows
