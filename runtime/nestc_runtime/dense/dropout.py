"""Dropout whose mask is a hash, so that no split or order of the samples changes it."""

from torch import Tensor, nn

from nestc_runtime.dense.graph import MicroBatch
from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.seeds import derive, random_words, streams


class Dropout(nn.Module):
    """Hashes the seed, this use's name, the step, the place, the position and the column."""

    def __init__(self, p: float, seed: int, name: str) -> None:
        super().__init__()
        self.p = p
        self.key = derive("dropout", seed, name)

    def extra_repr(self) -> str:
        return f"p={self.p}"

    def forward(self, x: Tensor, batch: MicroBatch, lists: Lists | None = None) -> Tensor:
        if not self.training or self.p == 0:
            return x
        words = random_words(streams(self.key, batch, lists), x.shape[1])
        kept = words >= int(self.p * 2**32) - 2**31
        return x * kept.to(x.dtype).mul_(1 / (1 - self.p))
