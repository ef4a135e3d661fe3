// The weather models' loss: an error that is weighted by each cell's area and each channel's worth.
#pragma once

#include "core/loss.h"

namespace onnx_ext::area_weighted {

enum class Kind { mse, mae };

inline constexpr int kMostAreaRank = 6;

struct AreaWeightedLoss : Loss {
  Kind kind;
  bool ignore_nan;

  explicit AreaWeightedLoss(const Attributes& attributes)
      : Loss(attributes),
        kind(attributes.choice<Kind>("kind", {{"mse", Kind::mse}, {"mae", Kind::mae}})),
        ignore_nan(attributes.flag("ignore_nan")) {}

  static Schema schema() {
    return Loss::schema("AreaWeightedLoss",
                        {{"prediction", kReal},
                         {"target", kSame | kWide},
                         {"area", kSame | kWide},
                         {"channel_weight", kSame | kWide | kOptional}},
                        {{"kind", "mse"}, {"ignore_nan", 0}});
  }

  std::vector<Shape> shapes(const Tensors& in) const {
    const Shape &prediction = in[0].shape, &area = in[2].shape;
    require(prediction.rank() > 0, "prediction has shape [], but takes at least one dimension");
    require_shape("target", in[1], prediction, "the shape of prediction");
    require(area.rank() <= kMostAreaRank, "area has shape ", area, ", but takes at most ",
            kMostAreaRank, " dimensions");
    const int leading = prediction.rank() - area.rank();
    bool broadcasts = leading >= 0;
    for (int i = 0; broadcasts && i < area.rank(); ++i) {
      broadcasts = area[i] == 1 || agree(area[i], prediction[leading + i]);
    }
    require(broadcasts, "area has shape ", area, ", but takes the last dimensions of prediction, ",
            prediction, ", or 1 for any of them");
    if (in[3]) {
      require(leading > 0, "channel_weight takes a dimension of prediction, ", prediction,
              ", before those of area, ", area);
      require_shape("channel_weight", in[3], {prediction[leading - 1]},
                    "the dimension of prediction before those of area");
    }
    return output_shapes(in, {prediction[0]});
  }

  template <Backend>
  void run(const Call& call) const;
};

using Operators = OperatorList<AreaWeightedLoss>;

}  // namespace onnx_ext::area_weighted
