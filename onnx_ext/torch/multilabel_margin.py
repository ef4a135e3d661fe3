"""The multilabel margin loss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .launch import Attributes
from .loss import LossOperator, choose_reduction, reduce


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`torch.nn.functional.multilabel_margin_loss`. The loss of 16-bit scores is float32."""
    attributes = {"reduction": choose_reduction(size_average, reduce, reduction)}
    return _OPERATOR.loss((input, target), attributes)


class MultiLabelMarginLoss(nn.MultiLabelMarginLoss):
    """`torch.nn.MultiLabelMarginLoss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return multilabel_margin_loss(input, target, reduction=self.reduction)


def _denominator(inputs: Sequence[Any], attributes: Attributes) -> int:
    return inputs[0].shape[0] if inputs[0].dim() == 2 else 1


def _formula(inputs: Sequence[Any], attributes: Attributes) -> Tensor:
    """The loss is piecewise linear, so its tangent has the same derivatives of every order."""
    x, target = inputs
    slope = _OPERATOR((x.detach(), target, None), (False, True), {"reduction": "sum"})[1]
    items = (slope * x).sum(-1)
    return reduce(items, attributes["reduction"], _denominator(inputs, attributes))


_OPERATOR = LossOperator("MultiLabelMarginLoss", _formula, _denominator)
