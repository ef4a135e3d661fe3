"""ONNX's own node test cases."""

import functools
import warnings

from onnx import helper
from onnx.backend.test.case.node import collect_testcases


@functools.cache
def _all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def cases(op_type):
    """Yields each case's model, attributes, inputs and outputs."""
    found = [c for c in _all_cases() if [n.op_type for n in c.model.graph.node] == [op_type]]
    assert found
    for case in found:
        attributes = {
            a.name: helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute
        }
        attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
        yield case.model, attributes, *case.data_sets[0]
