"""TensorRT plugins over the CUDA kernels, and engines that use them."""

from .engine import build_engine, with_plugin_nodes
from .plugin import register_plugins

__all__ = ["build_engine", "register_plugins", "with_plugin_nodes"]
