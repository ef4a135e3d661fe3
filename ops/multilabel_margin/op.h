// torch.nn.functional.multilabel_margin_loss, with its gradient from the same trip through memory.
#pragma once

#include "core/loss.h"

namespace onnx_ext::multilabel_margin {

struct MultiLabelMarginLoss : Loss {
  using Loss::Loss;

  static Schema schema() {
    const char* hint = "; onnx_ext.label_lists turns multi-hot labels into these index lists";
    return Loss::schema("MultiLabelMarginLoss", {{"x", kReal}, {"target", kIndex, hint}}, {});
  }

  std::vector<Shape> shapes(const Tensors& in) const {
    const Shape &x = in[0].shape, &target = in[1].shape;
    require(x.rank() <= 2, "x has shape ", x, ", but takes [], [C] or [N, C]");
    require(x.empty() || x.back() < (int64_t{1} << 31), "x has shape ", x,
            ", but takes fewer than 2^31 classes");
    const bool one_class = x.rank() + target.rank() == 1 && x.count() == 1 && target.count() == 1;
    if (!one_class) require_shape("target", in[1], x, "the shape of x, padded with -1");
    return output_shapes(in, x.rank() == 2 ? Shape{x[0]} : Shape{});
  }

  template <Backend>
  void run(const Call& call) const;
};

using Operators = OperatorList<MultiLabelMarginLoss>;

}  // namespace onnx_ext::multilabel_margin
