"""Exporting a training step."""

from .export import export_training

__all__ = ["export_training"]
