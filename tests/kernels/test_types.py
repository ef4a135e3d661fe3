"""Loads, stores and sums, which all kernels share."""

import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_and_rounded_as_pytorch_does(backend, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    # The gradient of a summed squared error with this area is x * 1.3, rounded once.
    area = torch.tensor(0.65)
    arguments = ("AreaWeightedLoss", x, torch.zeros_like(x), area)
    gradient = backend(*arguments, reduction="sum", wanted=(False, True))
    expected = (area * (2 * x.float())).to(dtype)
    torch.testing.assert_close(gradient, expected, rtol=0, atol=0, equal_nan=True)
