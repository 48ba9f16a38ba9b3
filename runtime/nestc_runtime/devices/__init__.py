"""Where a plan runs. A device is its streams, its memory and its choice of kernels."""

from nestc_runtime.devices.base import Device, Event, Stream
from nestc_runtime.devices.cpu import CpuDevice
from nestc_runtime.devices.virtual import VirtualDevice
from nestc_runtime.errors import DeviceError

__all__ = ["CpuDevice", "Device", "Event", "Stream", "VirtualDevice", "open_device"]


def open_device(name: str, seed: int) -> Device:
    match name:
        case "auto" | "cpu":
            return CpuDevice()
        case "virtual":
            return VirtualDevice(seed)
    raise DeviceError(f"device {name!r} is not supported; choose cpu, virtual or auto")
