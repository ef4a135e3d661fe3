"""Fast grid sampling and loss operators for ONNX Runtime. Importing this never imports torch."""

import importlib.util
from typing import TYPE_CHECKING, Any

if not importlib.util.find_spec("onnx_ext._native"):
    raise ImportError(
        f"{__path__[0]} has no compiled kernels. If that is a source checkout, it hides the "
        "installed onnx-ext: run from another folder, or install it with pip install -e ."
    )

from .data import cell_areas, label_lists
from .library import library_path, register
from .session import InferenceSession

if TYPE_CHECKING:
    from .graph.optimize import optimize
    from .graph.portable import lower
    from .training import TrainingSession

__all__ = [
    "InferenceSession",
    "TrainingSession",
    "cell_areas",
    "label_lists",
    "library_path",
    "lower",
    "optimize",
    "register",
]

# These need onnx, which takes several times as long to import as all the rest.
_ON_FIRST_USE = {
    "optimize": ".graph.optimize",
    "lower": ".graph.portable",
    "TrainingSession": ".training",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name], __name__), name)
