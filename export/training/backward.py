"""Translations for the backward operators that the stock exporter lacks, or does slowly."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table, get_decompositions

from onnx_ext.graph.builder import Value

from ..translations import ExportBuilder

aten = torch.ops.aten


def _sizes(b: ExportBuilder, value: Value) -> list[Any]:
    return list(b.shape(value) or ())


def _each(values: Sequence[int] | int, dims: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * dims if len(values) == 1 else values


def _weight_gradient(
    b: ExportBuilder, image: Value, dy: Value, shape: list[int], options: dict[str, Any]
) -> Value:
    """Of Conv(image, weight): a convolution too, with batch and channels trading places."""
    spatial, groups = list(range(2, len(shape))), options["group"]
    if groups == 1:
        image = b.Transpose(image, perm=[1, 0, *spatial])
    else:
        extents = _sizes(b, image)[2:]
        image = b.Reshape(image, [-1, groups, shape[1], *extents])
        image = b.Transpose(image, perm=[2, 1, 0, *(axis + 1 for axis in spatial)])
        image = b.Reshape(image, [shape[1], -1, *extents])
    swapped = options | {"strides": options["dilations"], "dilations": options["strides"]}
    dw = b.Conv(image, b.Transpose(dy, perm=[1, 0, *spatial]), **swapped)
    dw = b.Slice(dw, [0] * len(spatial), shape[2:], spatial)  # pixels that a stride left over
    return b.Transpose(dw, perm=[1, 0, *spatial])


def _convolution_backward(
    b: ExportBuilder,
    dy: Value,
    x: Value,
    weight: Value,
    _bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Any,
    groups: int,
    _wanted: Any,
) -> list[Value]:
    shape, inner, outer = _sizes(b, weight), _sizes(b, x)[2:], _sizes(b, dy)[2:]
    stride, padding, dilation = (_each(v, len(inner)) for v in (stride, padding, dilation))
    options = {"strides": stride, "pads": padding * 2, "dilations": dilation, "group": groups}
    spatial = list(range(2, len(shape)))
    if transposed:
        dx = b.Slice(b.Conv(dy, weight, **options), [0] * len(inner), inner, spatial)
        dw = _weight_gradient(b, dy, x, shape, options)
    else:
        left_over = [
            i + 2 * p - (o - 1) * s - d * (k - 1) - 1
            for i, p, o, s, d, k in zip(inner, padding, outer, stride, dilation, shape[2:], strict=True)
        ]
        dx = b.ConvTranspose(dy, weight, output_padding=left_over, **options)
        dw = _weight_gradient(b, x, dy, shape, options)
    return [dx, dw, b.ReduceSum(dy, [0, *spatial], keepdims=0)]


def _max_pool(
    dims: int,
    b: ExportBuilder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    """One MaxPool. Its indices run over the whole tensor, and PyTorch's over a plane."""
    y, flat = b.MaxPool(
        x,
        outputs=2,
        kernel_shape=_each(kernel, dims),
        strides=_each(stride or kernel, dims),
        pads=_each(padding, dims) * 2,
        dilations=_each(dilation, dims),
        ceil_mode=int(ceil_mode),
    )
    indices = b.Mod(flat, math.prod(_sizes(b, x)[2:]))
    b.notes(indices)["flat"] = flat
    return [y, indices]


def _max_pool_backward(b: ExportBuilder, dy: Value, x: Value, *arguments: Any) -> Value:
    b.real = b.dtype(dy)
    zeros = b.Expand(0.0, b.ReduceProd(b.Shape(x)))
    flat = b.Reshape(b.notes(arguments[-1])["flat"], [-1])
    dx = b.ScatterElements(zeros, flat, b.Reshape(dy, [-1]), reduction="add")
    return b.Reshape(dx, b.Shape(x))


def _separable(op: Any, b: ExportBuilder, dy: Value, *arguments: Any, **keywords: Any) -> Value:
    """An average or a resize, forward or backward, is one matrix for each axis.

    The matrices are read off PyTorch's own kernel, so every option is right without being spelled.
    """
    extents, dtype = _sizes(b, dy)[2:], b.dtype(dy).numpy()
    probes = []
    for declared, given in zip(op._schema.arguments[1:], arguments, strict=False):
        if declared.name == "self":
            given = torch.empty(1, 1, *_sizes(b, given)[2:], dtype=torch.float64)
        probes.append([1, 1, *given[2:]] if declared.name == "input_size" else given)

    def response(axis: int, index: int) -> np.ndarray:
        impulse = torch.zeros(1, 1, *extents, dtype=torch.float64)
        impulse[0, 0].movedim(axis, 0)[(index, *[0] * (len(extents) - 1))] = 1
        spread = op(impulse, *probes, **keywords)[0, 0].movedim(axis, 0)
        return spread.reshape(len(spread), -1).sum(1).numpy()

    rank = len(extents) + 2
    for axis in reversed(range(len(extents))):
        matrix = np.stack([response(axis, index) for index in range(extents[axis])])
        if axis > 0:  # the first impulse's total weight is in every matrix, and belongs in one
            matrix /= matrix[0].sum()
        dy = b.MatMul(dy, matrix.astype(dtype))
        dy = b.Transpose(dy, perm=[0, 1, rank - 1, *range(2, rank - 1)])
    return dy


_SEPARABLE = [
    *(f"avg_pool{dims}d_backward" for dims in (2, 3)),
    *(f"_adaptive_avg_pool{dims}d{way}" for dims in (2, 3) for way in ("", "_backward")),
    *(f"upsample_nearest{dims}d_backward" for dims in (1, 2, 3)),
    *(f"_upsample_nearest_exact{dims}d_backward" for dims in (1, 2, 3)),
    *(f"upsample_{kind}_backward" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
]

BACKWARD_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: functools.partial(_max_pool, 2),
    aten.max_pool3d_with_indices.default: functools.partial(_max_pool, 3),
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    aten.max_pool3d_with_indices_backward.default: _max_pool_backward,
    **{
        op: functools.partial(_separable, op)
        for op in (getattr(aten, name).default for name in _SEPARABLE)
    },
}

# The stock translations of these give wrong or no values for what only the backward pass reads.
_WRONG_IN_TRAINING = [
    aten.nll_loss_forward,
    aten.nll_loss2d_forward,
    aten.native_group_norm,
    aten.log_sigmoid_forward,
    aten._weight_norm_interface,
]


def _adaptive_max_pool_backward(dy: torch.Tensor, x: torch.Tensor, indices: torch.Tensor) -> Any:
    planes = torch.zeros_like(x).flatten(2)
    return planes.scatter_add(2, indices.flatten(2), dy.flatten(2)).view(x.shape)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """What is rewritten in simpler operators while the step is traced."""
    backward = {
        op: rewrite
        for op, rewrite in decomposition_table.items()
        if "_backward" in str(op) and op not in BACKWARD_TRANSLATIONS
    }
    return {
        **backward,
        **get_decompositions(_WRONG_IN_TRAINING),
        aten.adaptive_max_pool2d_backward.default: _adaptive_max_pool_backward,
        aten.adaptive_max_pool3d_backward.default: _adaptive_max_pool_backward,
    }
