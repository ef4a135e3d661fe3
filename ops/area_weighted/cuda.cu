// One streaming pass. A team sums a chunk of a sample, and a second launch adds the chunks in
// order.
#include "area_weighted/math.h"
#include "core/packs.cuh"

namespace onnx_ext::area_weighted {
namespace {

// The weights of elements [i, i + N).
template <int N, class T>
__device__ Pack<Acc<T>, N> weights_at(const Problem<T>& p, int64_t i) {
  Pack<Acc<T>, N> weights;
  const int64_t run = i / p.run, within = i - run * p.run;
  if constexpr (N > 1) {
    if (within + N > p.run) {
      ONNX_EXT_UNROLL
      for (int j = 0; j < N; ++j) weights[j] = weights_at<1>(p, i + j)[0];
      return weights;
    }
  }
  const auto found = p.weights_of_run(run);
  if (p.area_varies) weights = load_pack<N>(p.area, found.area_offset + within);
  ONNX_EXT_UNROLL
  for (int j = 0; j < N; ++j) {
    weights[j] = found.of_channel * (p.area_varies ? weights[j] : p.area[found.area_offset]);
  }
  return weights;
}

// `parts` is null where a sample is one chunk.
template <class T>
__global__ void __launch_bounds__(kBlock)
    area_weighted(const __grid_constant__ Problem<T> p, Team<kBlock> team, int64_t chunk,
                  int64_t chunks, double* parts) {
  using A = Acc<T>;
  team.for_items(p.samples * chunks, [&](int64_t item, bool active) {
    const int64_t sample = item / chunks, begin = sample * p.sample_size + item % chunks * chunk;
    const int64_t end = active ? min(begin + chunk, (sample + 1) * p.sample_size) : begin;
    const A scale = p.scale(sample);
    double sum = 0;
    for_packs<T>(begin, end, team.rank(), team.size, [&](int64_t i, auto count) {
      constexpr int N = decltype(count)::value;
      const auto prediction = load_pack<N>(p.prediction + i), target = load_pack<N>(p.target, i);
      const auto weights = weights_at<N>(p, i);
      Pack<A, N> gradient;
      A loss = 0;
      ONNX_EXT_UNROLL
      for (int j = 0; j < N; ++j) {
        const auto cell = weigh_error(prediction[j], target[j], weights[j], p.kind, p.ignore_nan);
        loss += cell.loss, gradient[j] = cell.slope * scale;
      }
      if (p.gradient) store_pack(gradient, p.gradient + i);
      sum += loss;
    });
    sum = team.reduce(sum);
    if (!active || team.rank() != 0) return;
    if (parts) {
      parts[item] = sum;
    } else if (chunks == 1) {
      p.report(sample, sum);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    add_chunks(const __grid_constant__ Problem<T> p, int64_t chunks, const double* parts) {
  const double sum = block_sum<kBlock>(parts + blockIdx.x * chunks, chunks);
  if (threadIdx.x == 0) p.report(blockIdx.x, sum);
}

}  // namespace

template <>
void AreaWeightedLoss::run<Backend::cuda>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(*this, call);
    const Stream stream(call.executor);
    constexpr int64_t kUnit = 4 * kBlock * kPack<T>;
    const int64_t chunk = kUnit * ceil_div(p.samples * p.sample_size + 1, kUnit * kMostBlocks);
    const int64_t chunks = max<int64_t>(ceil_div(p.sample_size, chunk), 1);
    const auto team = Team<kBlock>::of(ceil_div(p.sample_size, 2 * kPack<T>));
    double* parts = stream.scratch<double>(p.loss && chunks > 1 ? p.samples * chunks : 0);
    stream.launch(area_weighted<T>, team.blocks(p.samples * chunks), kBlock, p, team, chunk, chunks,
                  parts);
    if (parts) stream.launch(add_chunks<T>, p.samples, kBlock, p, chunks, parts);
  });
}

}  // namespace onnx_ext::area_weighted
