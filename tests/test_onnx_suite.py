"""ONNX's own node cases, on our kernels."""

import numpy as np
import torch
from onnx_cases import cases


def tensors(arrays):
    return [torch.tensor(array) for array in arrays]


def test_grid_sample(backend):
    for model, attributes, inputs, (expected,) in cases("GridSample"):
        y = backend("GridSample", *tensors(inputs), **attributes)
        np.testing.assert_allclose(y, expected, atol=1e-4, err_msg=model.graph.name)


def test_affine_grid(backend):
    """An image whose pixels hold their own coordinates samples to the grid itself."""
    for model, attributes, (theta, size), (expected,) in cases("AffineGrid"):
        dims, reach = len(size) - 2, 2 * np.abs(expected).max()
        edge = reach if attributes["align_corners"] else reach * 3 / 4
        ramps = torch.meshgrid(*[torch.linspace(-edge, edge, 4)] * dims, indexing="ij")
        x = torch.stack(ramps[::-1]).expand(len(theta), *[-1] * (dims + 1))
        y = backend("AffineGridSample", x, torch.tensor(theta / reach), size.tolist(), **attributes)
        np.testing.assert_allclose(y.movedim(1, -1), expected, atol=1e-4, err_msg=model.graph.name)


def test_softmax_cross_entropy_loss(backend):
    for model, attributes, inputs, outputs in cases("SoftmaxCrossEntropyLoss"):
        loss = backend("CrossEntropyLoss", *tensors(inputs), **attributes)[0]
        np.testing.assert_allclose(loss, outputs[0], rtol=1e-3, atol=1e-7, err_msg=model.graph.name)
