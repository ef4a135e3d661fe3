"""Between NumPy arrays and ONNX Runtime's values, bfloat16 included."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime import OrtValue


def to_value(array: np.ndarray) -> OrtValue:
    array = np.require(array, requirements="C")
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array, ir.DataType.from_numpy(array.dtype))


def to_array(value: OrtValue) -> np.ndarray:
    """A copy, on the host."""
    if value.element_type() != ir.DataType.BFLOAT16:
        return np.array(value.numpy())
    array = np.empty(value.shape(), ir.DataType.BFLOAT16.numpy())
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def run(
    session: onnxruntime.InferenceSession,
    feeds: Mapping[str, np.ndarray],
    names: Sequence[str] | None = None,
) -> list[np.ndarray]:
    """`session.run`, which takes no bfloat16 itself."""
    values = session.run_with_ort_values(names, {k: to_value(v) for k, v in feeds.items()})
    return [to_array(value) for value in values]
