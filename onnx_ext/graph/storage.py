"""Reading and writing model files."""

from pathlib import Path

import onnx_ir as ir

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
