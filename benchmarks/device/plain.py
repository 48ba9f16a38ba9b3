"""The timed models in plain PyTorch: sparse gradients for tables, and padded attention.

Their parameters are named as nestc names its own. It imports nothing of nestc.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

RATE = 0.001  # low, so that thousands of steps on a few batches cannot diverge
TEMPERATURE, EPS = 0.1, 1e-8
FIELDS = [f"c{field}" for field in range(1, 27)]
DIM, PAIRS = 64, 27 * 26 // 2
BOTTOM, TOP = (13, 512, 256, DIM), (DIM + PAIRS, 512, 256, 1)
PADDED_AT_ONCE = 16  # lists; a whole batch's attention matrices would not fit in 80 GB


class Mlp(nn.ModuleList):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__(nn.Linear(a, b) for a, b in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        for number, layer in enumerate(self):
            x = layer(x.relu_() if number else x)
        return x


class Dlrm(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = [nn.EmbeddingBag(rows, DIM, mode="sum", sparse=True) for _ in FIELDS]
        for number, table in enumerate(self.tables, 1):
            nn.init.uniform_(table.weight, -(rows**-0.5), rows**-0.5)
            self.add_module(f"t{number}", table)
        self.bottom, self.logit = Mlp(BOTTOM), Mlp(TOP)
        first, second = torch.triu_indices(27, 27, 1)
        self.register_buffer("pairs", first * 27 + second, persistent=False)

    def prepared(self, batch: dict[str, Any]) -> list[Any]:
        """What a loader would make of a batch, outside the timed step: the parts of its loss."""
        lengths = batch["ids"].lengths().view(len(FIELDS), -1)
        sizes, offsets = lengths.sum(1).tolist(), lengths.cumsum(1) - lengths
        return [(batch["counts"], batch["ids"].values(), sizes, offsets, batch["label"])]

    def forward(
        self, counts: Tensor, ids: Tensor, sizes: list[int], offsets: Tensor, label: Tensor
    ) -> Tensor:
        bottom = self.bottom(counts).relu_()
        bags = zip(self.tables, ids.split(sizes), offsets, strict=True)
        vectors = torch.stack([bottom, *(table(own, starts) for table, own, starts in bags)], 1)
        pairs = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logit = self.logit(torch.cat([bottom, pairs], 1))[:, 0]
        return functional.binary_cross_entropy_with_logits(logit, label)


class HstuShape(NamedTuple):
    rows: int
    dim: int
    layers: int
    heads: int
    longest: int
    negatives: int


class HstuLayer(nn.Module):
    def __init__(self, shape: HstuShape) -> None:
        super().__init__()
        self.heads, self.longest = shape.heads, shape.longest
        self.by_distance = nn.Parameter(0.02 * torch.randn(shape.longest))
        self.uvqk, self.out = nn.Linear(shape.dim, 4 * shape.dim), nn.Linear(shape.dim, shape.dim)

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        u, *vqk = functional.silu(self.uvqk(_layer_norm(x))).chunk(4, 2)
        v, q, k = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in vqk)
        diagonals = functional.pad(self.by_distance[:length].flip(0), (0, length - 1))
        bias = diagonals.unfold(0, length, 1).flip(0).to(q.dtype)
        mixed = functional.silu(q @ k.mT + bias).tril() @ v / self.longest
        return x + self.out(_layer_norm(mixed.transpose(1, 2).flatten(2)) * u)


class Hstu(nn.Module):
    def __init__(self, shape: HstuShape) -> None:
        super().__init__()
        self.shape, self.items = shape, nn.Embedding(shape.rows, shape.dim, sparse=True)
        self.tables, self.state = [self.items], nn.Module()
        nn.init.uniform_(self.items.weight, -(shape.rows**-0.5), shape.rows**-0.5)
        self.state.positions = nn.Parameter(torch.randn(shape.longest, shape.dim) / shape.dim**0.5)
        self.state.layers = nn.Sequential(*(HstuLayer(shape) for _ in range(shape.layers)))

    def prepared(self, batch: dict[str, Any], negatives: Tensor | None = None) -> list[Any]:
        """A few lists at a time, each lot padded to its own longest."""
        ids, lengths = batch["history"]
        lists, tokens = ids.split(lengths.tolist()), int((lengths - 1).sum())
        if negatives is None:
            negatives = torch.randint(self.shape.rows, (self.shape.negatives,))
        parts = []
        for first in range(0, len(lists), PADDED_AT_ONCE):
            some = slice(first, first + PADDED_AT_ONCE)
            padded = pad_sequence(lists[some], batch_first=True)
            real = torch.arange(1, padded.shape[1]) < lengths[some, None]
            places = real.flatten().nonzero()[:, 0]
            parts.append((padded[:, :-1].clone(), places, padded[:, 1:][real], negatives, tokens))
        return parts

    def forward(
        self, past: Tensor, places: Tensor, targets: Tensor, negatives: Tensor, tokens: int
    ) -> Tensor:
        x = self.items(past) * self.shape.dim**0.5 + self.state.positions[: past.shape[1]]
        state = _unit(self.state.layers(x).flatten(0, 1).index_select(0, places))
        positive = (state * _unit(self.items(targets))).sum(1, keepdim=True)
        negative = (state @ _unit(self.items(negatives)).T).float()
        negative = negative.masked_fill(targets[:, None] == negatives, -torch.inf)
        logits = torch.cat([positive, negative], 1) / TEMPERATURE
        return functional.cross_entropy(logits, torch.zeros_like(targets), reduction="sum") / tokens


class Loop:
    """SGD for the dense weights, and for the tables row-wise Adagrad, which torch lacks."""

    def __init__(self, model: Any, autocast: bool) -> None:
        self._model, self._autocast = model, autocast
        tables = [table.weight for table in model.tables]
        self._squares = {weight: weight.new_zeros(len(weight), 1) for weight in tables}
        dense = [each for each in model.parameters() if each not in self._squares]
        self._optimizer, self._device = torch.optim.SGD(dense, RATE), tables[0].device

    def train(self, batches: Iterable[list[Any]]) -> Iterator[Tensor]:
        """Takes prepared batches, and gives each step's loss, on the device."""
        for parts in batches:
            self._model.zero_grad()
            loss = sum(map(self._backward, parts))
            self._optimizer.step()
            self._update_tables()
            yield loss

    def _backward(self, part: tuple[Any, ...]) -> Tensor:
        given = [x.to(self._device, non_blocking=True) if torch.is_tensor(x) else x for x in part]
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast):
            loss = self._model(*given)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def _update_tables(self) -> None:
        for weight, squares in self._squares.items():
            summed = weight.grad.coalesce()
            rows, gradient = summed.indices()[0], summed.values()
            squares.index_add_(0, rows, gradient.square().mean(1, keepdim=True))
            scale = squares.index_select(0, rows).sqrt_().add_(EPS)
            weight.index_add_(0, rows, gradient / scale, alpha=-RATE)


def _layer_norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6)


def _unit(x: Tensor) -> Tensor:
    return functional.normalize(x, dim=1)
