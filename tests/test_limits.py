"""Long sums, and tensors too large for 32-bit offsets."""

import math

import pytest
import torch

import onnx_ext.torch as ox

MANY = 10**8


def test_a_sum_of_a_hundred_million_terms():
    # Equal terms are the worst case: their rounding errors all point one way.
    x = torch.full((MANY,), 0.1)
    loss = ox.area_weighted_loss(x, torch.zeros(MANY), torch.tensor(1.0), kind="mae")
    assert loss.item() == pytest.approx(x[0].item(), rel=1e-6)
    x[0] = 1
    rest = (MANY - 1) * math.exp(x[1].item() - 1)
    assert ox.cross_entropy(x, torch.tensor(0)).item() == pytest.approx(math.log1p(rest), rel=1e-6)


@pytest.mark.parametrize("shape", [(MANY // 10, 2), (1, 2, MANY // 10)])
def test_a_mean_over_many_positions(shape):
    logits, target = torch.zeros(shape), torch.zeros(shape[0], *shape[2:], dtype=torch.int32)
    assert ox.cross_entropy(logits, target).item() == pytest.approx(math.log(2), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1, 65537, 32769), (1, 3, 32769, 32769)])
def test_sampling_more_than_2_to_the_31_elements(shape):
    x = torch.zeros(shape, dtype=torch.float16)
    x[0, -1, -1, -1], x[0, -1, -2, -1] = 8, 4
    grid = torch.tensor([1, 1 - 1 / (shape[2] - 1)]).repeat(1, 1, 40, 1)
    y = ox.grid_sample(x.requires_grad_(), grid, align_corners=True)
    assert (y[0, -1] == 6).all()
    y.sum().backward()
    assert x.grad[0, -1, -2:, -1].tolist() == [20, 20]
    assert x.grad.count_nonzero() == 2 * shape[1]


@pytest.mark.slow
def test_losses_of_more_than_2_to_the_31_elements():
    x = torch.zeros(2**16 + 1, 2**15, dtype=torch.float16)
    x[-1, -1] = 2
    area = ox.area_weighted_loss(x, torch.zeros_like(x), torch.ones(2**15), reduction="sum")
    assert area.item() == 4
    target = torch.full((len(x),), 2**15 - 1)
    expected = math.log(2**15 - 1 + math.exp(2)) - 2
    assert ox.cross_entropy(x, target, reduction="none")[-1].item() == pytest.approx(expected)
