"""Tells device memory from the host's, where all of it is really the host's.

A device tensor is one whose storage bears a mark, which results inherit. What a real device would
refuse gets a warning, and what would make the host wait is told to the driver. torch hides the
backward pass from this.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestc_runtime.core.internals import function_modes, without_function_modes
from nestc_runtime.errors import DeviceWarning

LOCATION = torch.device("cpu", 1)  # torch takes it for the CPU, but nothing else is equal to it

_ON_DEVICE, _PINNED = "_nestc_on_device", "_nestc_pinned"
_IGNORED = {"__len__", "__set__", "_has_compatible_shallow_copy_type", "dim", "numel", "size"}
_READS_VALUES = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"),
}
_TAKES_VALUES = {"tensor", "as_tensor", "new_tensor"}
_NO_FLOAT64 = "float64 on the device, which Ascend silently turns into float32"
_INDEXES = {"__getitem__", "__setitem__"}


class Copier(Protocol):
    def wait(self, cause: str) -> None: ...

    def start_copy(self, pinned: Tensor, arriving: Tensor | None) -> None: ...


def report(fault: str) -> None:
    warnings.warn(f"on a real accelerator this would fail: {fault}", DeviceWarning, stacklevel=4)


def require_on_device(kernel: str, arguments: Iterable[object]) -> None:
    if any(tensor.numel() and not is_on_device(tensor) for tensor in tensors_of(arguments)):
        report(f"the kernel `{kernel}` is given a tensor in host memory")


def is_on_device(tensor: Tensor) -> bool:
    return _has(tensor, _ON_DEVICE)


def is_active() -> bool:
    """Whether this thread is doing a virtual device's work."""
    return any(isinstance(mode, SeparateMemory) for mode in function_modes())


class HostKernelsOnDevice:
    """Lets host kernels stand in for Triton's, and holds them to the same rule."""

    def __init__(self, kernels: object) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Callable[..., object]:
        kernel = getattr(self._kernels, name)

        def launch(*arguments: object) -> object:
            with without_function_modes():
                require_on_device(name, arguments)
                return kernel(*arguments)

        return launch


class SeparateMemory(TorchFunctionMode):
    def __init__(self, driver: Copier) -> None:
        super().__init__()
        self._driver = driver

    def __torch_function__(
        self,
        function: Any,
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> object:
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        if name == "__get__":
            return _attribute(function, arguments[0])
        if name in _IGNORED:
            return function(*arguments, **keywords)
        if name == "is_pinned":
            return _has(arguments[0], _PINNED)
        if name == "copy_":
            return self._copy(*arguments, **keywords)
        if name in ("to", "cpu"):
            return self._move(function, arguments, keywords)
        if keywords.pop("pin_memory", False):
            return _marked(function(*arguments, **keywords), _PINNED)
        given = list(tensors_of([*arguments, *keywords.values()]))
        on_device = any(is_on_device(tensor) for tensor in given)
        if on_device:
            self._check(name, given, keywords)
        if keywords.get("device") is not None:
            on_device = torch.device(keywords["device"]) == LOCATION
        if on_device and name in _TAKES_VALUES:
            self._driver.wait(name)
        result = function(*arguments, **keywords)
        if on_device and any(tensor.dtype == torch.float64 for tensor in tensors_of([result])):
            report(f"`{name}` gives {_NO_FLOAT64}")
        is_new = not (given and result is given[0])
        return _marked(result, _ON_DEVICE) if on_device and is_new else result

    def _check(self, name: str, given: Sequence[Tensor], keywords: Mapping[str, object]) -> None:
        """A function is called on at least one device tensor."""
        mixed = any(tensor.dim() and not is_on_device(tensor) for tensor in given)
        if name in ("numpy", "__array__"):
            report("numpy is given a tensor in device memory")
        elif name in _INDEXES and is_on_device(given[0]):
            if mixed or any(index.dtype == torch.bool for index in given[1:]):
                self._driver.wait(name)
        elif mixed:
            report(f"`{name}` is given tensors in both host and device memory")
        elif name in _READS_VALUES or _counts_repeats(name, given, keywords):
            self._driver.wait(name)

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        target.copy_(source)
        to_device = is_on_device(target)
        if to_device == is_on_device(source) or not target.numel():
            return target
        if not (non_blocking and _has(source if to_device else target, _PINNED)):
            self._driver.wait("a copy")
        elif to_device:
            self._driver.start_copy(source, None)
        else:
            self._driver.start_copy(target, target.clone())
            target.fill_(torch.nan if target.is_floating_point() else -1)
        return target

    def _move(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> object:
        tensor, *rest = arguments
        to_device = was_on_device = is_on_device(tensor)
        for place in (*rest, keywords.get("device"), "cpu" if function.__name__ == "cpu" else None):
            if isinstance(place, str | torch.device):
                to_device = torch.device(place) == LOCATION
            elif isinstance(place, Tensor):
                to_device = is_on_device(place)
        result = function(*arguments, **keywords)
        if to_device and result.dtype == torch.float64:
            report(f"`{function.__name__}` gives {_NO_FLOAT64}")
        if to_device != was_on_device:
            self._driver.wait("a copy")
            result = result.clone()
        return _marked(result, _ON_DEVICE) if to_device else result


def tensors_of(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_of(value)


def _attribute(getter: Any, tensor: Tensor) -> object:
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cpu") and is_on_device(tensor):
        return LOCATION if name == "device" else False
    return getter(tensor)


def _counts_repeats(name: str, given: Sequence[Tensor], keywords: Mapping[str, object]) -> bool:
    counted = name == "repeat_interleave" and not given[-1].is_floating_point()
    return counted and keywords.get("output_size") is None


def _holder(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _has(tensor: Tensor, mark: str) -> bool:
    return hasattr(_holder(tensor), mark)


def _marked(result: object, mark: str) -> object:
    for tensor in tensors_of([result]):
        setattr(_holder(tensor), mark, True)
    return result
