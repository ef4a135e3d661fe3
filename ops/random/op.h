// Counter-based random numbers, for dropout: a pure function of the key, the stream and the index.
// ONNX Runtime's own generator has state that cannot be saved.
#pragma once

#include "core/operator.h"

namespace onnx_ext::random {

struct Random {
  bool mask;  // `scale` with `probability`, else 0. Otherwise uniform on [0, 1).
  double probability, scale;
  int64_t stream;

  explicit Random(const Attributes& attributes)
      : mask(attributes.choice<bool>("distribution", {{"uniform", false}, {"bernoulli", true}})),
        probability(attributes.within("probability", 0.0, 1.0)),
        scale(attributes.get<double>("scale")),
        stream(attributes.get<int64_t>("stream")) {}

  static Schema schema() {
    return {"Random",
            {{"like", kReal}, {"key", kIndex}},
            {{"Y", 0}},
            {{"distribution", "uniform"}, {"probability", 0.5}, {"scale", 1.0}, {"stream", 0}}};
  }

  std::vector<Shape> shapes(const Tensors& in) const {
    require_shape("key", in[1], {2}, "a seed and a counter");
    return {in[0].shape};
  }

  template <Backend>
  void run(const Call& call) const;
};

using Operators = OperatorList<Random>;

}  // namespace onnx_ext::random
