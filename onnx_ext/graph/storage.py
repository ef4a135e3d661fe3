"""Reading and writing model files."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..files import PathLike

# A protobuf holds less than 2 GiB, and the graph needs some of that.
_MOST_EMBEDDED = 3 << 29


def save(model: ir.Model, path: Path, external_data: bool | None = None) -> None:
    """By default, weights go to `<path>.data` only when one file could not hold them."""
    if external_data is None:
        weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
        external_data = sum(w.nbytes for w in weights if w is not None) > _MOST_EMBEDDED
    if not external_data:
        ir.external_data.load_to_model(model)
    data = f"{path.name}.data" if external_data else None
    ir.save(model, path, format="protobuf", external_data=data)


def load(source: PathLike | bytes) -> ir.Model:
    """Reads the graph. External weights stay on disk, but their files must be there and whole."""
    name = "the model" if isinstance(source, bytes) else repr(os.fspath(source))
    try:
        proto = onnx.load_model_from_string(
            source if isinstance(source, bytes) else Path(source).read_bytes()
        )
    except DecodeError:
        raise ValueError(f"{name} is not an ONNX file, or is cut off") from None
    if not proto.HasField("graph") or not proto.opset_import:
        raise ValueError(f"{name} is not an ONNX file, or is cut off: it has no graph or no opset")
    model = ir.from_proto(proto)
    if not isinstance(source, bytes):
        folder = Path(source).absolute().parent
        for tensor in external_tensors(model):
            tensor.base_dir = folder
            data = folder / tensor.location
            if not data.is_file():
                raise FileNotFoundError(
                    f"{name} keeps its weights in {str(data)!r}, which is missing"
                )
            if data.stat().st_size < (tensor.offset or 0) + (tensor.length or tensor.nbytes):
                raise ValueError(f"{name} keeps its weights in {str(data)!r}, which is cut off")
    return model


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    bodies = (model.graph, *model.functions.values())
    attributes = (
        a for body in bodies for node in body.all_nodes() for a in node.attributes.values()
    )
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    tensors = [*(w.const_value for w in weights), *(a.value for a in attributes)]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
