"""The part of `torch.cuda` that nestc uses, and the devices that provide it."""

import os
import socket
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol, cast

import torch

from nestc_runtime.core.slurm import adopt_srun_variables
from nestc_runtime.errors import DeviceError


class DeviceEvent(Protocol):
    def record(self, stream: Any, /) -> None: ...

    def elapsed_time(self, later: Any, /) -> float: ...

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class DeviceStream(Protocol):
    def record_event(self) -> DeviceEvent: ...

    def wait_event(self, event: DeviceEvent) -> None: ...

    def synchronize(self) -> None: ...


class Driver(Protocol):
    """`torch.cuda`, `torch.npu`, or the virtual device's stand-in for them."""

    def Stream(self, device: torch.device) -> DeviceStream: ...

    def Event(self, enable_timing: bool) -> DeviceEvent: ...

    def stream(self, stream: DeviceStream) -> AbstractContextManager[object]: ...

    def current_stream(self, device: torch.device) -> DeviceStream: ...

    def set_device(self, device: torch.device) -> None: ...


@dataclass(frozen=True)
class Vendor:
    """All that differs between accelerators."""

    type: str  # as in `torch.device`
    backend: str  # of its collectives
    advice: str  # for a machine without one
    extension: str | None = None  # the module that teaches torch about it
    can_share: bool = False  # whether gloo takes its tensors, so that ranks can share a device

    @property
    def present(self) -> bool:
        """Whether torch already sees one. This imports nothing."""
        return hasattr(torch, self.type) and bool(getattr(torch, self.type).is_available())

    def open(self, index: int | None) -> tuple[Driver, torch.device]:
        """With no index, a machine's ranks take the devices that they see in turn."""
        if self.extension is not None:
            try:
                import_module(self.extension)
            except Exception as error:  # without its toolkit, it fails in many ways
                raise self._absent(f"{self.extension} cannot be imported ({error})") from error
        if not self.present:
            raise self._absent(f"torch {torch.__version__} finds none")
        driver = getattr(torch, self.type)
        count = driver.device_count()
        if index is None:
            adopt_srun_variables()
            index = int(os.environ.get("LOCAL_RANK", driver.current_device()))
            if count == 1 or self.can_share:  # a scheduler may show each rank only its own device
                index %= count
        if index >= count:
            raise DeviceError(
                f"this rank needs {self.type}:{index}, but the machine has only {count}; start one "
                "rank for each device, or choose the device `cpu`"
            )
        return cast(Driver, driver), torch.device(self.type, index)

    def _absent(self, cause: str) -> DeviceError:
        return DeviceError(
            f"device `{self.type}` is not available: {cause}; {self.advice}, "
            "or choose the device `cpu`. `nestc doctor` shows what this machine has"
        )


def identity_of(location: torch.device) -> str:
    """Equal for ranks that share a device. A number will not do, since each may see only its own.

    A device with no UUID is taken to be this rank's alone.
    """
    uuid = None
    if location.type in VENDORS:
        properties = getattr(torch, location.type).get_device_properties(location)
        uuid = getattr(properties, "uuid", None)
    return f"{socket.gethostname()}/{uuid or os.getpid()}"


VENDORS = {
    "cuda": Vendor("cuda", "nccl", "install a CUDA build of torch and a driver", can_share=True),
    "npu": Vendor("npu", "hccl", "install CANN, torch-npu and triton-ascend", "torch_npu"),
}
