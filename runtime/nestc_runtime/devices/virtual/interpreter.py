"""Triton's interpreter, made to fail where a device might.

As it comes, it lets a kernel reach outside its tensors, believes every claim of alignment, and runs
programs in order, which hides their races. It keeps its state in globals, so launches take turns.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nestc_runtime.core.arrays import Ints, joined
from nestc_runtime.core.internals import without_function_modes
from nestc_runtime.devices.virtual.interpreter_faults import correct_interpreter
from nestc_runtime.devices.virtual.memory import is_active, require_on_device, tensors_of
from nestc_runtime.errors import DeviceError

_turn = threading.RLock()
_watching: list["_Accesses"] = []  # of the launch in progress


class _Accesses:
    """The addresses that one launch's programs read and write."""

    def __init__(self, kernel: str, tensors: Sequence[Tensor]) -> None:
        self._kernel = kernel
        self._spans = [_span(tensor) for tensor in tensors if tensor.numel()]
        self._seen: dict[str, list[tuple[Ints, int]]] = {"reads": [], "writes": []}
        self._programs: dict[object, int] = {}
        self.fault: DeviceError | None = None
        self.called_modules: set[int] = set()  # by the id of their globals

    def note(self, does: str, program: object, addresses: Ints) -> None:
        inside = np.zeros(len(addresses), bool)
        for first, stop in self._spans:
            inside |= (first <= addresses) & (addresses < stop)
        if not inside.all():
            self._fail(f"{does} outside its tensors")
        distinct = np.unique(addresses)
        if does == "writes" and len(distinct) < len(addresses):
            self._fail("writes one address from two lanes at once")
        self._seen[does].append((distinct, self._programs.setdefault(program, len(self._programs))))

    def check_multiples(self, values: Ints, of: int) -> None:
        """`tl.multiple_of` speaks of the first of each run of consecutive values."""
        if (values[np.diff(values, prepend=values[:1]) != 1] % of).any():
            self._fail(f"wrongly claims that its offsets are multiples of {of}")

    def check_races(self) -> None:
        """No address that one program writes may be touched by another."""
        written, writers = self._all("writes")
        if len(self._programs) < 2 or not len(written):
            return
        order = written.argsort()
        written, writers = written[order], writers[order]
        for does in self._seen:
            addresses, programs = self._all(does)
            nearest = written.searchsorted(addresses).clip(max=len(written) - 1)
            if ((written[nearest] == addresses) & (writers[nearest] != programs)).any():
                self._fail(f"has a race: one program {does} an address that another writes")

    def _all(self, does: str) -> tuple[Ints, Ints]:
        seen = self._seen[does]
        programs = joined(np.full(len(addresses), program) for addresses, program in seen)
        return joined(addresses for addresses, _ in seen), programs

    def _fail(self, does: str) -> None:
        self.fault = DeviceError(f"the kernel `{self._kernel}` {does}")
        raise self.fault


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def switch_on() -> None:
    """For the rest of this process, kernels that are defined are interpreted."""
    os.environ["TRITON_INTERPRET"] = "1"
    with _turn:
        _install()


@functools.cache
def _install() -> None:
    from triton.runtime import interpreter, jit

    correct_interpreter()
    launcher, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    launcher.__call__ = _checked_launch(launcher.__call__)
    builder.create_masked_load = _watched(builder.create_masked_load, "reads", mask_at=0)
    builder.create_masked_store = _watched(builder.create_masked_store, "writes", mask_at=1)
    interpreter.TensorHandle.set_attr = _checked_claim(interpreter.TensorHandle.set_attr)
    # It would work out whether each integer sum overflows, and then ignore the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    function = interpreter.InterpretedFunction
    function.__call__ = _patching_once(function.__call__)
    # torch may have imported Triton already, and with it `tl.sum` and the like, to be compiled.
    interpreted = functools.cache(function)
    jit.JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)


def _checked_launch(launch: Callable[..., None]) -> Callable[..., None]:
    def checked(launcher: Any, *arguments: object, **keywords: object) -> None:
        is_marked = is_active()  # not in a backward pass, whose tensors bear no marks
        with _turn, without_function_modes():
            name, tensors = launcher.fn.__name__, list(tensors_of([*arguments, *keywords.values()]))
            if is_marked:
                require_on_device(name, tensors)
            _watching.append(accesses := _Accesses(name, tensors))
            try:
                launch(launcher, *arguments, **keywords)
            except Exception as error:  # the interpreter wraps ours, once for each call level
                raise accesses.fault or error from None
            finally:
                _watching.pop()
        return accesses.check_races()

    return checked


def _patching_once(call: Callable[..., object]) -> Callable[..., object]:
    """Triton patches its language at every call within a kernel, though a patch lasts a launch."""

    def called(function: Any, *arguments: object, **keywords: object) -> object:
        modules = _watching[-1].called_modules if _watching else set()
        if (module := id(function.fn.__globals__)) in modules:
            return function.rewrite()(*arguments, **keywords)
        modules.add(module)
        return call(function, *arguments, **keywords)

    return called


def _checked_claim(claim: Callable[..., None]) -> Callable[..., None]:
    def checked(handle: Any, name: str, value: Any) -> None:
        for accesses in _watching if name == "tt.divisibility" else ():
            accesses.check_multiples(handle.data.ravel(), of=value[-1])
        claim(handle, name, value)

    return checked


def _watched(access: Callable[..., object], does: str, mask_at: int) -> Callable[..., object]:
    def watched(builder: Any, pointers: Any, *rest: Any, **keywords: object) -> object:
        for accesses in _watching:
            live = np.broadcast_to(rest[mask_at].data.astype(bool), pointers.data.shape)
            accesses.note(does, builder.grid_idx, pointers.data[live].astype(np.int64))
        return access(builder, pointers, *rest, **keywords)

    return watched
