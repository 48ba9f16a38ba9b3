"""An accelerator's collectives, which its current stream waits for, and the host does not."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from nestc_runtime.core.internals import AllgatherOptions, all_gather_into
from nestc_runtime.devices import Accelerator
from nestc_runtime.distributed import groups
from nestc_runtime.distributed.lost_ranks import Watchdog, explain_loss, hang_up
from nestc_runtime.distributed.network import Network

_FREE_PADDING = 1 << 24  # bytes that a gather may waste, however little it carries


class DeviceNetwork(Network):
    """Tensors of the host go by way of the device, and those the host does wait for.

    The stream waits for each collective before the next, so all communicators keep one order.
    """

    def __init__(
        self, device: Accelerator, group: dist.ProcessGroup, owned: bool, timeout: float | None
    ) -> None:
        super().__init__(group, owned, timeout)
        self._device, self.backend = device, device.backend
        self._subgroups: dict[range, dist.ProcessGroup] = {}
        self._watchdog = None
        if self.backend != "gloo":
            self._watchdog = Watchdog(device, self._timeout, self._give_up)
            if not owned:
                groups.delay_torch_watchdog(group, self._timeout)
        try:
            self.test()
        except BaseException:
            self.close()
            raise

    def divide(self, span: int) -> None:
        """NCCL's all-to-all posts a transfer for every rank of a communicator, even an empty one.

        So each part gets its own, unless the user has given the one group to be used.
        """
        if not (self._owned and 1 < span < self.size):
            return
        copies = [range(first, first + span) for first in range(0, self.size, span)]
        replicas = [range(first, self.size, span) for first in range(span)]
        for parts in (copies, replicas):
            if (own := next(part for part in parts if self.rank in part)) not in self._subgroups:
                self._subgroups[own] = groups.new_subgroup(parts, self.backend, self._timeout)
                self._owned.append(self._subgroups[own])
                self.test(own)

    def exchange(
        self,
        send: Tensor,
        send_sizes: Sequence[int],
        receive: Tensor,
        receive_sizes: Sequence[int],
        among: range | None = None,
    ) -> None:
        if among is not None and len(among) == 1 < self.size:
            receive.copy_(send)
        elif send.is_cpu:
            with self.intact(), self._device.blocking():
                arrived = torch.empty_like(receive, device=self._device.location)
                sent = send.to(self._device.location)
                self._all_to_all(sent, send_sizes, arrived, receive_sizes, among)
                receive.copy_(arrived)
        else:
            self._all_to_all(send, send_sizes, receive, receive_sizes, among)

    def all_reduce(self, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            super().all_reduce(tensor)
        elif tensor.dtype == torch.float32:
            with self.intact(), self._device.blocking():
                super().all_reduce(summed := tensor.to(self._device.location))
                tensor.copy_(summed)
        else:  # Ascend has no float64
            tensor.copy_(self.all_gather_stacked(tensor).sum(0))

    def close(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        super().close()
        self._subgroups.clear()

    def _joined(self, own: Tensor, sizes: list[int]) -> Tensor:
        """An all-gather takes tensors of one size, so they are padded, unless few have any data."""
        shape, longest = own.shape[1:], max(sizes)
        if not longest * shape.numel():
            return own.new_empty(sum(sizes), *shape)
        wasted = longest * self.size - sum(sizes)
        if wasted > sum(sizes) and wasted * shape.numel() * own.itemsize > _FREE_PADDING:
            whole = own.new_empty(sum(sizes), *shape)
            self.exchange(torch.cat([own] * self.size), [len(own)] * self.size, whole, sizes)
            return whole
        if not wasted:
            return self._gathered(own)
        padded = torch.cat([own, own.new_zeros(longest - len(own), *shape)])
        pieces = self._gathered(padded).split(longest)
        return torch.cat([piece[:size] for piece, size in zip(pieces, sizes, strict=True)])

    def _gathered(self, own: Tensor) -> Tensor:
        whole = own.new_empty(self.size * len(own), *own.shape[1:])
        if not own.is_cpu:
            self._all_gather(_carried(own), _carried(whole))
            return whole
        with self.intact(), self._device.blocking():
            arrived = torch.empty_like(_carried(whole), device=self._device.location)
            self._all_gather(_carried(own).to(self._device.location), arrived)
            _carried(whole).copy_(arrived)
        return whole

    def _all_gather(self, own: Tensor, whole: Tensor) -> None:
        assert self._group is not None
        options = AllgatherOptions()
        options.timeout = self._timeout
        with self._talking_to(None):
            self._finish(all_gather_into(self._group, whole, own, options))

    def _all_to_all(
        self,
        send: Tensor,
        send_sizes: Sequence[int],
        receive: Tensor,
        receive_sizes: Sequence[int],
        among: range | None,
    ) -> None:
        group, peers = self._group, slice(None)
        if among is not None and among in self._subgroups:
            group, peers = self._subgroups[among], slice(among.start, among.stop, among.step)
        assert group is not None
        carried = _carried(send)
        each = math.prod(send.shape[1:]) * send.itemsize // carried.itemsize
        incoming = [size * each for size in receive_sizes[peers]]
        outgoing = [size * each for size in send_sizes[peers]]
        options = dist.AllToAllOptions()
        options.timeout = self._timeout
        with self._talking_to(None):
            work = group.alltoall_base(_carried(receive), carried, incoming, outgoing, options)
            self._finish(work)

    def _finish(self, work: dist.Work) -> None:
        work.wait()
        if self._watchdog is not None:
            self._watchdog.watch(work)

    def _hang_up(self) -> None:
        super()._hang_up()
        if self.backend == "gloo":
            for group in self._subgroups.values():
                hang_up(group, range(group.size()))

    def _give_up(self) -> None:
        """Aborting wakes the host from its wait, with rubbish that `intact` keeps from the user."""
        if (group := self._group) is not None:
            self._lost = self._lost or explain_loss(group, None, self._timeout)
            groups.abort([*self._subgroups.values(), group])


def _carried(tensor: Tensor) -> Tensor:
    """Values travel as float32 where their bits allow: HCCL promises no other type."""
    carrier = torch.uint8 if tensor.itemsize % 4 else torch.float32
    if tensor.dtype is carrier and tensor.ndim == 1:
        return tensor
    return tensor.view(-1, 1).view(carrier).view(-1)
