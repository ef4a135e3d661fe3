"""Models to train, with a batch for each. The training tests use them too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Task(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: Callable[[int], tuple[Tensor, Tensor]]
    batch_size: int
    criterion: Any = functional.cross_entropy


def _labelled(*shape: int) -> Callable[[int], tuple[Tensor, Tensor]]:
    return lambda n: (torch.randn(n, *shape), torch.randint(10, (n,)))


def linear() -> Task:
    model = nn.Linear(10, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return Task(model, optimizer, lambda n: (torch.randn(n, 10), torch.rand(n, 2).softmax(1)), 32)


def mlp() -> Task:
    hidden = (nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
    model = nn.Sequential(*hidden, nn.Linear(128, 10))
    return Task(model, torch.optim.Adam(model.parameters(), 1e-4), _labelled(784), 64)


class _SpatialTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        to_theta = nn.Linear(64, 6)
        to_theta.bias.data = torch.eye(2, 3).flatten()
        self.locate = nn.Sequential(
            *(nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(8, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), to_theta),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, x: Tensor) -> Tensor:
        grid = functional.affine_grid(self.locate(x).view(-1, 2, 3), list(x.shape), False)
        return self.head(functional.grid_sample(x, grid, align_corners=False))


def spatial_transformer() -> Task:
    model = _SpatialTransformer()

    # Smooth, like digits. On white noise the sampler's gradient jumps at every pixel's edge.
    def blots(n: int) -> tuple[Tensor, Tensor]:
        coarse = functional.pad(torch.rand(n, 1, 3, 3), [2] * 4)
        return functional.interpolate(coarse, 28, mode="bicubic"), torch.randint(10, (n,))

    return Task(model, torch.optim.SGD(model.parameters(), 1e-2, 0.9), blots, 64)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *_normed(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *_normed(outputs, outputs, 3, 1),
        )
        self.skip = nn.Sequential(*(_normed(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.skip(x))


def _normed(inputs: int, outputs: int, kernel: int, stride: int) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(
        outputs
    )


def resnet18() -> Task:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        *(*_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *map(_Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 5e-5, 0.9, weight_decay=1e-4)
    return Task(model, optimizer, _labelled(3, 64, 64), 16)


class _LanguageModel(nn.Module):
    def __init__(self, words: int, width: int, length: int) -> None:
        super().__init__()
        self.embed, self.unembed = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.embed.weight = self.unembed.weight
        self.places = nn.Parameter(0.02 * torch.randn(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, words: Tensor) -> Tensor:
        hidden = self.encoder(self.embed(words) + self.places, self.mask, is_causal=True)
        return self.unembed(hidden).flatten(0, 1)


def transformer() -> Task:
    model = _LanguageModel(1000, 128, 32)
    return Task(
        model,
        torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-6),
        lambda n: (torch.randint(1000, (n, 32)), torch.randint(1000, (n, 32))),
        16,
        lambda logits, words: functional.cross_entropy(logits, words.flatten()),
    )


TASKS: dict[str, Callable[[], Task]] = {
    "Linear(10, 2)": linear,
    "MLP": mlp,
    "spatial transformer": spatial_transformer,
    "ResNet-18": resnet18,
    "small transformer": transformer,
}
