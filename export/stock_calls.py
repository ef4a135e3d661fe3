"""Turns a model's calls of PyTorch's own functions into ours, while it is being traced."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import onnx_ext.torch as ox
from onnx_ext.torch.grid_sample import affine_grid


class _Affine(NamedTuple):
    grid: Tensor
    theta: Tensor
    size: Sequence[int]
    align_corners: bool
    versions: tuple[int, int]


class FusedAffineGrids(TorchFunctionMode):
    """Fuses `affine_grid` into the `grid_sample` that reads it.

    The stock `affine_grid` cannot be traced without freezing the height and the width.
    """

    def __init__(self) -> None:
        super().__init__()
        self._grids: dict[int, _Affine] = {}
        self._swaps: dict[Any, Callable[..., Tensor]] = {
            functional.affine_grid: self._affine_grid,
            functional.grid_sample: self._grid_sample,
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self._swaps.get(func, func)(*args, **(kwargs or {}))

    def _affine_grid(self, theta: Tensor, size: Sequence[int], align_corners: Any = None) -> Tensor:
        grid = affine_grid(theta, size, bool(align_corners))
        versions = (grid._version, theta._version)
        self._grids[id(grid)] = _Affine(grid, theta, size, bool(align_corners), versions)
        return grid

    def _grid_sample(
        self,
        input: Tensor,
        grid: Tensor,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: Any = None,
    ) -> Tensor:
        options = (mode, padding_mode, bool(align_corners))
        made = self._grids.get(id(grid))
        untouched = made and made.versions == (grid._version, made.theta._version)
        if made and untouched and made.align_corners == bool(align_corners):
            return ox.affine_grid_sample(input, made.theta, made.size, *options)
        return ox.grid_sample(input, grid, *options)
