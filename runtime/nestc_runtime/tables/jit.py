"""Compiles host kernels with numba on first use, and keeps the machine code on disk.

numba's own cache goes by a file's path. A package is often regenerated in a new folder, so this
one goes by content.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, TypeVar, cast, overload

import llvmlite
import numba
import numpy as np
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.extending import is_jitted
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])


@overload
def host_kernel(function: Function, /) -> Function: ...
@overload
def host_kernel(*, allocates: bool) -> Callable[[Function], Function]: ...
def host_kernel(function: Function | None = None, /, *, allocates: bool = True) -> object:
    """Makes a function of numpy arrays run as machine code, without the GIL or bounds checks.

    `allocates=False` leaves out reference counting; such a kernel neither makes nor returns arrays.
    """
    if function is None:
        return functools.partial(_kernel, allocates=allocates)
    return _kernel(function, allocates)


def arrays(*tensors: "Tensor") -> list[NDArray[np.generic]]:
    """The memory of host tensors, as kernels take it. Nothing is copied."""
    return [_as_bits(t.detach() if t.requires_grad else t).numpy() for t in tensors]


def _as_bits(tensor: "Tensor") -> "Tensor":
    """numba has no 16-bit floats, so float16 travels as uint16, and bfloat16 as int16."""
    if tensor.itemsize != 2:
        return tensor
    import torch  # those who hold no tensor need not wait for it

    return tensor.view({torch.float16: torch.uint16, torch.bfloat16: torch.int16}[tensor.dtype])


def cache_folder() -> Path:
    """Where machine code is kept. It may be deleted at any time."""
    if chosen := os.environ.get("NESTC_CACHE"):
        return Path(chosen)
    # Unlike Path's, this expanduser does not raise for a user who has no home.
    default = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or default) / "nestc"


def _kernel(function: Function, allocates: bool) -> Function:
    plain = cast(FunctionType, function)
    kernel = numba.njit(
        plain,
        nogil=True,
        boundscheck=False,
        error_model="numpy",
        fastmath=False,
        no_cfunc_wrapper=True,
        _nrt=allocates,
    )
    if is_jitted(kernel) and not plain.__closure__ and (content := _content(plain)):
        # The name becomes the symbol. Two cached versions of a kernel can meet in one process,
        # and the linker would hand out the first for both.
        plain.__qualname__ += f"_{content[:16]}"
        kernel._cache = _DiskCache(plain.__name__, content)
    return cast(Function, kernel)


def _content(function: FunctionType) -> str | None:
    """A digest of all the text that decides a kernel's code; None if it has no source file."""
    try:
        texts = list(_texts(function.__globals__, seen=set()))
    except (KeyError, OSError):
        return None
    return _digest(function.__qualname__, function.__code__.co_firstlineno, texts)


def _texts(module: Mapping[str, object], seen: set[object]) -> Iterator[object]:
    """A module's name, source and constants, then those of the modules it takes code from."""
    seen.add(module["__name__"])
    yield module["__name__"], Path(str(module["__file__"])).read_bytes()
    for name, value in list(module.items()):
        if name.isupper() and isinstance(value, int | float | np.number):
            yield name, value
        elif _is_compiled_in(value) and value.__module__ not in seen:
            yield from _texts(vars(sys.modules[value.__module__]), seen)


def _is_compiled_in(value: object) -> bool:
    """Whether this is the decorator, another kernel or an intrinsic."""
    from_numba = type(value).__module__.startswith("numba.")
    return value is host_kernel or (from_numba and hasattr(value, "__wrapped__"))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class _DiskCache:
    """numba's cache interface, with one file for each kernel, signature and processor.

    There is no index to race for, and a file appears whole, so ranks need no lock. A folder that
    cannot be read or written only costs a compilation.
    """

    cache_path = None

    def __init__(self, name: str, content: str) -> None:
        self._name = name
        self._content = content

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        context.refresh()
        try:
            saved = pickle.loads(self._path(signature, context).read_bytes())
        except (OSError, EOFError, ImportError, pickle.UnpicklingError):
            return None
        return CompileResult._rebuild(context, *saved)

    def save_overload(self, signature: object, compiled: CompileResult) -> None:
        if compiled.library.has_dynamic_globals:  # it holds addresses of this process
            return
        path = self._path(signature, compiled.target_context)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                draft.write_bytes(dumps(compiled._reduce()))
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, signature: object, context: BaseContext) -> Path:
        tools = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
        checks = numba.config.BOUNDSCHECK
        key = _digest(self._content, signature, tools, checks, context.codegen().magic_tuple())
        return cache_folder() / "kernels" / f"{self._name}-{key[:32]}.nbc"
