"""The library inside ONNX Runtime. Nothing here needs PyTorch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest

import onnx_ext

CPU = ["CPUExecutionProvider"]
MODEL = """
<ir_version: 9, opset_import: ["": 18, "onnx_ext": 1]>
model (float[N, 20, 32, 32] x, float[N, 32, 32, 2] grid, int64[N, 32, 32] target)
    => (float loss, float[N, 20, 32, 32] dx) {{
  y = onnx_ext.GridSample<{attributes}>(x, grid)
  two = Constant<value_float = 2.0>()
  loss, dy = onnx_ext.CrossEntropyLoss(y, target, "", two)
  dx = onnx_ext.GridSampleGrad(dy, x, grid)
}}
"""


def serialised(attributes='mode = "linear"'):
    return onnx.parser.parse_model(MODEL.format(attributes=attributes)).SerializeToString()


def feeds(seed):
    random = np.random.default_rng(seed)
    return {
        "x": random.standard_normal((1, 20, 32, 32), np.float32),
        "grid": random.uniform(-1, 1, (1, 32, 32, 2)).astype(np.float32),
        "target": random.integers(20, size=(1, 32, 32)),
    }


@pytest.fixture(scope="module")
def session():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnx_ext.InferenceSession(serialised(), options, CPU)


def test_importing_leaves_torch_alone():
    script = "import onnx_ext, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_registering_is_safe_to_repeat():
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnx_ext.library_path())
    assert onnx_ext.register(onnx_ext.register(options)) is options
    for kind in (onnxruntime.InferenceSession, onnx_ext.InferenceSession):
        uniform = feeds(0) | {"x": np.zeros((1, 20, 32, 32), np.float32)}
        assert kind(serialised(), options, CPU).run(None, uniform)[0] == pytest.approx(np.log(20))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [('mode = "lanczos"', "mode is 'lanczos'"), ("align_corners = [1]", "align_corners is a list")],
)
def test_a_wrong_attribute_fails_as_the_model_loads(attributes, message):
    with pytest.raises(Exception, match=f"GridSample: {message}"):
        onnx_ext.InferenceSession(serialised(attributes), providers=CPU)


def test_eight_threads_share_a_session(session):
    expected = [session.run(None, feeds(seed)) for seed in range(8)]

    def agrees(seed):
        inputs = feeds(seed)
        results = (session.run(None, inputs) for _ in range(100))
        return all(all(map(np.array_equal, result, expected[seed])) for result in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(8)))


def test_memory_stays_flat_and_the_session_usable_through_failures(session):
    good = feeds(0)
    bad = good | {"target": good["target"] + 20}
    expected = session.run(None, good)[0]

    def resident_after(pairs):
        for _ in range(pairs):
            with pytest.raises(Exception, match="CrossEntropyLoss: target is"):
                session.run(None, bad)
            assert session.run(None, good)[0] == expected
        return psutil.Process().memory_info().rss

    warm = resident_after(500)
    assert resident_after(5000) - warm < 2 << 20
