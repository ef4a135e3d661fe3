"""ONNX Runtime's inference session, with our kernels in it."""

import os
from collections.abc import Sequence
from typing import Any

import onnxruntime

from .environment import CUDA, require_cuda
from .library import register


class PlainSession(onnxruntime.InferenceSession):
    """Runs the model as it is. Asked for CUDA, it gets CUDA or raises."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        options = register(sess_options or onnxruntime.SessionOptions())
        wants_cuda = CUDA in _names(providers)
        if wants_cuda:
            require_cuda()
            kwargs = {"enable_fallback": False, **kwargs}
        super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)
        if wants_cuda and CUDA not in self.get_providers():
            require_cuda("its CUDA or cuDNN libraries did not load; ONNX Runtime's log names them")


class InferenceSession(PlainSession):
    """Takes `onnxruntime.InferenceSession`'s arguments."""


def _names(providers: Sequence[Any] | None) -> list[str]:
    return [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
