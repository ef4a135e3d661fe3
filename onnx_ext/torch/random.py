"""Counter-based random numbers, which a training export puts in place of PyTorch's."""

from .operator import Operator

RANDOM = Operator("Random", lambda inputs, attributes, needed, gradients: (None, None))
