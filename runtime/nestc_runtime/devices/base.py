"""What the executor and the stages need of a device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, Protocol

import torch

Work = Callable[[], None]
Mark = Callable[[], float]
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
    kernels: KernelSet = "host"

    @abstractmethod
    def stream(self, name: str) -> Stream:
        """The stream of that name, made on first use."""

    @abstractmethod
    def close(self) -> None:
        """Ends the streams, which must be idle."""

    def mark(self) -> Mark:
        """Later tells when the current stream got here, in seconds of `time.perf_counter`."""
        now = time.perf_counter()
        return lambda: now

    def empty(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.float32)

    def recycle(self, memory: torch.Tensor) -> None:  # noqa: B027
        """Called when a slot passes to a new batch, which may assume nothing of its contents."""
