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
from .pruning import is_used

_NO_CLASS = -(2**31)  # ONNX ignores no class by default, and we would ignore -100


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _affine_source(node: ir.Node) -> ir.Node | None:
    """The AffineGrid that a sampler can take in."""
    grid = node.inputs[1] if node.op_type == "GridSample" and len(node.inputs) == 2 else None
    source = grid.producer() if grid is not None else None
    if source is None or (source.domain, source.op_type) != ("", "AffineGrid"):
        return None
    corners = {n.attributes.get_int("align_corners", 0) for n in (source, node)}
    return source if len(corners) == 1 else None


def _sampler(b: NodeList, node: ir.Node) -> ir.Value:
    if source := _affine_source(node):
        return b.ours("AffineGridSample", [node.inputs[0], *source.inputs], _attributes(node))[0]
    return b.ours("GridSample", node.inputs, _attributes(node))[0]


def _cross_entropy(b: NodeList, node: ir.Node) -> ir.Value:
    attributes = {"ignore_index": _NO_CLASS} | _attributes(node)
    loss = b.ours("CrossEntropyLoss", node.inputs, attributes)[0]
    return b.cast(loss, b.dtype(node.inputs[0]))


_SWAPS: dict[str, Callable[[NodeList, ir.Node], ir.Value]] = {
    "GridSample": _sampler,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}


def _is_candidate(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in _SWAPS


def _is_typed(node: ir.Node) -> bool:
    source = _affine_source(node)
    inputs = (node.inputs[0], *source.inputs) if source else node.inputs
    return all(v is None or (v.dtype is not None and v.shape is not None) for v in inputs)


def _swap(node: ir.Node, bodies: Bodies, opset: int) -> str | None:
    """Returns the operator that took the node's place, if one could."""
    graph = node.graph
    if graph is None or not _is_typed(node):
        return None
    if any(map(is_used, node.outputs[1:])):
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
    source = _affine_source(node)
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], b.nodes, node.outputs[:1], [result]
    )
    if source and source.graph is not None and not is_used(source.outputs[0]):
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
