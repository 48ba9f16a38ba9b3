"""A package's fused kernels, as the runtime calls them on one kind of device."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from nestc_runtime.core.internals import without_function_modes
from nestc_runtime.core.jit import arrays
from nestc_runtime.fused.tiles import Array


class Backend(NamedTuple):
    kernels: Mapping[str, Callable[..., None]]
    on_host: bool

    def array(self, tensor: Tensor) -> Array:
        """Of a tensor that is not in autograd's graph."""
        return arrays(tensor)[0] if self.on_host else tensor

    def for_memory_of(self, tensor: Tensor) -> "Backend":
        """On a virtual device, host kernels may stand in for Triton's."""
        if tensor.is_cpu or not self.on_host:
            return self
        return Backend({name: partial(_stand_in, k) for name, k in self.kernels.items()}, False)


def packed(tensor: Tensor) -> Tensor:
    """Its values as kernels take them. A slice on another boundary would compile one anew."""
    plain = tensor.detach().contiguous()
    return plain.clone() if plain.shape[-1] % 4 == 0 and plain.data_ptr() % 16 else plain


def _stand_in(kernel: Callable[..., None], count: int, *tensors: Tensor) -> None:
    with without_function_modes():
        kernel(count, *arrays(*tensors))
