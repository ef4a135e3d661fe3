"""The sampler in standard operators."""

from typing import Any

from ..graph.builder import Builder, NoStandardForm, Value


def affine_grid(b: Builder, theta: Value, size: Value, dims: int, align_corners: int) -> Value:
    """ONNX's AffineGrid, for any opset and provider. `theta` has the type `b.real`."""
    spatial = list(range(1, dims + 1))
    grid = b.Unsqueeze(b.Gather(theta, dims, axis=2), spatial)
    for axis in reversed(range(dims)):
        count = b.Gather(size, dims + 1 - axis)
        extent = b.Cast(count, to=int(b.real))
        pixels = b.Cast(b.Range(0, count, 1), to=int(b.real))
        span = b.Max(b.Sub(extent, 1.0), 1.0) if align_corners else extent
        place = b.Div(b.Sub(b.Add(pixels, pixels), b.Sub(extent, 1.0)), span)
        column = b.Unsqueeze(b.Gather(theta, axis, axis=2), spatial)
        grid = b.Add(grid, b.Mul(column, b.Unsqueeze(place, list(range(1, axis + 2)))))
    return grid


def _sample(b: Builder, x: Value, grid: Value, attributes: dict[str, Any]) -> list[Value]:
    mode, volume = attributes["mode"].removeprefix("bi"), b.rank(x) == 5
    if any(attributes[f"derivative_{axis}"] for axis in "xyz"):
        raise NoStandardForm("ONNX cannot sample a derivative")
    if volume and mode == "cubic":
        raise NoStandardForm("no runtime has a standard tricubic")
    b.require_opset(20 if volume else 16)
    options = {name: attributes[name] for name in ("padding_mode", "align_corners")}
    # Linear is left as the default, since some TensorRT releases read its name as nearest.
    if mode != "linear":
        options["mode"] = "bicubic" if mode == "cubic" and b.opset < 20 else mode
    y = b.GridSample(b.cast(x, b.real), grid, **options)
    return [y if b.dtype(x) == b.real else b.Cast(y, to=int(b.dtype(x)))]


def grid_sample(b: Builder, x: Value, grid: Value, **attributes: Any) -> list[Value]:
    return _sample(b, x, b.cast(grid, b.real), attributes)


def affine_grid_sample(
    b: Builder, x: Value, theta: Value, size: Value, **attributes: Any
) -> list[Value]:
    grid = affine_grid(b, b.cast(theta, b.real), size, b.rank(x) - 2, attributes["align_corners"])
    return _sample(b, x, grid, attributes)
