"""What is installed here, and why CUDA can or cannot be used."""

import ctypes
import importlib.util
from importlib import metadata

import onnxruntime

from . import _native

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
NO_CUDA_KERNELS = "this build of onnx-ext has no CUDA kernels; reinstall it with nvcc on the PATH"


def require_torch_extra(*modules: str) -> None:
    for name in modules:
        if not importlib.util.find_spec(name):
            remedy = "install onnx-ext with its extra, pip install '.[torch]'"
            raise ModuleNotFoundError(f"this needs {name}: {remedy}", name=name)


def runtime_wheels() -> list[str]:
    """Every wheel that claims the `onnxruntime` folder. With two, the last overwrote the first."""
    names = sorted(set(metadata.packages_distributions().get("onnxruntime", ())))
    return [f"{name} {metadata.version(name)}" for name in names]


def wheel_conflict() -> str | None:
    wheels = runtime_wheels()
    if len(wheels) < 2:
        return None
    return (
        f"{' and '.join(wheels)} are installed over each other; uninstall all of them, then "
        "install the one that you want"
    )


def cuda_obstacle() -> str | None:
    """What keeps ONNX Runtime from a GPU, as far as can be told without a session."""
    if CUDA not in onnxruntime.get_available_providers():
        return wheel_conflict() or "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu"
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return "there is no NVIDIA driver (libcuda.so.1)"
    return f"the NVIDIA driver finds no usable GPU (CUDA error {status})" if status else None


def require_cuda(obstacle: str | None = None) -> None:
    """ONNX Runtime itself would log a line and run on the CPU."""
    if obstacle := obstacle or cuda_obstacle():
        raise RuntimeError(f"{CUDA} cannot be used: {obstacle}")


def describe() -> dict[str, str]:
    obstacle = cuda_obstacle() or (None if _native.CUDA_ARCHITECTURES else NO_CUDA_KERNELS)
    facts = {
        "onnx-ext": metadata.version("onnx-ext"),
        "ONNX Runtime": ", ".join(runtime_wheels()) or onnxruntime.__version__,
        "ONNX": metadata.version("onnx"),
        "SIMD target": f"{_native.simd_target()} (of {', '.join(_native.SIMD_TARGETS)})",
        "CUDA architectures": _native.CUDA_ARCHITECTURES or "none: built without nvcc",
        "usable providers": f"{CPU}; not CUDA: {obstacle}" if obstacle else f"{CUDA}, {CPU}",
    }
    if conflict := wheel_conflict():
        facts["warning"] = conflict
    return facts
