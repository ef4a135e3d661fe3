"""Any native operator as a `torch.library` operator with autograd."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _native
from .launch import Attributes, Launcher

Gradients = Sequence[Tensor | None]

# (inputs, attributes, which inputs need a gradient, outputs' gradients) -> inputs' gradients
Backward = Callable[[Sequence[Any], Attributes, Sequence[bool], Gradients], Gradients]

OPERATORS: dict[str, "Operator"] = {}

_LIBRARY = torch.library.Library(_native.DOMAIN, "DEF")
_PLAIN = (Tensor, torch.nn.Parameter, type(None), list)


class Operator(Launcher):
    """`torch.ops.onnx_ext.<name>(*inputs, wanted, **attributes)`, all read from the declaration.

    `wanted` has a flag for each output. The registered operator returns an empty tensor for an
    output that is not wanted, and a call of this object returns None.
    """

    def __init__(self, name: str, backward: Backward) -> None:
        super().__init__(name)
        self.backward = backward
        self._sizes = [i for i, declared in enumerate(self.native.inputs) if declared.sizes]
        torch_name = re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
        _LIBRARY.define(torch_name + self._signature(), tags=torch.Tag.pt2_compliant_tag)
        self.op = getattr(getattr(torch.ops, _native.DOMAIN), torch_name).default
        _LIBRARY.impl(torch_name, self._real, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._fake, lib=_LIBRARY)
        torch.library.register_autograd(
            self.op, self._differentiate, setup_context=self._setup, lib=_LIBRARY
        )
        OPERATORS[name] = self

    def __call__(
        self, inputs: Sequence[Any], wanted: Sequence[bool], attributes: Attributes
    ) -> Sequence[Any]:
        if not is_plain_eager(inputs):
            outputs = self.op(*inputs, [int(want) for want in wanted], **attributes)
            if len(wanted) == 1:
                return [outputs]
            return [output if want else None for output, want in zip(outputs, wanted, strict=True)]
        if records_gradient(inputs):
            return _record((self, wanted, attributes), *inputs)
        return self.run(inputs, wanted, attributes)

    def _signature(self) -> str:
        arguments = [
            f"{'SymInt[]' if i.sizes else 'Tensor?' if i.optional else 'Tensor'} {i.name}"
            for i in self.native.inputs
        ]
        keywords = [f"{type(v).__name__} {k}={v!r}" for k, v in self.native.attributes.items()]
        results = ", ".join("Tensor" for _ in self.native.outputs)
        return f"({', '.join([*arguments, 'int[] wanted', '*', *keywords])}) -> ({results})"

    def _real(self, *arguments: Any, **attributes: Any) -> Any:
        return _as_results(self.run(arguments[:-1], arguments[-1], attributes), arguments[0])

    def _fake(self, *arguments: Any, **attributes: Any) -> Any:
        _, outputs, _ = self.prepare(arguments[:-1], arguments[-1], attributes, real=False)
        return _as_results(outputs, arguments[0])

    def _setup(self, ctx: Any, inputs: Any, keyword_only_inputs: Attributes, output: Any) -> None:
        self.save_call(ctx, inputs[:-1], keyword_only_inputs)
        ctx.wanted = inputs[-1]

    def _differentiate(self, ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        wired = [g if want else None for g, want in zip(gradients, ctx.wanted, strict=True)]
        return (*differentiate(ctx, ctx.needs_input_grad[:-1], wired), None)

    def save_call(self, ctx: Any, inputs: Sequence[Any], attributes: Attributes) -> None:
        ctx.set_materialize_grads(False)
        tensors, sizes = list(inputs), {}
        for index in self._sizes:
            sizes[index], tensors[index] = tensors[index], None
        ctx.call = self, attributes, sizes
        ctx.save_for_backward(*tensors)


def differentiate(ctx: Any, needed: Sequence[bool], gradients: Gradients) -> Gradients:
    """The gradients of a call that `save_call` saved."""
    if all(gradient is None for gradient in gradients):
        return [None] * len(needed)
    operator, attributes, sizes = ctx.call
    inputs = list(ctx.saved_tensors)
    for index in sizes:
        inputs[index] = sizes[index]
    return operator.backward(inputs, attributes, needed, gradients)


def _as_results(outputs: Gradients, like: Tensor) -> Any:
    results = tuple(like.new_empty(0) if output is None else output for output in outputs)
    return results if len(results) > 1 else results[0]


def is_plain_eager(inputs: Sequence[Any]) -> bool:
    """Whether nothing is watching the dispatcher. Skipping it then saves most of a small call."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    ):
        return False
    for value in inputs:
        if type(value) not in _PLAIN:
            return False
    return not inputs[0].is_meta


def records_gradient(inputs: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in inputs:
            if getattr(value, "requires_grad", False):
                return True
    # A forward-mode tangent must reach autograd to be refused, or it would silently be dropped.
    return forward_ad._current_level >= 0


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for plain eager calls, less the Python wrapper that serves functorch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Operator, Sequence[bool], Attributes], *inputs: Any
    ) -> tuple[Tensor | None, ...]:
        operator, wanted, attributes = call
        operator.save_call(ctx, inputs, attributes)
        return tuple(operator.run(inputs, wanted, attributes))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, *differentiate(ctx, ctx.needs_input_grad[1:], gradients))


_record = plain_apply(_Eager)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type that kernels compute in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def total(terms: Sequence[Tensor | None]) -> Tensor | None:
    """The sum of the gradients that exist."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
