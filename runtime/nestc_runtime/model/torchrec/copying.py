"""Copies a model, and checks that the copy's `forward` stays inside the copy."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, update_wrapper
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nestc_runtime.batches.nested import leaves_of
from nestc_runtime.dense.compiling import uncompiled
from nestc_runtime.errors import ModuleError
from nestc_runtime.model.torchrec.tables import refuse_gradient_hooks
from nestc_runtime.model.torchrec.whole_table import tensors_read


def copy_of(model: nn.Module, replaced: dict[int, Any]) -> nn.Module:
    """A deep copy, in which lambdas and hooks that captured a part of the model have its copy."""
    own = {id(x) for x in (*model.modules(), *model.parameters(), *model.buffers())}
    cells: dict[int, tuple[CellType, object]] = {}  # each new cell, and what the old one held

    def rebound(cell: CellType) -> CellType:
        if cell == CellType() or id(cell.cell_contents) not in own:
            return cell
        return cells.setdefault(id(cell), (CellType(), cell.cell_contents))[0]

    for old in _functions_in(vars(part) for part in model.modules()):
        if old.__closure__ and id(old) not in replaced:
            closure = tuple(map(rebound, old.__closure__))
            new = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, closure)
            new.__kwdefaults__ = old.__kwdefaults__
            replaced[id(old)] = update_wrapper(new, old)
    copied = copy.deepcopy(model, replaced)
    for cell, original in cells.values():
        cell.cell_contents = copy.deepcopy(original, replaced)
    return copied


def _functions_in(values: Iterable[object], depth: int = 4) -> Iterator[FunctionType]:
    for value in values if depth else ():
        if isinstance(value, FunctionType):
            yield value
        elif isinstance(value, partial):
            yield from _functions_in([value.func, value.args, value.keywords], depth - 1)
        elif isinstance(value, dict | tuple | list):
            yield from _functions_in(
                value.values() if isinstance(value, dict) else value, depth - 1
            )


class Original:
    """Knows the tensors of the user's own module, without keeping them alive."""

    def __init__(self, model: nn.Module) -> None:
        named = (*model.named_parameters(), *model.named_buffers())
        self._names = WeakIdKeyDictionary({x: name for name, x in named})

    def refuse_use_of(self, tensor: Tensor) -> None:
        if tensor in self._names:
            raise _outside(f"`{self._names[tensor]}` of the module that you passed")


@uncompiled
def checked_call(
    model: nn.Module, batch: object, rows: Sequence[Tensor], original: Original
) -> object:
    """Calls the copy. Raises `ModuleError` if it uses a tensor that training would not reach."""
    with _Watch(original) as watch:
        result = model(batch)
    refuse_gradient_hooks(model)  # which `forward` itself may have registered
    inside = [*model.parameters(), *rows]
    known = {*map(id, inside), *watch.made}
    results = [x for x in leaves_of(result) if isinstance(x, Tensor)]
    for leaf in _trainable_leaves(results, beyond=rows):
        if id(leaf) not in known:
            original.refuse_use_of(leaf)
            raise _outside(f"a trainable tensor of shape {list(leaf.shape)} that is no parameter")
    return result


class _Watch(TorchFunctionMode):
    """Stops an operation on the original before it runs, so that the original stays as it was."""

    def __init__(self, original: Original) -> None:
        super().__init__()
        self._original = original
        self.made: set[int] = set()  # a pass may make leaves of its own, as for a gradient penalty

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for tensor in tensors_read(func, args, kwargs or {}):
            self._original.refuse_use_of(tensor)
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and not any(result is x for x in args):
            self.made.add(id(result))
        return result


def _trainable_leaves(results: Iterable[Tensor], beyond: Iterable[Tensor]) -> Iterator[Tensor]:
    """Walks autograd's graph back from the results, but not past the tensors in `beyond`."""
    seen: set[object] = {None, *(x.grad_fn for x in beyond)}
    nodes: list[Any] = [x.grad_fn for x in results]
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if not node.next_functions and hasattr(node, "variable"):
                yield node.variable


def _outside(what: str) -> ModuleError:
    return ModuleError(
        f"`forward` uses {what}, but nestc trains a copy of the model, and only that\n"
        "help: make it a layer, parameter or buffer of the model, and reach it through `self` in a "
        "method, not through a global variable or a function that captured it; or, if it is not "
        "the model's and should not train, call `requires_grad_(False)` on it"
    )
