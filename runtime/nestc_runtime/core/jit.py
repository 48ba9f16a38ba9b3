"""Compiles host kernels with numba on first use, and keeps the machine code on disk.

numba's own cache goes by a file's path. Packages are often regenerated, and have many kernels in
common, so this one goes by each kernel's own code.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import llvmlite
import numba
import numpy as np
from numba.extending import is_jitted
from numpy.typing import NDArray

from nestc_runtime.core import internals
from nestc_runtime.core.internals import BaseContext, CompileResult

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
        **internals.reference_counting(allocates),
    )
    if is_jitted(kernel):
        internals.set_cache(kernel, _DiskCache(kernel))
    return cast(Function, kernel)


def _ingredients(value: object, seen: set[int]) -> Iterator[object]:
    """All that decides the machine code of a kernel, or of something that it names."""
    if is_jitted(value):
        kernel: Any = value
        yield sorted(kernel.targetoptions.items())
        value = kernel.py_func
        if id(value) not in seen:
            seen.add(id(value))
            yield from _function(value, seen)
    elif isinstance(value, ModuleType):
        yield value.__name__, getattr(value, "__version__", None) or _source(value.__name__)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif callable(value):  # an intrinsic, whose code may come from anywhere in its module
        yield getattr(value, "__name__", None), _source(value.__module__)
    else:
        yield value


def _function(function: Any, seen: set[int]) -> Iterator[object]:
    yield function.__name__, function.__defaults__
    for cell in function.__closure__ or ():
        yield from _ingredients(cell.cell_contents, seen)
    codes = [function.__code__]
    for code in codes:
        codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        yield code.co_code, code.co_argcount, code.co_names, constants
        for name in code.co_names:
            yield from _ingredients(function.__globals__.get(name), seen)


@functools.cache
def _source(module: str) -> str | None:
    path = getattr(sys.modules.get(module), "__file__", None)
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path else None
    except OSError:  # it is in an archive; a name that no other process has is safe
        return uuid.uuid4().hex


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _checksum(saved: bytes) -> bytes:
    return hashlib.sha256(saved).hexdigest().encode()


class _DiskCache:
    """numba's cache interface, with one file for each kernel, signature and processor.

    There is no index to race for, and a file appears whole, so ranks need no lock. A folder that
    cannot be read or written, or a damaged file, only costs a compilation.
    """

    cache_path = None

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    @functools.cached_property
    def _content(self) -> str:
        """Found just before the first compilation, when all that the kernel names is defined."""
        content = _digest(_source(__name__), *_ingredients(self._kernel, set()))
        # These names become the symbol. It must not depend on a package, and two versions of a
        # kernel must not share it, or the linker would hand out the first for both.
        function = self._kernel.py_func
        function.__module__, function.__qualname__ = __name__, f"{function.__name__}_{content[:16]}"
        return content

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        context.refresh()
        try:
            checksum, _, saved = self._path(signature, context).read_bytes().partition(b"\n")
            if checksum != _checksum(saved):  # damaged machine code would crash, or miscompute
                return None
            return internals.rebuild_compiled(context, *pickle.loads(saved))
        except (OSError, ImportError):
            return None

    def save_overload(self, signature: object, compiled: CompileResult) -> None:
        if compiled.library.has_dynamic_globals:  # it holds addresses of this process
            return
        path = self._path(signature, compiled.target_context)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        saved = internals.numba_dumps(internals.reduce_compiled(compiled))
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                draft.write_bytes(_checksum(saved) + b"\n" + saved)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, signature: object, context: BaseContext) -> Path:
        tools = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
        checks = numba.config.BOUNDSCHECK
        key = _digest(self._content, signature, tools, checks, context.codegen().magic_tuple())
        return cache_folder() / "kernels" / f"{self._kernel.__name__}-{key[:32]}.nbc"
