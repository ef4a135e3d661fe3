"""What our operators, and the stock ones that they stand in for, become in ONNX.

Each translation takes a builder and then the PyTorch operator's own arguments. Both of
torch.onnx's exporters use them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnx_ext.graph.builder import Builder, Value, widened
from onnx_ext.standard.grid_sample import affine_grid
from onnx_ext.torch.operator import OPERATORS

aten = torch.ops.aten

# By the numbers that ATen gives them.
_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")
_REDUCTIONS = ("none", "mean", "sum")


class ExportBuilder(Builder):
    def notes(self, value: Value) -> dict[str, Any]:
        """Where one translation leaves word for a later one."""
        return value.meta


def _ours(name: str, b: ExportBuilder, *arguments: Any, **attributes: Any) -> Any:
    *inputs, wanted = arguments
    if name == "GridSample":
        return _sample(b, inputs[0], inputs[1], attributes)
    outputs = b.ours(name, inputs, attributes, wanted)
    results = [outputs[i] if want else b.value(np.empty(0)) for i, want in enumerate(wanted)]
    return results if len(results) > 1 else results[0]


def _affine_grid(b: ExportBuilder, theta: Value, size: Any, align_corners: bool) -> Value:
    """Standard nodes, which are dropped as dead if only samplers read the grid."""
    dtype = b.dtype(theta)
    shape = b.shape(theta)
    dims = len(size) - 2 if isinstance(size, list) or shape is None else shape[1]
    b.real = widened(dtype)
    grid = affine_grid(b, b.cast(theta, b.real), b.value(size), dims, align_corners)
    b.annotate(grid, b.real, [*[None] * (dims + 1), dims])
    grid = b.cast(grid, dtype)
    b.notes(grid)["affine"] = (theta, size, int(align_corners))
    return grid


def _sample(b: ExportBuilder, x: Value, grid: Value, attributes: dict[str, Any]) -> Value:
    theta, size, align_corners = b.notes(grid).get("affine", (None, None, None))
    if align_corners == attributes.get("align_corners", 0):
        return b.ours("AffineGridSample", [x, theta, size], attributes)[0]
    return b.ours("GridSample", [x, grid], attributes)[0]


def _grid_sampler(
    b: ExportBuilder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    attributes = {"mode": _MODES[mode], "padding_mode": _PADDINGS[padding]}
    return _sample(b, x, grid, attributes | {"align_corners": int(align_corners)})


def _cross_entropy(
    b: ExportBuilder,
    logits: Value,
    target: Value,
    weight: Value = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Value:
    dtype = b.dtype(logits)
    if b.dtype(target).is_floating_point() and b.dtype(target) != dtype:
        dtype = ir.DataType.DOUBLE if dtype == ir.DataType.DOUBLE else widened(b.dtype(target))
        logits, target, weight = (b.cast(value, dtype) for value in (logits, target, weight))
    elif b.dtype(target) == ir.DataType.UINT8:
        target = b.cast(target, ir.DataType.INT32)
    attributes = {
        "reduction": _REDUCTIONS[reduction],
        "ignore_index": ignore_index,
        "label_smoothing": float(label_smoothing),
    }
    return b.cast(b.ours("CrossEntropyLoss", [logits, target, weight], attributes)[0], dtype)


def _multilabel_margin(b: ExportBuilder, x: Value, target: Value, reduction: int = 1) -> Value:
    loss = b.ours("MultiLabelMarginLoss", [x, target], {"reduction": _REDUCTIONS[reduction]})[0]
    return b.cast(loss, b.dtype(x))


def _batch_norm(
    b: ExportBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> Sequence[Value]:
    """The stock translation normalises by the running statistics in train mode too."""
    dtype, rank = b.dtype(x), b.rank(x)
    b.real = widened(dtype)
    axes, trailing = [0, *range(2, rank)], list(range(1, rank - 1))

    def along_channels(vector: Value) -> Value:
        vector = b.Cast(vector, to=int(b.real))
        return b.Unsqueeze(vector, trailing) if trailing else vector

    def moved(running: Value, batch: Value) -> Value:
        old = b.Cast(running, to=int(b.real))
        return b.CastLike(b.Add(old, b.Mul(b.Sub(batch, old), float(momentum))), running)

    x = b.cast(x, b.real)
    if training:
        mean = b.ReduceMean(x, axes, keepdims=0)
        centred = b.Sub(x, along_channels(mean))
        variance = b.ReduceMean(b.Mul(centred, centred), axes, keepdims=0)
        count = b.Cast(b.ReduceProd(b.Gather(b.Shape(x), axes), keepdims=0), to=int(b.real))
        unbiased = b.Mul(variance, b.Div(count, b.Sub(count, 1.0)))
        updated = [moved(running_mean, mean), moved(running_var, unbiased)]
    else:
        mean, variance = (b.Cast(value, to=int(b.real)) for value in (running_mean, running_var))
        centred = b.Sub(x, along_channels(mean))
        updated = [b.Identity(running_mean), b.Identity(running_var)]
    inverse = b.Reciprocal(b.Sqrt(b.Add(variance, float(eps))))
    scale = inverse if weight is None else b.Mul(inverse, b.cast(weight, b.real))
    y = b.Mul(centred, along_channels(scale))
    if bias is not None:
        y = b.Add(y, along_channels(bias))
    return [b.Cast(y, to=int(dtype)), mean, inverse, *updated]


def translations() -> dict[Any, Callable[..., Any]]:
    ours = {operator.op: functools.partial(_ours, name) for name, operator in OPERATORS.items()}
    return ours | _STOCK


_STOCK: dict[Any, Callable[..., Any]] = {
    aten.affine_grid_generator.default: _affine_grid,
    aten.grid_sampler.default: _grid_sampler,
    aten.grid_sampler_2d.default: _grid_sampler,
    aten.grid_sampler_3d.default: _grid_sampler,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.multilabel_margin_loss.default: _multilabel_margin,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
}
