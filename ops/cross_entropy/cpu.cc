// Cross entropy in three passes over a piece that stays in cache: the peak, the sums, the gradient.
// The second pass is all arithmetic, so it prefetches the next piece: memory never stands idle.
#include "cross_entropy/cpu_columns.h"
#include "cross_entropy/cpu_rows.h"

namespace onnx_ext::cross_entropy {
namespace {

template <class T, bool kDense>
double sum_losses(const Problem<T>& p, Acc<T> factor, Executor& executor) {
  const auto sum = [&]<class Kernel>(int64_t items, int64_t logits_each, int64_t multiple) {
    // Long enough that prefetching pays, as long as that leaves enough parts to share out.
    const int64_t logits = clamp(items * logits_each / 64, 2 * kPieceLogits, 64 * kPieceLogits);
    const int64_t step = ceil_div(logits, max<int64_t>(logits_each, 16) * multiple);
    return parallel_sum(
        executor, items, step * multiple, 0.5 * logits_each + 8,
        [&](int64_t begin, int64_t end) { return Kernel(p, factor).run(begin, end); });
  };
  using ByRow = Rows<T, kDense>;
  using ByColumn = Columns<T, kDense>;
  using Turned = ShortRows<T, kDense>;
  if (p.inner == 1 && p.classes <= Turned::kMostClasses) {
    return sum.template operator()<Turned>(p.outer, p.classes, Turned::kRows);
  }
  if (p.inner == 1) return sum.template operator()<ByRow>(p.outer, p.classes, ByRow::batch(p));
  const int64_t width = ByColumn::width(p);
  return sum.template operator()<ByColumn>(p.outer * ceil_div(p.inner, width), p.classes * width,
                                           1);
}

}  // namespace

template <>
void CrossEntropyLoss::run<kThisBackend>(const Call& call) const {
  dispatch_real(call.inputs[0].dtype, [&]<class T>(T) {
    const Problem<T> p(*this, call);
    const double denominator = check_labels(p, call.executor);
    const auto factor = static_cast<Acc<T>>(p.factor(denominator));
    p.finish(p.dense ? sum_losses<T, true>(p, factor, call.executor)
                     : sum_losses<T, false>(p, factor, call.executor),
             denominator);
  });
}

}  // namespace onnx_ext::cross_entropy
