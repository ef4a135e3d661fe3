// The sampler on the CPU. Each output has its own way to cut the work, and so its own pass.
#include "grid_sample/cpu_gather_tasks.h"
#include "grid_sample/cpu_scatter_tasks.h"

namespace onnx_ext::grid_sample {

template <>
void Sampler::run<kThisBackend>(const Call& call) const {
  dispatch_sampling(*this, call, [&]<class T, int D, int K>(const Sampling<T, D, K>& s) {
    if (s.y) Gather<false, T, D, K>(s, call.executor);
    if (s.dwhere) Gather<true, T, D, K>(s, call.executor);
    if (s.dx && s.batch * s.channels * s.pixels > 0) Scatter<T, D, K>(s, call.executor);
  });
}

}  // namespace onnx_ext::grid_sample
