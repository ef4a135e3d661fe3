"""PyTorch to ONNX. This folder is installed as `onnx_ext.export`."""

import onnx_ext.torch  # noqa: F401  (first, for its error when PyTorch is missing)

from .dynamo import translation_table
from .model import ExportError, export_model
from .torchscript import register_symbolics

__all__ = ["ExportError", "export_model", "register_symbolics", "translation_table"]
