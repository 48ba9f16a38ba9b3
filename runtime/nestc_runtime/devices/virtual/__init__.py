"""The accelerator's own code, run on the CPU in a way that shows up its faults.

Only what lies under `Accelerator` is replaced: its threads by hostile streams, `torch.cuda` by a
driver that tells device memory from the host's, and Triton's compiler by its interpreter.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor

from nestc_runtime.core.internals import without_innermost_mode
from nestc_runtime.devices.accelerator import Accelerator, AcceleratorStream
from nestc_runtime.devices.base import Given, Kernels, KernelSet, Result
from nestc_runtime.devices.virtual.driver import VirtualDriver
from nestc_runtime.devices.virtual.memory import LOCATION, HostKernelsOnDevice
from nestc_runtime.devices.virtual.streams import HostileStreams, VirtualStream
from nestc_runtime.errors import DeviceError

__all__ = ["VirtualDevice", "VirtualStream"]


class VirtualDevice(Accelerator):
    """Everything runs on the caller's thread, so all ranks must use one seed.

    Otherwise one could block in a collective that another has put off until after the user's own.
    With `kernels="host"` it is far quicker, and checks all but the Triton kernels.
    """

    driver: VirtualDriver

    def __init__(self, seed: int = 0, kernels: KernelSet = "triton") -> None:
        if kernels == "triton":
            _interpret_triton()
        self.kernels = kernels
        super().__init__(VirtualDriver(), LOCATION, "gloo", HostileStreams(seed, self.choose))

    def launching_stream(self, name: str) -> AcceleratorStream:
        """Kernels run as they are launched here, so only separate queues can reorder them."""
        return self.stream(name)

    def recycle(self, memory: Tensor) -> None:
        memory.fill_(math.nan if memory.is_floating_point() else -1)

    def bind(self, kernels: Sequence[Kernels]) -> Sequence[Kernels]:
        if self.kernels == "triton":
            return kernels
        return [cast(Kernels, HostKernelsOnDevice(each)) for each in kernels]

    def compile(self, function: Callable[[Given], Result]) -> Callable[[Given], Result]:
        """The compiler would trace the checks of memory, so compiled code goes without them."""
        compiled = super().compile(function)

        def unchecked(given: Given) -> Result:
            with without_innermost_mode():
                return compiled(given)

        return unchecked

    def choose(self, ready: Sequence[VirtualStream]) -> VirtualStream:
        """Override this to force an order, such as a counterexample's."""
        return ready[0]


def _interpret_triton() -> None:
    from nestc_runtime.devices.virtual.interpreter import switch_on

    try:
        switch_on()
    except ModuleNotFoundError as error:
        raise DeviceError(
            "the device `virtual` runs the Triton kernels, but Triton is not installed\n"
            "help: on Linux, run `pip install triton`, or install nestc with its extra `virtual`"
        ) from error
