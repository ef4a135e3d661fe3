// One streaming pass: each cell's loss and gradient are made as it goes by.
#include "area_weighted/math.h"
#include "core/memory.h"
#include "core/sum.h"

namespace onnx_ext::area_weighted {
namespace {

constexpr int64_t kChunk = 16384;  // elements that one task sums

template <class T>
constexpr int64_t kAhead = 4096 / sizeof(T);

// Elements [begin, end) of the fields, all in one sample.
template <class T, Kind kKind, bool kGradient, bool kIgnoreNan>
double sum_range(const Problem<T>& problem, int64_t begin, int64_t end, Acc<T> scale) {
  using A = Acc<T>;
  const Problem<T> p = problem;  // a local copy, which no store can alias
  std::array<WideSum, 1> sum;
  for (int64_t run = begin / p.run; begin < end; ++run) {
    const int64_t within = begin - run * p.run, size = min(p.run - within, end - begin);
    const auto weights = p.weights_of_run(run);
    const Vec<A> constant = weights.of_channel * (p.area_varies ? 1 : p.area[weights.area_offset]);
    add_vectors<A>(sum, size, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
      // The hardware stops at the edge of every page.
      prefetch<1>(p.prediction, begin + i + kAhead<T>);
      p.target.visit([&](auto* target)
                         ONNX_EXT_LAMBDA { prefetch<1>(target, begin + i + kAhead<T>); });
      Vec<A> weight = constant;
      if (p.area_varies) weight *= load(p.area, weights.area_offset + within + i, count);
      const auto cell = weigh_error(load(p.prediction + begin + i, count),
                                    load(p.target, begin + i, count), weight, kKind, kIgnoreNan);
      if (kGradient) store(cell.slope * scale, p.gradient + begin + i, count);
      return cell.loss;
    });
    begin += size;
  }
  return sum[0].total();
}

// An area such as (H, 1) cuts narrow fields into runs of a few vectors, which cost more to start
// than to sum. If it is small beside the fields, it is broadcast here once, and then is one run.
template <class T>
void lengthen_runs(Problem<T>& p, Scratch<Acc<T>>& scratch) {
  int64_t runs = 1;
  for (int i = 0; i < p.groups; ++i) runs *= p.group_size[i];
  const int64_t size = runs * p.run, most = min<int64_t>(p.samples * p.sample_size / 8, 1 << 17);
  if (runs == 1 || p.run >= 32 * kLanes<Acc<T>> || size > most) return;
  Acc<T>* area = scratch.reserve(size);
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t offset = p.weights_of_run(run).area_offset;
    for_vectors<Acc<T>>(p.run, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
      store(p.area_varies ? load(p.area, offset + i, count) : p.area[offset],
            area + run * p.run + i, count);
    });
  }
  p.area.data = area, p.area.narrow = false;
  p.run = size, p.area_varies = true, p.groups = 0;
}

template <class T>
void run_samples(Problem<T> p, Executor& executor) {
  Scratch<Acc<T>> area;
  lengthen_runs(p, area);
  const int64_t chunks = ceil_div(p.sample_size, kChunk);
  double (*sum)(const Problem<T>&, int64_t, int64_t, Acc<T>) = nullptr;
  dispatch_value<0, 1>(p.gradient != nullptr, [&](auto gradient) {
    dispatch_value<0, 1>(p.ignore_nan, [&](auto ignore_nan) {
      sum = p.kind == Kind::mse ? sum_range<T, Kind::mse, gradient, ignore_nan>
                                : sum_range<T, Kind::mae, gradient, ignore_nan>;
    });
  });
  std::vector<double> sums(p.samples * chunks);
  const double cycles = 0.5 * min(p.sample_size, kChunk) + 40;
  executor.parallel_for(std::ssize(sums), cycles, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t sample = i / chunks, first = sample * p.sample_size, at = i % chunks * kChunk;
      sums[i] = sum(p, first + at, first + min(at + kChunk, p.sample_size), p.scale(sample));
    }
  });
  for (int64_t sample = 0; sample < p.samples; ++sample) {
    const auto first = sums.begin() + sample * chunks;
    p.report(sample, std::accumulate(first, first + chunks, 0.0));
  }
}

}  // namespace

template <>
void AreaWeightedLoss::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype,
                [&]<class T>(T) { run_samples(Problem<T>(*this, call), call.executor); });
}

}  // namespace onnx_ext::area_weighted
