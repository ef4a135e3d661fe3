"""The C++ example, against the runtime library that ships inside the onnxruntime wheel."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime

import onnx_ext

ROOT = Path(__file__).parent.parent
MODEL = """<ir_version: 9, opset_import: ["": 18, "onnx_ext": 1]>
g (float[1, 1, 1, 2] x, float[1, 1, 1, 2] grid) => (float[1, 1, 1, 1] y) {
  y = onnx_ext.GridSample<align_corners = 1>(x, grid)
}"""


def headers():
    """The ones that the build uses."""
    if given := os.environ.get("ONNXRUNTIME_INCLUDE_DIR"):
        return given
    pinned = (ROOT / "cmake/Headers.cmake").read_text()
    suffix, *package = re.search(r'(/onnxruntime\S+)\s+"(.*)"\s+(\w+)', pinned).groups()
    fetch = [sys.executable, ROOT / "cmake/fetch_headers.py", *package]
    return subprocess.check_output(fetch, text=True) + suffix


def test_the_example_builds_and_samples(tmp_path):
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    source, program = ROOT / "examples/cpp/sample.cc", tmp_path / "sample"
    link = [runtime, f"-Wl,-rpath,{tmp_path}"]
    subprocess.check_call(["c++", "-std=c++17", "-I", headers(), source, *link, "-o", program])
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    output = subprocess.check_output([program, onnx_ext.library_path(), tmp_path / "model.onnx"])
    assert float(output) == 2.5
