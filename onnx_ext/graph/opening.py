"""What an inference session does to a model as it opens."""

import os
from pathlib import Path

import onnx_ir as ir
import onnxruntime
from onnx import external_data_helper

from ..environment import CUDA, NO_CUDA_KERNELS, require_cuda
from ..files import PathLike
from . import storage
from .optimize import optimize_in_place
from .portable import inline_bodies

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def rewritten(
    source: PathLike | bytes, options: onnxruntime.SessionOptions, foreign: set[str]
) -> PathLike | bytes:
    """With our nodes swapped in or, for `foreign` providers that have no kernels of ours, out."""
    try:
        model = storage.load(source)
    except ir.serde.SerdeError:  # valid ONNX that onnx-ir cannot hold, such as a sparse Constant
        return source
    if not foreign and not optimize_in_place(model):
        return source
    if foreign and inline_bodies(model) and CUDA in foreign:
        require_cuda(NO_CUDA_KERNELS)
    return serialised(model, options)


def serialised(model: ir.Model, options: onnxruntime.SessionOptions) -> bytes:
    """Bytes have no folder, so this also says where the model's external weights are."""
    proto = storage.to_proto(model)
    for folder in {os.fspath(tensor.base_dir) for tensor in storage.external_tensors(model)} - {""}:
        if not onnxruntime.__version__.startswith("1.20."):
            options.add_session_config_entry(_DATA_FOLDER, folder)
            continue
        # That release has no such option. It takes the absolute paths that later ones refuse.
        for tensor in external_data_helper._get_all_tensors(proto):
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = str(Path(folder, entry.value))
    return proto.SerializeToString()
