"""What the losses share in PyTorch: when the gradient is made, and how it is differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .launch import Attributes
from .operator import (
    Gradients,
    Operator,
    is_plain_eager,
    records_gradient,
    save_call,
    total,
    wide_type,
)

# (inputs, attributes) -> the loss, in plain differentiable PyTorch
Formula = Callable[[Sequence[Any], Attributes], Tensor]
# (inputs, attributes) -> what the mean divides by
Denominator = Callable[[Sequence[Any], Attributes], Tensor | int]


class LossOperator(Operator):
    """An operator with the outputs (loss, gradient), whose last input is grad_scale.

    The kernel gives the gradient by the first input. The rare derivatives (by a soft target or a
    weight, and all of higher order) are autograd's, taken from `formula`.
    """

    def __init__(self, name: str, formula: Formula, denominator: Denominator) -> None:
        super().__init__(name, self._backward)
        self.formula, self.denominator = formula, denominator

    def loss(self, inputs: Sequence[Any], attributes: Attributes) -> Tensor:
        inputs = (*inputs, None)
        if is_plain_eager(inputs) and records_gradient(inputs):
            return _Fused.apply(self, attributes, *inputs)
        return self(inputs, (True, False), attributes)[0]

    def _backward(
        self,
        inputs: Sequence[Any],
        attributes: Attributes,
        needed: Sequence[bool],
        gradients: Gradients,
    ) -> Gradients:
        of_loss, of_gradient = gradients
        results: list[Tensor | None] = [None] * len(needed)
        if of_loss is not None and needed[0]:
            results[0] = self((*inputs[:-1], of_loss), (False, True), attributes)[1]
        if of_gradient is None and not any(needed[1:]):
            return results

        def from_formula(chosen: list[int], output: Callable[..., Tensor], of: Tensor) -> None:
            def function(*values: Tensor) -> Tensor:
                given = dict(zip(chosen, values, strict=True))
                return output([given.get(i, value) for i, value in enumerate(inputs)], attributes)

            if chosen:
                result, pull_back = torch.func.vjp(function, *[inputs[i] for i in chosen])[:2]
                for i, term in zip(chosen, pull_back(of.to(result.dtype)), strict=True):
                    results[i] = total([results[i], term])

        chosen = [i for i, need in enumerate(needed) if need]
        if of_loss is not None:
            from_formula([i for i in chosen if 0 < i < len(needed) - 1], self._loss, of_loss)
        if of_gradient is not None:
            from_formula(chosen, self._gradient, of_gradient)
        return results

    def _loss(self, inputs: Sequence[Any], attributes: Attributes) -> Tensor:
        wide = wide_type(inputs[0].dtype)
        widened = [x if x is None or not x.is_floating_point() else x.to(wide) for x in inputs[:-1]]
        return self.formula(widened, {**self.native.attributes, **attributes})

    def _gradient(self, inputs: Sequence[Any], attributes: Attributes) -> Tensor:
        scale = 1 if inputs[-1] is None else inputs[-1]
        scaled = torch.func.grad(lambda x: (self._loss([x, *inputs[1:]], attributes) * scale).sum())
        return scaled(inputs[0])


class _Fused(torch.autograd.Function):
    """Makes the gradient along with the loss, in one trip through memory.

    That is a bet that the upstream gradient will be 1, as it is for `loss.backward()`. It is not
    made for 16-bit types, which are scaled before they are rounded, or where the loss has items.
    """

    @staticmethod
    def forward(ctx: Any, operator: LossOperator, attributes: Attributes, *inputs: Any) -> Tensor:
        ctx.operator = operator
        save_call(ctx, inputs, attributes)
        first = inputs[0]
        early = (
            first.requires_grad
            and first.is_cpu  # on a GPU, looking at the upstream gradient would synchronise
            and first.dtype.itemsize > 2
            and attributes["reduction"] != "none"
            and not any(ctx.needs_input_grad[3:])
        )
        loss, ctx.early = operator.run(inputs, (True, early), attributes)
        assert loss is not None
        return loss

    @staticmethod
    def backward(ctx: Any, *of_loss: Any) -> tuple[Tensor | None, ...]:
        needed, (upstream,) = ctx.needs_input_grad[2:], of_loss
        # The caller gets the tensor to keep, so a second backward pass computes its own.
        early, ctx.early = ctx.early, None
        usable = early is not None and upstream is not None and not torch.is_grad_enabled()
        if usable and is_plain_eager(of_loss) and upstream.item() == 1:
            return (None, None, early, *[None] * (len(needed) - 1))
        del early
        return (None, None, *ctx.operator.differentiate(ctx, needed, (upstream, None)))


def reduce(items: Tensor, reduction: str, denominator: Tensor | int) -> Tensor:
    if reduction == "none":
        return items
    return items.sum() / denominator if reduction == "mean" else items.sum()


def choose_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's signatures still carry two older flags."""
    if size_average is None and reduce is None:
        return reduction
    return torch.nn._reduction.legacy_get_string(size_average, reduce)


def companion(value: Tensor, first: Tensor) -> Tensor:
    """`value` in a type that kernels take beside `first`: the same, or the one they compute in."""
    return value if value.dtype == first.dtype else value.to(wide_type(first.dtype))
