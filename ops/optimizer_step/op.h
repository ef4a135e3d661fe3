// One parameter's update by torch.optim's SGD, Adam or AdamW, in one trip through memory.
#pragma once

#include "core/operator.h"

namespace onnx_ext::optimizer_step {

enum class Algorithm { sgd, nesterov, adam, adamw };

// The columns of `settings`. For SGD the two betas are momentum and dampening.
enum Setting { kRate, kStep, kWeightDecay, kBeta1, kBeta2, kEpsilon, kSettings };

struct OptimizerStep {
  Algorithm algorithm;
  int64_t row;

  explicit OptimizerStep(const Attributes& attributes)
      : algorithm(attributes.choice<Algorithm>("algorithm", {{"sgd", Algorithm::sgd},
                                                             {"nesterov", Algorithm::nesterov},
                                                             {"adam", Algorithm::adam},
                                                             {"adamw", Algorithm::adamw}})),
        row(attributes.within<int64_t>("row", 0, 1 << 30)) {}

  static Schema schema() {
    return {"OptimizerStep",
            {{"parameter", kReal},
             {"gradient", kSame},
             {"settings", kDouble},
             {"first_moment", kSame | kOptional},
             {"second_moment", kSame | kOptional},
             {"grad_scale", kWide | kOptional}},
            {{"next_parameter", 0},
             {"health", 0, kWidened},
             {"next_first_moment", 0},
             {"next_second_moment", 0}},
            {{"algorithm", "sgd"}, {"row", 0}}};
  }

  bool adaptive() const { return algorithm == Algorithm::adam || algorithm == Algorithm::adamw; }

  std::vector<Shape> shapes(const Tensors& in) const {
    const Shape &shape = in[0].shape, &settings = in[2].shape;
    require_shape("gradient", in[1], shape, "the shape of parameter");
    require(settings.rank() == 2 && agree(settings[1], kSettings) &&
                (settings[0] > row || is_symbol(settings[0])),
            "settings has shape ", settings, ", but takes ", int{kSettings}, " columns and a row ",
            row);
    require(in[3] || algorithm == Algorithm::sgd, "first_moment is missing");
    require(static_cast<bool>(in[4]) == adaptive(),
            "second_moment goes with adam and adamw, and only those");
    if (in[3]) require_shape("first_moment", in[3], shape, "the shape of parameter");
    if (in[4]) require_shape("second_moment", in[4], shape, "the shape of parameter");
    if (in[5]) require_shape("grad_scale", in[5], {}, "a scalar");
    return {shape, {}, shape, shape};
  }

  template <Backend>
  void run(const Call& call) const;
};

using Operators = OperatorList<OptimizerStep>;

}  // namespace onnx_ext::optimizer_step
