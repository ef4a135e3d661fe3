// One streaming pass. The settings stay on the device, so one thread of each block reduces them.
#include "core/packs.cuh"
#include "optimizer_step/math.h"

namespace onnx_ext::optimizer_step {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock) optimizer_step(const __grid_constant__ Problem<T> p) {
  using A = Acc<T>;
  __shared__ Rule<A> rule;
  if (threadIdx.x == 0) rule = p.rule();
  __syncthreads();
  const int rank = blockIdx.x * kBlock + threadIdx.x;
  for_packs<T>(0, p.size, rank, gridDim.x * kBlock, [&](int64_t i, auto count) {
    constexpr int N = decltype(count)::value;
    Pack<A, N> parameter = load_pack<N>(p.parameter + i), first = {}, second = {};
    const Pack<A, N> gradient = load_pack<N>(p.gradient + i);
    if (p.first) first = load_pack<N>(p.first + i);
    if (p.second) second = load_pack<N>(p.second + i);
    A health = 0;
    ONNX_EXT_UNROLL
    for (int j = 0; j < N; ++j) {
      health += gradient[j] - gradient[j];
      rule.apply(parameter[j], gradient[j], first[j], second[j]);
    }
    if (p.health && health != 0) atomicAdd(p.health, health);
    if (p.next_parameter) store_pack(parameter, p.next_parameter + i);
    if (p.next_first) store_pack(first, p.next_first + i);
    if (p.next_second) store_pack(second, p.next_second + i);
  });
}

}  // namespace

template <>
void OptimizerStep::run<Backend::cuda>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(*this, call);
    const Stream stream(call.executor);
    stream.zero(p.health, p.health != nullptr);
    stream.launch(optimizer_step<T>, Team<kBlock>{1}.blocks(ceil_div(p.size, 2 * kPack<T>)), kBlock,
                  p);
  });
}

}  // namespace onnx_ext::optimizer_step
