"""Reading and writing model files."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..files import PathLike, staged

# A protobuf holds less than 2 GiB, and the graph needs some of that.
_MOST_EMBEDDED = 3 << 29


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    model = ir.from_proto(proto)
    model.meta["source"] = proto
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """With the fields of its source that onnx-ir does not hold."""
    proto = ir.to_proto(model)
    if source := model.meta.get("source"):
        proto.training_info.extend(source.training_info)
        proto.graph.sparse_initializer.extend(source.graph.sparse_initializer)
    return proto


def save(model: ir.Model, draft: Path, external_data: bool | None = None) -> None:
    """By default, weights go to `<draft>.data` only when one file could not hold them."""
    if external_data is None:
        weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
        external_data = sum(w.nbytes for w in weights if w is not None) > _MOST_EMBEDDED
    for node in _all_nodes(model):  # onnx-ir moves only initializers
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy()))
    if external_data:
        ir.external_data.unload_from_model(
            model, draft.parent, f"{draft.name}.data", size_threshold_bytes=1024
        )
    else:
        ir.external_data.load_to_model(model)
    draft.write_bytes(to_proto(model).SerializeToString())


def write_beside(model: ir.Model, path: Path) -> None:
    """Writes a loaded model atomically. Weights already in that folder stay in their files."""
    folders = {Path(tensor.base_dir).resolve() for tensor in external_tensors(model)}
    with staged(path) as draft:
        if folders <= {path.resolve().parent}:
            draft.write_bytes(to_proto(model).SerializeToString())
        else:
            save(model, draft, external_data=True)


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
    model = from_proto(proto)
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


def _all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    attributes = (a for node in _all_nodes(model) for a in node.attributes.values())
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    tensors = [*(w.const_value for w in weights), *(a.value for a in attributes)]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
