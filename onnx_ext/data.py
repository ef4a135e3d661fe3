"""From the data that people have to the arguments that the losses take."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray


def cell_areas(latitudes: ArrayLike, dtype: DTypeLike = np.float32) -> NDArray[np.floating]:
    """The relative areas of a latitude-longitude grid's rows, with shape (H, 1) and mean 1.

    `latitudes` are the rows' centres in degrees, rising or falling. A row reaches halfway to each
    neighbour and stops at the pole. So a row on the pole gets its cap's area, where the usual
    cosine gives it none.
    """
    centres = np.asarray(latitudes, dtype=np.float64)
    if centres.ndim != 1 or centres.size == 0:
        raise ValueError(f"latitudes has shape {centres.shape}, but takes one value for each row")
    outside = centres[~(np.abs(centres) <= 90 + 1e-4)]  # a float32 file may overshoot the pole
    if outside.size:
        raise ValueError(f"latitudes holds {outside[0]}, but takes degrees from -90 to 90")
    if centres.size == 1:
        return np.ones((1, 1), dtype)
    steps = np.diff(centres)
    if not ((steps > 0).all() or (steps < 0).all()):
        raise ValueError("latitudes must rise or fall from each row to the next")
    edges = np.append(centres[0] - steps[0] / 2, centres + np.append(steps, steps[-1]) / 2)
    areas = np.abs(np.diff(np.sin(np.radians(edges.clip(-90, 90)))))
    return (areas / areas.mean()).astype(dtype)[:, None]


def label_lists(multi_hot: ArrayLike) -> NDArray[np.int64]:
    """Turns 0/1 labels into the multilabel loss's target: each row's classes, then -1s.

    >>> label_lists([[0, 1, 0, 1]])
    array([[ 1,  3, -1, -1]])
    """
    labels = np.asarray(multi_hot)
    if labels.ndim == 0:
        raise ValueError("multi_hot is a scalar, but takes a dimension of classes")
    present = labels == 1
    others = labels[~present & (labels != 0)]
    if others.size:
        raise ValueError(f"multi_hot holds {others[0]!r}, but takes only 0 and 1")
    lists = np.full(labels.shape, -1, np.int64)
    lists[np.arange(labels.shape[-1]) < present.sum(-1, keepdims=True)] = present.nonzero()[-1]
    return lists
