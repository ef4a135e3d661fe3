"""ONNX Runtime's inference session, with our kernels in it."""

import mmap
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import onnxruntime

from . import _native
from .environment import CPU, CUDA, require_cuda
from .library import register

Source = str | bytes | os.PathLike[str]

_REMOTE = "AzureExecutionProvider"  # in every wheel's list, and takes no standard node
_SWAPPED = (b"GridSample", b"SoftmaxCrossEntropyLoss")


class PlainSession(onnxruntime.InferenceSession):
    """Runs the model as it is. Asked for CUDA, it gets CUDA or raises."""

    def __init__(
        self,
        source: Source,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        if _mentions(source, _native.DOMAIN.encode()):  # registering takes milliseconds
            register(options)
        wants_cuda = CUDA in _names(providers)
        if wants_cuda:
            require_cuda()
            kwargs = {"enable_fallback": False, **kwargs}
        super().__init__(source, options, providers, provider_options, **kwargs)
        if wants_cuda and CUDA not in self.get_providers():
            require_cuda("its CUDA or cuDNN libraries did not load; ONNX Runtime's log names them")


class InferenceSession(PlainSession):
    """`onnxruntime.InferenceSession`, with this package's kernels in place of the stock ones.

    With a provider that we have no kernels for, the model's nodes stay or become standard ones, so
    that provider can still take them.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        options, source = sess_options or onnxruntime.SessionOptions(), path_or_bytes
        served = {_REMOTE, CUDA} if _native.CUDA_ARCHITECTURES else {_REMOTE}
        foreign = set(takewhile(lambda name: name != CPU, _names(providers))) - served
        is_onnx = not _mentions(source, b"ORTM", end=8)  # ONNX Runtime's own format is final
        if is_onnx and _mentions(source, *([_native.DOMAIN.encode()] if foreign else _SWAPPED)):
            from .graph import opening  # only now, since it imports onnx

            source = opening.rewritten(source, options, foreign)
        try:
            super().__init__(source, options, providers, provider_options, **kwargs)
        except Exception:
            from .graph import storage

            if is_onnx:
                storage.load(path_or_bytes)  # raises the plainer cause, if the file is at fault
            raise


def _mentions(source: Source, *words: bytes, end: int = sys.maxsize) -> bool:
    """Most models have nothing for us, and searching their bytes is quicker than parsing them."""
    if isinstance(source, bytes):
        return any(source.find(word, 0, end) >= 0 for word in words)
    if not Path(source).stat().st_size:
        return False
    with (
        Path(source).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view,
    ):
        return any(view.find(word, 0, end) >= 0 for word in words)


def _names(providers: Sequence[Any] | None) -> list[str]:
    return [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
