"""Each forward operator, defined once in standard ONNX operators.

A definition takes a builder whose `real` is the type to compute in, the inputs with their types and
ranks, and all the attributes. It returns every output; what is not wanted is dropped as dead.
"""

from collections.abc import Callable, Sequence
from typing import Any

from . import area_weighted, cross_entropy, grid_sample, multilabel_margin

DEFINITIONS: dict[str, Callable[..., Sequence[Any]]] = {
    "GridSample": grid_sample.grid_sample,
    "AffineGridSample": grid_sample.affine_grid_sample,
    "CrossEntropyLoss": cross_entropy.cross_entropy,
    "MultiLabelMarginLoss": multilabel_margin.multilabel_margin,
    "AreaWeightedLoss": area_weighted.area_weighted,
}
