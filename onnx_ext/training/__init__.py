"""Training in an ordinary ONNX Runtime session."""

from .loop import History
from .session import TrainingSession

__all__ = ["History", "TrainingSession"]
