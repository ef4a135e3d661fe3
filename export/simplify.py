"""Tidies an exported graph without changing any number.

The stock optimiser's rewrite rules take a constant that is close to 0 or 1 for 0 or 1, which
deletes an epsilon or a weight decay. These are its other passes.
"""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants


def simplify(model: ir.Model) -> None:
    for node in model.graph.all_nodes():  # its paths are the author's own, and most of a small file
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    common.InlinePass()(model)
    common.RemoveUnusedNodesPass()(model)
    fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.RemoveUnusedOpsetsPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)
