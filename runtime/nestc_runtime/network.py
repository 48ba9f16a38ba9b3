"""nestc's own process group, so that a user's collectives never meet its own."""

import atexit
import os
from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor


class Network:
    """Every method is a collective. Alone, a rank needs no process group."""

    def __init__(self, group: dist.ProcessGroup | None = None, owned: bool = False) -> None:
        self._group, self._owned = group, owned
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    @classmethod
    def join(cls) -> Self:
        """Joins the user's ranks, or torchrun's, or else runs alone."""
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            dist.init_process_group("gloo")
            atexit.register(_leave_default_group)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls()
        return cls(dist.new_group(backend="gloo"), owned=True)

    def exchange(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> None:
        """All-to-all along the first dimension."""
        self._swap(send.split(list(send_sizes)), receive.split(list(receive_sizes)))

    def all_reduce(self, tensor: Tensor) -> None:
        if self._group is not None:
            dist.all_reduce(tensor, group=self._group)

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]:
        """Every rank's tensor. They may differ in their first dimension."""
        counts = torch.empty(self.size, dtype=torch.int64)
        self._swap([torch.tensor([len(tensor)])] * self.size, counts.split(1))
        gathered = [tensor.new_empty(count, *tensor.shape[1:]) for count in counts.tolist()]
        self._swap([tensor.contiguous()] * self.size, gathered)
        return gathered

    def all_gather_text(self, text: str) -> list[str]:
        encoded = torch.tensor(list(text.encode(errors="replace")), dtype=torch.uint8)
        return [bytes(part.tolist()).decode() for part in self.all_gather(encoded)]

    def close(self) -> None:
        if self._owned and self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """On a slow link this takes the wire's time, where gloo's all-to-all takes twice that."""
        peers = [(self.rank + turn) % self.size for turn in range(1, self.size)]
        group = self._group
        transfers = [
            *(
                dist.irecv(incoming[p], group=group, group_src=p)
                for p in peers
                if incoming[p].numel()
            ),
            *(
                dist.isend(outgoing[p], group=group, group_dst=p)
                for p in peers
                if outgoing[p].numel()
            ),
        ]
        incoming[self.rank].copy_(outgoing[self.rank])
        for transfer in filter(None, transfers):
            transfer.wait()


def _leave_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
