"""The operators that only a training step uses. They run below autograd, with no gradient."""

from typing import Any, NoReturn

from onnx_ext.torch.operator import Operator


def _no_gradient(*_: Any) -> NoReturn:
    raise NotImplementedError("this operator is internal to a training step, and has no gradient")


RANDOM, UNFOLD, FOLD, WINDOW_MAX, WINDOW_MAX_GRAD = (
    Operator(name, _no_gradient)
    for name in ("Random", "Unfold", "Fold", "WindowMax", "WindowMaxGrad")
)
