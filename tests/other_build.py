"""A pytest plugin that takes the native module from the folder in ONNX_EXT_TEST_BUILD, if set."""

import importlib.util
import os
import sys
from pathlib import Path

if folder := os.environ.get("ONNX_EXT_TEST_BUILD"):
    (file,) = Path(folder).resolve().glob("_native*.so")
    spec = importlib.util.spec_from_file_location("onnx_ext._native", file)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
