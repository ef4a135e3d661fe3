import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays

import onnx_ext
import onnx_ext.torch as ox


def test_cell_areas_are_the_sphere_s():
    # Caps from 45 degrees, and the belt between: sin 45 of the sphere.
    cap = (1 - np.sqrt(0.5)) / 2
    expected = 3 * np.array([[cap], [1 - 2 * cap], [cap]])
    np.testing.assert_allclose(onnx_ext.cell_areas([90, 0, -90]), expected, rtol=1e-6)


@pytest.mark.parametrize("order", [1, -1])
def test_cell_areas_follow_the_cosine_away_from_the_poles(order):
    latitudes = np.arange(-89.5, 90)[::order]
    cosine = np.cos(np.radians(latitudes))[:, None]
    np.testing.assert_allclose(onnx_ext.cell_areas(latitudes, np.float64), cosine / cosine.mean())


@pytest.mark.parametrize(
    ("latitudes", "message"),
    [
        ([0, 120], "holds 120"),
        ([0, np.nan], "holds nan"),
        ([0, 9, 5], "rise or fall"),
        ([], "shape"),
    ],
)
def test_cell_areas_errors(latitudes, message):
    with pytest.raises(ValueError, match=message):
        onnx_ext.cell_areas(latitudes)


@given(arrays.arrays(bool, arrays.array_shapes(min_dims=2, max_dims=2, min_side=0)))
def test_label_lists_name_each_row_s_classes(multi_hot):
    for row, listed in zip(multi_hot, onnx_ext.label_lists(multi_hot), strict=True):
        assert listed.tolist() == [*np.flatnonzero(row), *[-1] * int((~row).sum())]


def test_label_lists_feed_the_loss():
    target = torch.from_numpy(onnx_ext.label_lists(torch.tensor([1.0, 0, 0, 1])))
    loss = ox.multilabel_margin_loss(torch.tensor([0.1, 0.2, 0.4, 0.8]), target)
    assert loss.item() == pytest.approx(0.85)
    with pytest.raises(ValueError, match="only 0 and 1"):
        onnx_ext.label_lists([3, 0, -1])
