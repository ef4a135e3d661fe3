"""The shared library that holds the kernels."""

from pathlib import Path

import onnxruntime

from . import _native


def library_path() -> str:
    """The custom-op library, for hosts in C++, C#, Java or Triton."""
    return str(Path(_native.__file__).with_name(_native.LIBRARY_NAME))


def register(options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """Adds the operators to `options`, and returns it. Repeating this is harmless."""
    options.register_custom_ops_library(library_path())
    return options
