import math

import pytest
import torch
from backends import REALS, assert_close
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F


@st.composite
def images_and_options(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    dims = draw(st.integers(1, 3))
    kernel, stride, dilation = ([draw(st.integers(1, 3)) for _ in range(dims)] for _ in range(3))
    padding = [draw(st.integers(0, k // 2)) for k in kernel]
    size = [
        d * (k - 1) + draw(st.integers(1, 30 // dims**2))
        for k, d in zip(kernel, dilation, strict=True)
    ]
    x = torch.randint(-4, 4, (draw(st.sampled_from([1, 2, 19])), 2, *size))  # many ties
    return x.to(draw(st.sampled_from(REALS))), (kernel, stride, padding, dilation)


def geometry(x, y, options):
    return [
        value for axis in zip(x.shape[2:], y.shape[2:], *options, strict=True) for value in axis
    ]


@given(images_and_options())
def test_unfold_and_fold_are_a_convolution_by_the_identity(backend, case):
    x, options = case
    exact, taps = x.double().requires_grad_(), math.prod(options[0])
    identity = torch.eye(2 * taps).double().view(-1, 2, *options[0])
    y = getattr(F, f"conv{x.dim() - 2}d")(exact, identity, None, *options[1:])
    expected = y.transpose(0, 1).reshape(2, taps, len(x), -1)
    assert_close(backend("Unfold", x, geometry(x, y, options)), expected.detach())
    columns = torch.randn(expected.shape).to(x.dtype)
    folded = backend("Fold", columns, geometry(x, y, options))
    assert_close(folded, torch.autograd.grad(expected, exact, columns.double())[0])


@given(images_and_options(), st.sampled_from([0, math.nan, -math.inf]), st.booleans())
def test_max_pooling(backend, case, odd, ceil_mode):
    x, options = case
    x[torch.rand(x.shape) < 0.2] = odd
    exact = x.double().requires_grad_()
    expected = getattr(F, f"max_pool{x.dim() - 2}d")(exact, *options, ceil_mode)
    y, choice = backend("WindowMax", x, geometry(x, expected, options))
    assert_close(y, expected.detach())
    dy = torch.randn(y.shape).to(x.dtype)
    dx = backend("WindowMaxGrad", dy, geometry(x, y, options), choice)
    assert_close(dx, torch.autograd.grad(expected, exact, dy.double())[0])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([4, 2, 2], "6 values"),
        ([4, 2, 2, 0, 0, 1], "holds 0"),
        ([5, 2, 2, 1, 0, 1], r"takes \[1, 1, 5\]"),
    ],
)
def test_errors_name_the_cause(backend, sizes, message):
    with pytest.raises(Exception, match=f"Unfold: .*{message}"):
        backend("Unfold", torch.ones(1, 1, 4), sizes)
