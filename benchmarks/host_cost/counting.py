"""The first run: device memory is the host's, and host kernels compute what Triton's would."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.host_cost.rank import BATCHES, PLACE, next_answer, stepping
from nestc_runtime.core.indexing.host import HOST
from nestc_runtime.core.internals import without_function_modes
from nestc_runtime.core.jit import arrays
from nestc_runtime.devices import Accelerator
from nestc_runtime.devices.virtual.driver import VirtualDriver
from nestc_runtime.devices.virtual.memory import LOCATION, SeparateMemory, is_on_device, tensors_of

aten = torch.ops.aten
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "promote_types")
# The lists that each table kernel adds up, by their place among its arguments.
_LISTS = {"gather_sums": 1, "pool": 1, "reduce": 1, "squared_norms": 1, "update": 3}


@dataclass
class Counts:
    """Over `BATCHES` steady steps."""

    launches: Counter[str] = field(default_factory=Counter)  # by stage
    waits: int = 0
    longest_loop: int = 0
    answers: dict[object, Any] = field(default_factory=dict)  # by `next_answer`

    def launch(self) -> None:
        self.launches[PLACE.stage] += 1


def count(package: ModuleType, samples: int, rows: int) -> Counts:
    counts = Counts()
    device = Accelerator(_Driver(counts), LOCATION, "gloo")
    device.indexing.run = _paired(device.indexing.run, HOST.run)
    with (
        _with_host_results(package, counts),
        stepping(package, device, samples, rows, counts.launch) as step,
    ):
        counts.launches.clear()
        counts.waits = 0
        for _ in range(BATCHES):
            step()
        return replace(counts, launches=counts.launches.copy())  # closing launches more


class _Operations(TorchDispatchMode):
    """Sees each of torch's operations inside one call, which may be a whole backward pass."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not (operation.is_view or operation.__name__.startswith(_NO_KERNEL)):
            self._counts.launch()
        if operation in (aten._local_scalar_dense.default, aten.nonzero.default):
            self._counts.answers[next_answer()] = result
        return result


class _Driver(VirtualDriver):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.memory = counts, _CountingMemory

    def wait(self, cause: str, event: Any = None) -> None:
        super().wait(cause, event)
        self.counts.waits += len(self.take_waits()) * (PLACE.stage != "read")  # not for an upload


class _CountingMemory(SeparateMemory):
    _driver: _Driver

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if not any(map(is_on_device, tensors_of(arguments))):
            result = super().__torch_function__(function, types, arguments, keywords)
            is_new = isinstance(result, Tensor) and is_on_device(result)
            if is_new and not function.__name__.startswith(_NO_KERNEL):
                self._driver.counts.launch()
            return result
        with _Operations(self._driver.counts):
            return super().__torch_function__(function, types, arguments, keywords)

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        """It is one launch, however the virtual device imitates it."""
        self._driver.counts.launch()
        with torch._C._DisableTorchDispatch():
            if not is_on_device(target):
                self._driver.counts.answers[next_answer()] = source.clone()
            return super()._copy(target, source, non_blocking)


def _paired(launch: Callable[..., object], compute: Callable[..., object]) -> Any:
    def both(*arguments: object) -> None:
        launch(*arguments)
        with without_function_modes(), torch._C._DisableTorchDispatch():
            compute(*arguments)

    return both


def _with_host_results(package: ModuleType, counts: Counts) -> Any:
    """Pairs each of a package's Triton kernels with the host's."""
    on_device, on_host = (
        import_module(f"{package.__name__}.kernels_{x}") for x in ("triton", "host")
    )

    def table_kernel(name: str, launching: Any, computing: object) -> object:
        def compute(*arguments: Any) -> None:
            getattr(computing, name)(*arguments)
            if name in _LISTS:
                starts, index = arguments[_LISTS[name]].starts, arguments[1:2] * (name == "update")
                longest = on_device.longest_loop(launching.tile, starts, *index)
                counts.longest_loop = max(counts.longest_loop, longest)

        return _paired(getattr(launching, name), compute)

    def fused_kernel(name: str) -> object:
        compute = on_host.FUSED[name]
        return _paired(on_device.FUSED[name], lambda rows, *given: compute(rows, *arrays(*given)))

    tables = [
        SimpleNamespace(**{name: table_kernel(name, *pair) for name in (*_LISTS, "copy", "gather")})
        for pair in zip(on_device.KERNELS, on_host.KERNELS, strict=True)
    ]
    fused = {name: fused_kernel(name) for name in on_device.FUSED}
    return mock.patch.multiple(on_device, KERNELS=tables, FUSED=fused, warm_up_fused=None)
