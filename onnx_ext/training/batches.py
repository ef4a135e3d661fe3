"""Checks a user's batch, and makes it what the graph takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir


class BatchReader:
    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self._inputs = []
        for value in inputs:
            assert value.dtype is not None and value.shape is not None
            sizes = tuple(size if isinstance(size, int) else None for size in value.shape)
            self._inputs.append((value.name, value.dtype.numpy(), sizes))
        self._checked: list[tuple[int, ...]] = []

    def __call__(self, batch: Sequence[Any]) -> list[np.ndarray]:
        if len(batch) != len(self._inputs):
            names = ", ".join(str(name) for name, _, _ in self._inputs)
            raise TypeError(
                f"this takes {len(self._inputs)} arrays ({names}), and got {len(batch)}"
            )
        arrays = []
        for given, (name, dtype, _) in zip(batch, self._inputs, strict=True):
            if type(given) is np.ndarray and given.dtype is dtype:
                arrays.append(given)
                continue
            array = given.numpy(force=True) if hasattr(given, "detach") else np.asarray(given)
            if not np.can_cast(array.dtype, dtype, "same_kind"):
                raise TypeError(f"{name} has type {array.dtype}, but takes {dtype}")
            arrays.append(array.astype(dtype, copy=False))
        shapes = [array.shape for array in arrays]
        if shapes != self._checked:
            self._check_shapes(shapes)
            self._checked = shapes
        return arrays

    def _check_shapes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """The graph would broadcast some of these mistakes, and train on nonsense."""
        rows = None
        for shape, (name, _, sizes) in zip(shapes, self._inputs, strict=True):
            if rows is None and shape and sizes[:1] == (None,):
                rows = shape[0]
            if shape != tuple(rows if size is None else size for size in sizes):
                wanted = ", ".join(str(rows or "N") if s is None else str(s) for s in sizes)
                raise ValueError(f"{name} has shape {list(shape)}, but takes [{wanted}]")
        if rows == 0:
            raise ValueError("the batch is empty")
