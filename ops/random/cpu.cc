// A page at a time, in a loop that the compiler vectorises.
#include "core/simd.h"
#include "random/math.h"

namespace onnx_ext::random {

template <>
void Random::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const Problem<T> problem(*this, call);
    call.executor.parallel_for(
        ceil_div(problem.size, kPage), kPage, [&](int64_t begin, int64_t end) {
          const Problem<T> p = problem;  // a local copy, which no store can alias
          for (int64_t page = begin; page < end; ++page) {
            const uint64_t key = p.page_key(page);
            const int size = static_cast<int>(min(kPage, p.size - page * kPage));
            alignas(64) A values[kPage];
            for (int i = 0; i < size; ++i) values[i] = p.draw(key, i);
            for_vectors<A>(size, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
              store(load(values + i, count), p.y + page * kPage + i, count);
            });
          }
        });
  });
}

}  // namespace onnx_ext::random
