// One streaming pass.
#include "core/sum.h"
#include "optimizer_step/math.h"

namespace onnx_ext::optimizer_step {
namespace {

// Returns 0, or NaN if some gradient is not finite.
template <class T>
double update(const Problem<T> p, const Rule<Acc<T>> rule, int64_t begin, int64_t end) {
  using A = Acc<T>;
  Vec<A> health = A(0);
  for_vectors<A>(end - begin, [&](int64_t i, int count) ONNX_EXT_LAMBDA {
    i += begin;
    Vec<A> parameter = load(p.parameter + i, count);
    Vec<A> first = p.first ? load(p.first + i, count) : A(0);
    Vec<A> second = p.second ? load(p.second + i, count) : A(0);
    const Vec<A> gradient = load(p.gradient + i, count);
    health += gradient - gradient;
    rule.apply(parameter, gradient, first, second);
    // A moment that gets no more gradient decays into denormals, which are slow on some processors.
    const auto flushed = [](Vec<A> x) ONNX_EXT_LAMBDA {
      return select(abs(x) < std::numeric_limits<A>::min(), A(0), x);
    };
    if (p.next_parameter) store(parameter, p.next_parameter + i, count);
    if (p.next_first) store(flushed(first), p.next_first + i, count);
    if (p.next_second) store(flushed(second), p.next_second + i, count);
  });
  return sum_lanes(health);
}

}  // namespace

template <>
void OptimizerStep::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(*this, call);
    const auto rule = p.rule();
    const double health =
        parallel_sum(call.executor, p.size, 8192, 1,
                     [&](int64_t begin, int64_t end) { return update(p, rule, begin, end); });
    if (p.health) *p.health = static_cast<Acc<T>>(health);
  });
}

}  // namespace onnx_ext::optimizer_step
