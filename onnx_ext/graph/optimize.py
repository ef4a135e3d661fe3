"""Swaps our nodes in for the standard ones."""

import collections
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from .. import _native
from . import storage
from .builder import NodeList, NoStandardForm
from .portable import Bodies, infer_types, inline_functions_with

_NO_CLASS = -(2**31)  # ONNX ignores no class by default, and we would ignore -100


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _is_standard(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def _sampler(b: NodeList, node: ir.Node) -> ir.Value:
    x, grid = node.inputs
    attributes, source = _attributes(node), grid.producer() if grid else None
    if source is not None and _is_standard(source, "AffineGrid"):
        if source.attributes.get_int("align_corners", 0) == attributes.get("align_corners", 0):
            return b.ours("AffineGridSample", [x, *source.inputs], attributes)[0]
    return b.ours("GridSample", [x, grid], attributes)[0]


def _cross_entropy(b: NodeList, node: ir.Node) -> ir.Value:
    attributes = {"ignore_index": _NO_CLASS} | _attributes(node)
    loss = b.ours("CrossEntropyLoss", node.inputs, attributes)[0]
    return b.cast(loss, b.dtype(node.inputs[0]))


_SWAPS: dict[str, Callable[[NodeList, ir.Node], ir.Value]] = {
    "GridSample": _sampler,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}
SWAPPED_TYPES = tuple(_SWAPS)


def _is_candidate(node: ir.Node) -> bool:
    return _is_standard(node, *_SWAPS)


def _is_typed(node: ir.Node) -> bool:
    sources = [value.producer() for value in node.inputs if value is not None]
    inputs = [
        *node.inputs,
        *(v for s in sources if s and _is_standard(s, "AffineGrid") for v in s.inputs),
    ]
    return all(
        value is None or (value.dtype is not None and value.shape is not None) for value in inputs
    )


def _swap(node: ir.Node, bodies: Bodies, opset: int) -> str | None:
    """Returns the operator that took the node's place, if one could."""
    graph = node.graph
    if graph is None or not _is_typed(node):
        return None
    if any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:]):
        return None
    b = NodeList(opset)
    try:
        result = _SWAPS[node.op_type](b, node)
    except (ValueError, TypeError):
        return None  # a type, rank or attribute that we do not cover
    ours, name = b.nodes[0], b.nodes[0].op_type
    try:
        portable = bodies.adopt(ours)
    except NoStandardForm:
        portable = node.op_type == "GridSample"  # tricubic, which runs nowhere as it is
    if not portable:
        for unused in b.nodes:
            for index in range(len(unused.inputs)):
                unused.replace_input_with(index, None)
        return None

    ours.name, ours.doc_string = node.name, node.doc_string
    ours.metadata_props.update(node.metadata_props)
    sources = [value.producer() for value in node.inputs if value is not None]
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], b.nodes, node.outputs[:1], [result]
    )
    for source in sources:
        if source and source.graph is not None and _is_standard(source, "AffineGrid"):
            if not (source.outputs[0].uses() or source.outputs[0].is_graph_output()):
                source.graph.remove(source, safe=True)
    return name


def optimize_in_place(model: ir.Model) -> collections.Counter[str]:
    """Returns how many nodes of each operator it put in."""
    inline_functions_with(model, _is_candidate)
    candidates = [node for node in model.graph.all_nodes() if _is_candidate(node)]
    if not all(map(_is_typed, candidates)):
        infer_types(model)
    bodies, opset = Bodies(model), model.opset_imports.get("", 0)
    swapped = collections.Counter(filter(None, (_swap(node, bodies, opset) for node in candidates)))
    if swapped:
        model.opset_imports[_native.DOMAIN] = 1
        common.NameFixPass()(model)
    return swapped


def optimize(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of `model` with this package's nodes in place of the standard ones that they cover.

    The copy still runs without the library: each node carries its definition as a local function.
    """
    graph = storage.from_proto(model)
    optimize_in_place(graph)
    return storage.to_proto(graph)
