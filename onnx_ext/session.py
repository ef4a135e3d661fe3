"""ONNX Runtime's inference session, with our kernels in it."""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime

from . import _native
from .environment import CPU, CUDA, NO_CUDA_KERNELS, require_cuda
from .graph import storage
from .graph.optimize import SWAPPED_TYPES, optimize_in_place
from .graph.portable import inline_bodies
from .library import register

_REMOTE = "AzureExecutionProvider"  # in every wheel's list, and takes no standard node
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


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
    """`onnxruntime.InferenceSession`, with this package's kernels in place of the stock ones.

    With a provider that we have no kernels for, the model's nodes stay or become standard ones, so
    that provider can still take them.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        options, names = sess_options or onnxruntime.SessionOptions(), _names(providers)
        source = path_or_bytes
        ours = {CPU, _REMOTE, CUDA} if _native.CUDA_ARCHITECTURES else {CPU, _REMOTE}
        if ours.issuperset(takewhile(lambda name: name != CPU, names)):
            if _mentions(source, SWAPPED_TYPES) and optimize_in_place(
                model := storage.load(source)
            ):
                source = open_graph(model, options)
        elif _mentions(source, [_native.DOMAIN]):
            if inline_bodies(model := storage.load(source)) and CUDA in set(names) - ours:
                require_cuda(NO_CUDA_KERNELS)
            source = open_graph(model, options)
        try:
            super().__init__(source, options, providers, provider_options, **kwargs)
        except Exception:
            if not _is_ort_format(path_or_bytes):
                storage.load(path_or_bytes)  # raises the plainer cause, if the file is at fault
            raise


def open_graph(model: ir.Model, options: onnxruntime.SessionOptions) -> bytes:
    """The model as bytes, with `options` told where its external weights are."""
    for tensor in storage.external_tensors(model):
        options.add_session_config_entry(_DATA_FOLDER, os.fspath(tensor.base_dir))
        break
    return storage.to_proto(model).SerializeToString()


@contextlib.contextmanager
def _contents(source: str | bytes | os.PathLike[str]) -> Iterator[bytes | mmap.mmap]:
    if isinstance(source, bytes) or not Path(source).stat().st_size:
        yield source if isinstance(source, bytes) else b""
    else:
        with (
            Path(source).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view,
        ):
            yield view


def _is_ort_format(source: str | bytes | os.PathLike[str]) -> bool:
    with _contents(source) as contents:
        return contents[4:8] == b"ORTM"


def _mentions(source: str | bytes | os.PathLike[str], words: Sequence[str]) -> bool:
    """Most models have nothing for us, and searching their bytes is far quicker than parsing them."""
    with _contents(source) as contents:
        found = any(contents.find(word.encode()) >= 0 for word in words)
    return found and not _is_ort_format(source)


def _names(providers: Sequence[Any] | None) -> list[str]:
    return [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
