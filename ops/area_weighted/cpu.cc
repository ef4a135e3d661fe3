// One streaming pass: each cell's loss and gradient are made as it goes by.
#include "area_weighted/math.h"
#include "core/memory.h"
#include "core/sum.h"

namespace onnx_ext::area_weighted {
namespace {

constexpr int64_t kChunk = 16384;  // elements that one task sums

template <class T>
constexpr int64_t kAhead = 2048 / sizeof(T);

// Elements [begin, end) of the fields, all in one sample.
template <class T, Kind kKind>
double sum_range(const Problem<T>& problem, int64_t begin, int64_t end, Acc<T> scale) {
  using A = Acc<T>;
  const Problem<T> p = problem;  // a local copy, which no store can alias
  WideSum sum;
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
                                    load(p.target, begin + i, count), weight, kKind, p.ignore_nan);
      if (p.gradient) store(cell.slope * scale, p.gradient + begin + i, count);
      return cell.loss;
    });
    begin += size;
  }
  return sum.total();
}

template <class T>
void run_samples(const Problem<T>& p, Executor& executor) {
  const int64_t chunks = ceil_div(p.sample_size, kChunk);
  const auto sum = p.kind == Kind::mse ? sum_range<T, Kind::mse> : sum_range<T, Kind::mae>;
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
