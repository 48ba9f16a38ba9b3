"""nestc's own process group, so that a user's collectives never meet its own."""

import atexit
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from nestc_runtime.core.arrays import Ints
from nestc_runtime.devices import Accelerator, Device
from nestc_runtime.distributed.lost_ranks import explain_loss
from nestc_runtime.distributed.rendezvous import start_default_group
from nestc_runtime.errors import NetworkError

DEFAULT_TIMEOUT = 1800.0  # seconds; one rank may spend long in the user's loop while others wait
_LONGEST_TIMEOUT = 1e6  # gloo's deadlines overflow not far beyond

Number = TypeVar("Number", bound=np.generic)


class Network:
    """Every method is a collective. Alone, a rank needs no process group."""

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        owned: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._group, self._owned = group, owned
        self._timeout = _timeout(timeout)
        self._lost: NetworkError | None = None
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    @staticmethod
    def join(
        device: Device | None = None,
        timeout: float | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> "Network":
        """Joins that group, or the user's ranks, or torchrun's, or else runs alone.

        With no device, it is over gloo. `timeout` is in seconds, by default NESTC_TIMEOUT's.
        """
        owned, accelerator = group is None, device if isinstance(device, Accelerator) else None
        if group is None:
            group = _new_group(accelerator, _timeout(timeout))
        if accelerator is None or group is None:
            return Network(group, owned, timeout)
        network = DeviceNetwork(accelerator, group, owned, timeout)
        network.test()
        return network

    def exchange(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> None:
        """All-to-all along the first dimension."""
        self._swap(send.split(list(send_sizes)), receive.split(list(receive_sizes)))

    def exchanged(self, lines: NDArray[Number], counts: Ints, incoming: Ints) -> NDArray[Number]:
        """The same for an array of the host's, into a new one."""
        received = np.empty((incoming.sum(), *lines.shape[1:]), lines.dtype)
        sent = torch.from_numpy(np.ascontiguousarray(lines))
        self.exchange(sent, counts.tolist(), torch.from_numpy(received), incoming.tolist())
        return received

    def all_reduce(self, tensor: Tensor) -> None:
        if self._group is not None:
            options = dist.AllreduceOptions()
            options.timeout = self._timeout
            with self._talking_to(None):
                self._group.allreduce([tensor], options).wait()

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]:
        """Every rank's tensor. They may differ in their first dimension."""
        counts = torch.empty(self.size, dtype=torch.int64)
        self._share(torch.tensor([len(tensor)]), counts, [1] * self.size)
        sizes = counts.tolist()
        gathered = tensor.new_empty(sum(sizes), *tensor.shape[1:])
        self._share(tensor.contiguous(), gathered, sizes)
        return torch.split(gathered, list(sizes))

    def all_gather_text(self, text: str) -> list[str]:
        encoded = torch.tensor(list(text.encode(errors="replace")), dtype=torch.uint8)
        return [bytes(part.tolist()).decode() for part in self.all_gather(encoded)]

    def test(self) -> None:
        """A misconfigured library can return zeros and no error. This also loads its kernels."""
        peers = torch.arange(self.size)
        sizes = 1 + (peers + self.rank) % 2
        marker = -1 << 40
        sent = (marker + self.rank * self.size + peers).repeat_interleave(sizes)
        expected = (marker + peers * self.size + self.rank).repeat_interleave(sizes)
        received, total = torch.zeros_like(sent), torch.tensor([1.0, self.rank % 8])
        self.exchange(sent, sizes.tolist(), received, sizes.tolist())
        self.all_reduce(total)
        for collective, is_right in (
            ("all-to-all", received.equal(expected)),
            ("all-reduce", total.tolist() == [self.size, int((peers % 8).sum())]),
        ):
            if not is_right:
                raise NetworkError(
                    f"a test of {collective} gave rank {self.rank} wrong values; check the version "
                    "and the network settings of the collectives' library on every machine"
                )

    def close(self) -> None:
        if self._owned and self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def _share(self, tensor: Tensor, gathered: Tensor, sizes: list[int]) -> None:
        self._swap([tensor] * self.size, gathered.split(sizes))

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """On a slow link this takes the wire's time, where gloo's all-to-all takes twice that."""
        transfers = []
        if (group := self._group) is not None:
            peers = [(self.rank + turn) % self.size for turn in range(1, self.size)]
            for post, pieces in ((group.recv, incoming), (group.send, outgoing)):
                for peer in (peer for peer in peers if pieces[peer].numel()):
                    with self._talking_to(peer):
                        transfers.append((peer, post([pieces[peer]], peer, 0)))
        incoming[self.rank].copy_(outgoing[self.rank])
        for peer, transfer in transfers:
            with self._talking_to(peer):
                transfer.wait(self._timeout)

    @contextmanager
    def _talking_to(self, peer: int | None) -> Iterator[None]:
        """Once a collective has failed, the ranks are out of step for good."""
        assert self._group is not None
        if self._lost is not None:
            raise self._lost
        try:
            yield
        except RuntimeError as error:
            self._lost = explain_loss(self._group, peer, error, self._timeout)
            raise self._lost from error


class DeviceNetwork(Network):
    """One communicator, whose collectives the current stream waits for, and the host does not.

    Tensors of the host go by way of the device, and those the host does wait for.
    """

    def __init__(
        self, device: Accelerator, group: dist.ProcessGroup, owned: bool, timeout: float | None
    ) -> None:
        super().__init__(group, owned, timeout)
        self._device = device

    def exchange(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> None:
        assert self._group is not None
        if send.is_cpu:
            with self._device.blocking():
                arrived = torch.empty_like(receive, device=self._device.location)
                self._all_to_all(send.to(self._device.location), send_sizes, arrived, receive_sizes)
                receive.copy_(arrived)
        else:
            self._all_to_all(send, send_sizes, receive, receive_sizes)

    def all_reduce(self, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            super().all_reduce(tensor)
        elif tensor.dtype == torch.float32:
            with self._device.blocking():
                super().all_reduce(summed := tensor.to(self._device.location))
                tensor.copy_(summed)
        else:  # Ascend has no float64
            tensor.copy_(torch.stack([*self.all_gather(tensor[None])]).sum(0)[0])

    def _share(self, tensor: Tensor, gathered: Tensor, sizes: list[int]) -> None:
        self.exchange(torch.cat([tensor] * self.size), [len(tensor)] * self.size, gathered, sizes)

    def _all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> None:
        """Values travel as float32 where their bits allow: HCCL promises no other type."""
        assert self._group is not None
        carrier = torch.uint8 if send.itemsize % 4 else torch.float32
        each = math.prod(send.shape[1:]) * send.itemsize // carrier.itemsize
        receive, send = (tensor.view(-1, 1).view(carrier).view(-1) for tensor in (receive, send))
        incoming, outgoing = ([n * each for n in sizes] for sizes in (receive_sizes, send_sizes))
        options = dist.AllToAllOptions()
        options.timeout = self._timeout
        with self._talking_to(None):
            self._group.alltoall_base(receive, send, incoming, outgoing, options).wait()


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


def _new_group(device: Accelerator | None, timeout: timedelta) -> dist.ProcessGroup | None:
    backend = for_user = device.backend if device else "gloo"
    if device and backend != "gloo":  # the user's own collectives may be on either kind of tensor
        for_user = f"cpu:gloo,{device.location.type}:{backend}"
    try:
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            start_default_group(for_user, timeout)
            atexit.register(_leave_default_group)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return None
        with _starting_patient_threads() if backend == "gloo" else nullcontext():
            group: dist.ProcessGroup = dist.new_group(backend=backend, timeout=timeout)
    except (RuntimeError, ValueError) as error:
        raise NetworkError(f"cannot join the other ranks over {backend}: {error}") from error
    return group


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads started here inherit Linux's batch policy, and so preempt none when they wake.

    gloo's reading thread spins while a sender holds the socket's lock. If it has just taken that
    sender's core, it spins for a whole time slice.
    """
    with ExitStack() as restoring:
        with suppress(AttributeError, OSError):  # not Linux, or a sandbox
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restoring.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _leave_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
