"""What the executor and the stages need of a device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

from nestc_runtime.core.indexing.backend import IndexBackend
from nestc_runtime.core.indexing.host import HOST

Work = Callable[[], None]
Mark = Callable[[], float]
Given = TypeVar("Given")
Result = TypeVar("Result")
Kernels = TypeVar("Kernels")
KernelSet = Literal["host", "triton"]


class Event(Protocol):
    """A point on a stream."""

    def synchronize(self) -> None:
        """Blocks the caller until the stream has passed it."""


class Stream(Protocol):
    """A queue of work. Each method only adds to the queue."""

    def wait(self, event: Event) -> None: ...

    def run(self, work: Work) -> None:
        """`work` must not raise."""

    def record(self) -> Event: ...


class Device(ABC):
    """The defaults are those of a device that computes in the host's own memory."""

    kernels: KernelSet = "host"
    location = torch.device("cpu")
    indexing: IndexBackend = HOST
    shares_host_memory = True

    @abstractmethod
    def stream(self, name: str) -> Stream:
        """The stream of that name, made on first use."""

    def launching_stream(self, name: str) -> Stream:
        """The same stream, for a run in which the host only launches work and never waits."""
        return self.stream(name)

    @abstractmethod
    def close(self) -> None:
        """Ends the streams, which must be idle."""

    def mark(self) -> Mark:
        """Later tells when the current stream got here, in seconds of `time.perf_counter`."""
        now = time.perf_counter()
        return lambda: now

    def empty(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.float32)

    def upload(self, tensor: Tensor) -> Tensor:
        """A host tensor on the device. If it is pinned, the host does not wait for the copy."""
        return tensor

    def download(self, value: Result) -> Callable[[], Result]:
        """Starts copying the tensors in a value to the host. Calling the result waits for them."""
        return lambda: value

    def receiving(self) -> AbstractContextManager[Callable[[Tensor], Tensor | None]]:
        """Gives a function that copies a loader's tensor straight to the device, if it can.

        On leaving, the loader may refill its tensors.
        """
        return nullcontext(lambda tensor: None)

    def retire(self, value: object) -> None:  # noqa: B027
        """Keeps a value's tensors allocated until the current stream has got this far."""

    def recycle(self, memory: Tensor) -> None:  # noqa: B027
        """Called when a slot passes to a new batch, which may assume nothing of its contents."""

    def bind(self, kernels: Sequence[Kernels]) -> Sequence[Kernels]:
        """A package's kernels, as the stages should call them."""
        return kernels

    def compile(self, function: Callable[[Given], Result]) -> Callable[[Given], Result]:
        """For any batch size, and with no tuning, which would stall every rank in mid-run."""
        return torch.compile(function, dynamic=True, options={"triton.autotune_pointwise": False})

    def blocking(self) -> AbstractContextManager[object]:
        """For work that no plan orders: on leaving, the device has done it."""
        return nullcontext()

    def lead_caller(self, stream: Stream) -> None:  # noqa: B027
        """Puts the collectives issued on that stream before any that the user launches next."""

    def follow_caller(self, stream: Stream) -> None:  # noqa: B027
        """Puts what the user has launched so far before that stream's later work."""
