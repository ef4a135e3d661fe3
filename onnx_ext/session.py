"""ONNX Runtime's inference session, with our kernels in it."""

import os
from typing import Any

import onnxruntime

from . import _native
from .environment import CUDA, NO_CUDA_KERNELS, cuda_obstacle
from .library import register


class InferenceSession(onnxruntime.InferenceSession):
    """Takes `onnxruntime.InferenceSession`'s arguments."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        options = register(sess_options or onnxruntime.SessionOptions())
        wants_cuda = CUDA in [p if isinstance(p, str) else p[0] for p in providers or ()]
        if wants_cuda:
            _require_cuda(
                cuda_obstacle() or (None if _native.CUDA_ARCHITECTURES else NO_CUDA_KERNELS)
            )
            kwargs = {"enable_fallback": False, **kwargs}
        super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)
        if wants_cuda and CUDA not in self.get_providers():
            _require_cuda("its CUDA or cuDNN libraries did not load; ONNX Runtime's log names them")


def _require_cuda(obstacle: str | None) -> None:
    """ONNX Runtime itself would log a line and run on the CPU."""
    if obstacle:
        raise RuntimeError(f"{CUDA} cannot be used: {obstacle}")
