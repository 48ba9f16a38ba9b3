"""nestc's own process group, so that a user's collectives never meet its own."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.arrays import Ints
from nestc_runtime.devices import Accelerator, Device
from nestc_runtime.distributed import groups
from nestc_runtime.distributed.lost_ranks import explain_failure, hang_up
from nestc_runtime.errors import NetworkError

DEFAULT_TIMEOUT = 1800.0  # seconds; one rank may spend long in the user's loop while others wait
_LONGEST_TIMEOUT = 1e6  # gloo's deadlines overflow not far beyond

Number = TypeVar("Number", bound=np.generic)
_Pieces = Iterable[tuple[int, Tensor]]  # each with its peer


class Network:
    """Every method is a collective. Alone, a rank needs no process group."""

    backend = "gloo"

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        owned: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._group, self._owned = group, [group] if owned and group is not None else []
        self._timeout = _timeout(timeout)
        self._lost: NetworkError | None = None
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self._connected: Sequence[int] = range(self.size)

    @staticmethod
    def join(
        device: Device | None = None,
        timeout: float | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> "Network":
        """Joins that group, or the user's ranks, or torchrun's or srun's, or else runs alone.

        With no device it is for gathering, over gloo, and a rank connects to at most three others.
        `timeout` is in seconds, by default NESTC_TIMEOUT's.
        """
        from nestc_runtime.distributed.device_network import DeviceNetwork  # which extends this

        owned = group is None
        if group is None:
            group = groups.new_group(device, _timeout(timeout))
        if isinstance(device, Accelerator) and group is not None:
            return DeviceNetwork(device, group, owned, timeout)
        network = Network(group, owned, timeout)
        if owned and device is None:
            parent, _, children = _place_in_tree(network.rank, network.size)
            network._connected = [*parent, *(child.start for child in children)]
            network.all_gather_text("")  # connects now: gloo would not notice a death before that
        return network

    def divide(self, span: int) -> None:
        """Prepares for exchanges among each `span` consecutive ranks, and among every `span`th."""

    def exchange(
        self,
        send: Tensor,
        send_sizes: Sequence[int],
        receive: Tensor,
        receive_sizes: Sequence[int],
        among: range | None = None,
    ) -> None:
        """All-to-all along the first dimension, with a size for every rank.

        `among` is one of this rank's parts in a `divide`, and promises that all other sizes are 0.
        """
        outgoing, incoming = send.split(list(send_sizes)), receive.split(list(receive_sizes))
        peers = [(self.rank + turn) % self.size for turn in range(1, self.size)]
        incoming[self.rank].copy_(outgoing[self.rank])
        self._transfer([(p, outgoing[p]) for p in peers], [(p, incoming[p]) for p in peers])

    def exchanged(
        self, lines: NDArray[Number], counts: Ints, incoming: Ints, among: range | None = None
    ) -> NDArray[Number]:
        """The same for an array of the host's, into a new one."""
        received = np.empty((incoming.sum(), *lines.shape[1:]), lines.dtype)
        sent = torch.from_numpy(np.ascontiguousarray(lines))
        self.exchange(sent, counts.tolist(), torch.from_numpy(received), incoming.tolist(), among)
        return received

    def all_reduce(self, tensor: Tensor) -> None:
        if self._group is not None:
            options = dist.AllreduceOptions()
            options.timeout = self._timeout
            with self._talking_to(None):
                self._finish(self._group.allreduce([tensor], options))

    def start_all_reduce(self, own: Tensor, total: Tensor) -> Callable[[], None]:
        """`total` is the sum of all ranks' `own` once the result has been called.

        Others may be started before that. Two ranks swap their tensors, which sends what a ring
        does, but in one round. A round waits for a thread's turn on a busy core.
        """
        if self.size != 2 or not own.is_cpu:
            self.all_reduce(total.copy_(own))
            return lambda: None
        transfers = self._post([(1 - self.rank, own)], [(1 - self.rank, total)])

        def finish() -> None:
            self._await(transfers)
            total.add_(own)

        return finish

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]:
        """Every rank's tensor. They may differ in their first dimension."""
        sizes = self.all_gather_stacked(torch.tensor(len(tensor))).tolist()
        return torch.split(self._joined(tensor.contiguous(), sizes), sizes)

    def all_gather_stacked(self, tensor: Tensor) -> Tensor:
        """Tensors of one shape, along a new first dimension. This takes half as many rounds."""
        return self._joined(tensor.contiguous()[None], [1] * self.size)

    def all_gather_text(self, text: str) -> list[str]:
        encoded = np.frombuffer(bytearray(text.encode(errors="replace")), np.uint8)
        parts = self.all_gather(torch.from_numpy(encoded))
        return [part.numpy().tobytes().decode() for part in parts]

    def test(self, among: range | None = None) -> None:
        """A misconfigured library can return zeros and no error. This also loads its kernels."""
        peers = torch.arange(self.size)
        ranks = torch.tensor(among or range(self.size))
        sizes = torch.zeros_like(peers).index_put_((ranks,), 1 + (ranks + self.rank) % 2)
        marker = -1 << 40
        sent = (marker + self.rank * self.size + peers).repeat_interleave(sizes)
        expected = (marker + peers * self.size + self.rank).repeat_interleave(sizes)
        received, total = torch.zeros_like(sent), torch.tensor([1.0, self.rank % 8])
        self.exchange(sent, sizes.tolist(), received, sizes.tolist(), among)
        self.all_reduce(total)
        for collective, is_right in (
            ("all-to-all", received.equal(expected)),
            ("all-gather", self.all_gather_stacked(torch.tensor(self.rank)).equal(peers)),
            ("all-reduce", total.tolist() == [self.size, int((peers % 8).sum())]),
        ):
            if not is_right:
                raise NetworkError(
                    f"a test of {collective} gave rank {self.rank} wrong values; check the version "
                    "and the network settings of the collectives' library on every machine"
                )

    @contextmanager
    def intact(self) -> Iterator[None]:
        """Raises if a rank is lost, in place of whatever a broken collective's result caused."""
        if self._lost is not None:
            raise self._lost
        try:
            yield
        finally:
            if self._lost is not None:
                raise self._lost

    def close(self) -> None:
        """After an exception, or at exit, this does not wait for the other ranks."""
        if groups.is_unwinding() or self._lost is not None:
            groups.abort(self._owned[::-1])
        elif dist.is_initialized():
            for group in reversed(self._owned):
                dist.destroy_process_group(group)
        self._group, self._owned = None, []

    def _joined(self, own: Tensor, sizes: list[int]) -> Tensor:
        """All ranks' tensors end to end. They go up a binary tree of the ranks, and down again."""
        starts = list(accumulate(sizes, initial=0))
        whole = own.new_empty(starts[-1], *own.shape[1:])
        whole[starts[self.rank] : starts[self.rank + 1]] = own

        def inside(ranks: range) -> Tensor:
            return whole[starts[ranks.start] : starts[ranks.stop]]

        def outside(ranks: range) -> tuple[Tensor, Tensor]:
            return whole[: starts[ranks.start]], whole[starts[ranks.stop] :]

        parent, subtree, children = _place_in_tree(self.rank, self.size)
        self._transfer([], [(child.start, inside(child)) for child in children])
        self._transfer(
            [(peer, inside(subtree)) for peer in parent],
            [(peer, piece) for peer in parent for piece in outside(subtree)],
        )
        self._transfer([(child.start, piece) for child in children for piece in outside(child)], [])
        return whole

    def _transfer(self, sends: _Pieces, receives: _Pieces) -> None:
        """On a slow link this takes the wire's time, where gloo's all-to-all takes twice that."""
        self._await(self._post(sends, receives))

    def _post(self, sends: _Pieces, receives: _Pieces) -> list[tuple[int, dist.Work]]:
        if (group := self._group) is None:
            return []
        transfers = []
        for post, pieces in ((group.recv, receives), (group.send, sends)):
            for peer, piece in pieces:
                if piece.numel():
                    with self._talking_to(peer):
                        transfers.append((peer, post([piece], peer, 0)))
        return transfers

    def _await(self, transfers: Iterable[tuple[int, dist.Work]]) -> None:
        for peer, transfer in transfers:
            with self._talking_to(peer):
                transfer.wait(self._timeout)

    def _finish(self, work: dist.Work) -> None:
        work.wait()

    @contextmanager
    def _talking_to(self, peer: int | None) -> Iterator[None]:
        """Once a collective has failed, the ranks are out of step for good."""
        assert self._group is not None
        if self._lost is not None:
            raise self._lost
        try:
            yield
        except RuntimeError as error:
            if self._lost is None:
                self._hang_up()
                self._lost = explain_failure(self._group, self.backend, peer, error, self._timeout)
            raise self._lost from error

    def _hang_up(self) -> None:
        if self._group is not None and self.backend == "gloo":
            hang_up(self._group, self._connected)


def _place_in_tree(rank: int, size: int) -> tuple[list[int], range, list[range]]:
    """A rank's parent if it has one, the subtree whose first rank it is, and its children's."""
    parent: list[int] = []
    subtree = range(size)
    while True:
        below, half = subtree[1:], len(subtree) // 2
        children = [part for part in (below[:half], below[half:]) if part]
        if subtree.start == rank:
            return parent, subtree, children
        parent, subtree = [subtree.start], next(part for part in children if rank in part)


def _timeout(seconds: float | None) -> timedelta:
    name, given = "timeout", str(seconds)
    if seconds is None:
        name, given = "NESTC_TIMEOUT", os.environ.get("NESTC_TIMEOUT") or str(DEFAULT_TIMEOUT)
    try:
        if float(given) > 0:
            return timedelta(seconds=min(max(float(given), 0.001), _LONGEST_TIMEOUT))
    except ValueError:
        pass
    raise NetworkError(f"{name} must be a positive number of seconds, not `{given}`")
