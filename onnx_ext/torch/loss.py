"""What the losses share in PyTorch: when the gradient is made, and how it is differentiated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .launch import Attributes
from .operator import (
    Gradients,
    Operator,
    differentiate,
    is_plain_eager,
    plain_apply,
    records_gradient,
    total,
    wide_type,
)

# (inputs, attributes) -> the loss, in plain differentiable PyTorch
Formula = Callable[[Sequence[Any], Attributes], Tensor]
# (inputs, attributes) -> what the mean divides by
Denominator = Callable[[Sequence[Any], Attributes], Tensor | int]


class _Forecast:
    """The upstream gradient that the next backward pass is likely to bring.

    That is 1 for `loss.backward()`. A loss scale or an accumulation's divisor makes it another
    value, but the same one step after step. Where it keeps changing, there is no forecast.
    """

    def __init__(self) -> None:
        self._last = 1.0
        self.value: float | None = 1.0

    def observe(self, upstream: float) -> None:
        self.value = upstream if upstream == self._last else None
        self._last = upstream


@functools.lru_cache(16)
def _as_scale(value: float, dtype: torch.dtype) -> Tensor | None:
    return None if value == 1 else torch.tensor(value, dtype=wide_type(dtype), device="cpu")


class LossOperator(Operator):
    """An operator with the outputs (loss, gradient), whose last input is grad_scale.

    The kernel gives the gradient by the first input. The rare derivatives (by a soft target or a
    weight, and all of higher order) are autograd's, taken from `formula`.
    """

    def __init__(self, name: str, formula: Formula, denominator: Denominator) -> None:
        super().__init__(name, self._backward)
        self.formula, self.denominator = formula, denominator
        self.upstream = _Forecast()

    def loss(self, inputs: Sequence[Any], attributes: Attributes) -> Tensor:
        inputs = (*inputs, None)
        if is_plain_eager(inputs) and records_gradient(inputs):
            return _record((self, attributes), *inputs)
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

    That is a bet on the upstream gradient. If another comes, the backward pass starts afresh, so
    the bet changes the time and never the result.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[LossOperator, Attributes], *inputs: Any) -> Tensor:
        operator, attributes = call
        operator.save_call(ctx, inputs, attributes)
        first = inputs[0]
        # On a GPU, looking at the upstream gradient would synchronise.
        ctx.bets = (
            first.is_cpu and attributes["reduction"] != "none" and not any(ctx.needs_input_grad[2:])
        )
        bet = operator.upstream.value if ctx.bets and first.requires_grad else None
        if bet is not None:
            inputs = (*inputs[:-1], _as_scale(bet, first.dtype))
        loss, early = operator.run(inputs, (True, bet is not None), attributes)
        ctx.early = bet, early
        assert loss is not None
        return loss

    @staticmethod
    def backward(ctx: Any, *of_loss: Any) -> tuple[Tensor | None, ...]:
        needed, (upstream,) = ctx.needs_input_grad[1:], of_loss
        # The caller gets the tensor to keep, so a second backward pass computes its own.
        (bet, early), ctx.early = ctx.early, (None, None)
        plain = upstream is not None and not torch.is_grad_enabled() and is_plain_eager(of_loss)
        if ctx.bets and plain:
            value = upstream.item()
            ctx.call[0].upstream.observe(value)
            if value == bet:
                return (None, early, *[None] * (len(needed) - 1))
        del early
        return (None, *differentiate(ctx, needed, (upstream, None)))


_record = plain_apply(_Fused)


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
