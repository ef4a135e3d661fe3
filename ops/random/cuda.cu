// A block takes a page.
#include "core/packs.cuh"
#include "random/math.h"

namespace onnx_ext::random {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock) draw(const __grid_constant__ Problem<T> p) {
  const int64_t first = blockIdx.x * kPage;
  const uint64_t key = p.page_key(blockIdx.x);
  for_packs<T>(first, min(first + kPage, p.size), threadIdx.x, kBlock, [&](int64_t i, auto count) {
    Pack<Acc<T>, decltype(count)::value> values;
    ONNX_EXT_UNROLL
    for (int j = 0; j < count; ++j) values[j] = p.draw(key, static_cast<uint32_t>(i - first + j));
    store_pack(values, p.y + i);
  });
}

}  // namespace

template <>
void Random::run<Backend::cuda>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(*this, call);
    Stream(call.executor).launch(draw<T>, ceil_div(p.size, kPage), kBlock, p);
  });
}

}  // namespace onnx_ext::random
