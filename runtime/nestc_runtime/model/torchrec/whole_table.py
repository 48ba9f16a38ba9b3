"""What the model's copy has in place of a table's weight."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from nestc_runtime.core.internals import without_function_modes
from nestc_runtime.errors import ModuleError
from nestc_runtime.model.torchrec.tables import whole_table_error

_DESCRIBING = frozenset(
    {"device", "is_cpu", "is_cuda", "is_meta", "get_device", "layout", "is_sparse"}
    | {"dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "nbytes"}
    | {"shape", "size", "ndim", "dim", "numel", "__len__", "requires_grad", "is_leaf", "grad"}
    | {"grad_fn", "_backward_hooks", "_post_accumulate_grad_hooks"}
    | {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
)


class WholeTable(nn.Parameter):
    """It is among the model's `parameters()` and tells its shape, type and device, but no value."""

    table: str

    @classmethod
    def like(cls, weight: Tensor, table: str) -> Self:
        made = cls(torch.zeros((), dtype=weight.dtype).expand(weight.shape), weight.requires_grad)
        made.table = table
        return made

    def move(self, move: Callable[[Tensor], Tensor]) -> None:
        with without_function_modes():
            self.data = move(self.new_zeros(())).expand(self.shape)

    def detach(self) -> Self:
        """For `state_dict`, whose values are then as unreadable."""
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.like(self, self.table)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WholeTable({self.table!r})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # `torch.compile` inspects every tensor that it meets, apart from the code that it traces.
        is_inspected = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
        for tensor in () if is_inspected else tensors_read(func, args, kwargs or {}):
            if isinstance(tensor, WholeTable):
                raise ModuleError(
                    whole_table_error("the model reads", tensor.table)
                    + ". For a penalty over `parameters()`, leave the tables out and give `sparse` "
                    "an `l2`, which decays the rows that a batch uses"
                )
        with without_function_modes():
            return func(*args, **kwargs or {})


def tensors_read(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    """The arguments whose values a torch function may use or change."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # of a property
        name = getattr(func.__self__, "__name__", "")
    if name in _DESCRIBING:
        args = args[1:]
    elif name in ("to", "type_as"):
        args = args[:1]
    return _tensors_in([*args, *kwargs.values()])


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)
