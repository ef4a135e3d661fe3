"""ONNX Runtime's inference session, with our kernels in it."""

import os
from typing import Any

import onnxruntime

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
        super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)
