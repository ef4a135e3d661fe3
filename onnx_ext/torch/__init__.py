"""The operators for PyTorch, with the signatures of `torch.nn.functional` and `torch.nn`."""

from ..environment import require_torch_extra

require_torch_extra("torch")

from .area_weighted import AreaWeightedLoss, area_weighted_loss
from .cross_entropy import CrossEntropyLoss, cross_entropy
from .grid_sample import SpatialTransformer, affine_grid_sample, grid_sample
from .multilabel_margin import MultiLabelMarginLoss, multilabel_margin_loss

__all__ = [
    "AreaWeightedLoss",
    "CrossEntropyLoss",
    "MultiLabelMarginLoss",
    "SpatialTransformer",
    "affine_grid_sample",
    "area_weighted_loss",
    "cross_entropy",
    "grid_sample",
    "multilabel_margin_loss",
]
