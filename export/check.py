"""Comparing an exported model's numbers with PyTorch's."""

import contextlib
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

# The error allowed, as a share of the tensor's largest value. It lets through a different order of
# summation in a deep model, and not a wrong formula.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TOLERANCE = 1e-3


class ExportError(RuntimeError):
    """The model cannot be exported, or its export does not compute what PyTorch does."""


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy().view(ir.DataType.BFLOAT16.numpy())
    return tensor.numpy()


def disagreement(actual: np.ndarray, expected: torch.Tensor, floor: float = 1e-6) -> str | None:
    """How `actual` differs from PyTorch's result, if it does by more than rounding or `floor`."""
    wanted = to_numpy(expected)
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return f"is {actual.dtype}{list(actual.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    allowed = 0.0
    if expected.is_floating_point():
        actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        allowed = _TOLERANCES.get(expected.dtype, _TOLERANCE) * largest + floor
    wrong = ~np.isclose(actual, wanted, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(int(i) for i in np.argwhere(wrong)[0])
    return (
        f"differs in {wrong.sum()} of {wrong.size} values: at {list(at)} it is {actual[at]:.6g}, "
        f"and PyTorch gives {wanted[at]:.6g}"
    )


@contextlib.contextmanager
def quiet_exporter() -> Iterator[None]:
    """Hides torch.onnx's notes about itself: its deprecations, and absent packages."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", category)
            yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def modes_kept(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    modes = {module: module.training for module in modules}
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def state_kept(*modules: Any) -> Iterator[None]:
    """Undoes what running modules does to their buffers and modes, and to the random stream."""
    parts = [part for m in modules if isinstance(m, torch.nn.Module) for part in m.modules()]
    buffers = [(b, b.clone()) for part in parts for b in part.buffers(recurse=False)]
    try:
        with modes_kept(parts), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
