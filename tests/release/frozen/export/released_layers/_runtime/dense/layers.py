"""Stacks of linear layers. Each is a list, so that its weights are `NAME.0.weight` and so on."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class MLP(nn.ModuleList):
    """Linear layers, with a ReLU between them and none after the last."""

    def __init__(self, width: int, widths: Sequence[int]) -> None:
        super().__init__(nn.Linear(a, b) for a, b in pairwise([width, *widths]))

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self):
            x = layer(x.relu_() if index else x)
        return x


class Cross(nn.ModuleList):
    """The cross network of DCN-v2 (Wang et al., 2021): `x = x0 * (W x + b) + x`, repeated."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for layer in self:
            x = torch.addcmul(x, x0, layer(x))
        return x
