"""Takes out of a captured step what tracing left in it."""

import onnx_ir as ir

from onnx_ext import _native
from onnx_ext.training import layout


def fuse_loss_gradients(graph: ir.Graph) -> None:
    """A loss and its gradient are two traced nodes. With a constant grad_scale, one does both."""
    for node in list(graph):
        operator = _native.OPERATORS.get(node.op_type) if node.domain == _native.DOMAIN else None
        if not operator or operator.inputs[-1].name != "grad_scale" or len(node.outputs) != 2:
            continue
        first, scale = node.inputs[0], node.inputs[-1]
        if first is None or scale is None or scale.const_value is None:
            continue
        for twin in first.consumers():
            same = (
                twin.op_identifier() == node.op_identifier() and twin.attributes == node.attributes
            )
            given = [*twin.inputs, *[None] * (len(node.inputs) - len(twin.inputs))]
            if same and len(twin.outputs) == 1 and given[:-1] == list(node.inputs[:-1]):
                ir.convenience.replace_all_uses_with(
                    twin.outputs[0], node.outputs[0], replace_graph_outputs=True
                )
                name, twin.outputs[0].name = twin.outputs[0].name, None
                node.outputs[0].name = name
                graph.remove(twin, safe=True)
                break
    graph.sort()


def drop_unchanged_buffers(graph: ir.Graph) -> None:
    for output in list(graph.outputs):
        source = output
        while (node := source.producer()) is not None and node.op_type == "Identity":
            source = node.inputs[0] or source
        if output.name == f"{layout.NEXT}{source.name}":
            graph.outputs.remove(output)
