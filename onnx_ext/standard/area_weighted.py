"""The area-weighted loss in standard operators."""

from ..graph.builder import Builder, Value
from .loss import count, reduce


def area_weighted(
    b: Builder,
    prediction: Value,
    target: Value,
    area: Value,
    channel_weight: Value | None,
    grad_scale: Value | None,
    *,
    kind: str,
    ignore_nan: int,
    reduction: str,
) -> list[Value]:
    b.require_opset(13)
    weight, target = b.cast(area, b.real), b.cast(target, b.real)
    if channel_weight is not None:
        along_channels = [-1, *[1] * b.rank(area)]
        weight = b.Mul(weight, b.Reshape(b.cast(channel_weight, b.real), along_channels))

    def weighted(values: Value) -> Value:
        values = b.Mul(values, weight)
        return b.Where(b.Equal(target, target), values, 0.0) if ignore_nan else values

    error = b.Sub(b.cast(prediction, b.real), target)
    cells = weighted(b.Mul(error, error) if kind == "mse" else b.Abs(error))
    slope = weighted(b.Add(error, error) if kind == "mse" else b.Sign(error))

    rows = b.Flatten(cells, axis=1)
    items = b.ReduceSum(rows, [1], keepdims=0)
    if reduction == "none":
        size = b.Cast(b.Gather(b.Shape(rows), 1), to=int(b.real))
        items, slope = b.Div(items, size), b.Div(slope, size)
    loss, scale = reduce(b, items, count(b, cells), reduction, grad_scale)
    gradient = b.Mul(slope, b.Reshape(scale, [-1, *[1] * (b.rank(prediction) - 1)]))
    return [loss, b.Cast(gradient, to=int(b.dtype(prediction)))]
