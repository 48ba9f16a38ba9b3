"""Accelerators made of the virtual device's parts, for looking at what the real ones would do."""

from nestc_runtime.devices import Accelerator
from nestc_runtime.devices.virtual import VirtualDevice
from nestc_runtime.devices.virtual.driver import VirtualDriver
from nestc_runtime.devices.virtual.memory import LOCATION
from nestc_runtime.training.stages import STAGES


class Threaded(Accelerator):
    """Real threads, as on a GPU. `backend` only names the order that its collectives need."""

    kernels = "host"
    bind, recycle = VirtualDevice.bind, VirtualDevice.recycle

    def __init__(self, backend="nccl"):
        super().__init__(VirtualDriver(), LOCATION, backend)


def watch_stages(monkeypatch, watch):
    """Has every stage run inside `with watch(task)`."""

    def watched(stage):
        def run(task, **buffers):
            with watch(task):
                return stage(task, **buffers)

        return run

    for kind, stage in list(STAGES.items()):
        monkeypatch.setitem(STAGES, kind, watched(stage))
