"""The sampler in standard operators."""

from ..graph.builder import Builder, Value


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
