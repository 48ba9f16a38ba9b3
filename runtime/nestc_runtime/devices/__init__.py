"""Where a plan runs. A device is its streams, its memory and its choice of kernels."""

import os
import re

from nestc_runtime.devices.accelerator import Accelerator
from nestc_runtime.devices.base import Device, Event, Stream
from nestc_runtime.devices.cpu import CpuDevice
from nestc_runtime.devices.vendors import VENDORS
from nestc_runtime.devices.virtual import VirtualDevice
from nestc_runtime.errors import DeviceError

__all__ = [
    "Accelerator",
    "CpuDevice",
    "Device",
    "Event",
    "Stream",
    "VirtualDevice",
    "device_name",
    "open_device",
]


def device_name(name: str) -> str:
    """What `auto` stands for on this machine. Any other name stays."""
    if name != "auto":
        return name
    return next((vendor.type for vendor in VENDORS.values() if vendor.present), "cpu")


def open_device(name: str, seed: int) -> Device:
    """Only `auto` chooses. A device that is named and absent is an error."""
    name = device_name(name)
    if name == "cpu":
        return CpuDevice()
    if name == "virtual":
        return VirtualDevice(seed)
    named = re.fullmatch(rf"({'|'.join(VENDORS)})(?::([0-9]+))?", name)
    if named is None:
        choices = ", ".join(["cpu", *VENDORS, "virtual"])
        raise DeviceError(f"device {name!r} is not supported; choose {choices} or auto")
    vendor = VENDORS[named[1]]
    driver, location = vendor.open(None if named[2] is None else int(named[2]))
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise DeviceError(
            f"`{name}` needs compiled kernels, but TRITON_INTERPRET=1 has this process interpret "
            "them; unset it, and use the device `virtual`, which sets it, in a process of its own"
        )
    return Accelerator(driver, location, vendor.backend)
