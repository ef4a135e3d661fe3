"""Fast grid sampling and loss operators for ONNX Runtime. Importing this never imports torch."""

from .data import cell_areas, label_lists
from .graph.optimize import optimize
from .graph.portable import lower
from .library import library_path, register
from .session import InferenceSession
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
