"""Every private name of torch, numba and Triton that nestc uses, for an upgrade may move it.

Import them from this module as usual. Each is looked up when it is first asked for, so that an
export needs no numba, and code that only reads data does not wait for torch.
"""

import pkgutil
import sys
from typing import Any

NAMES = {
    "AllgatherOptions": "torch:_C._distributed_c10d.AllgatherOptions",
    "BatchNormBase": "torch.nn.modules.batchnorm:_BatchNorm",
    "DropoutBase": "torch.nn.modules.dropout:_DropoutNd",
    "abort_process_group": "torch.distributed.distributed_c10d:_abort_process_group",
    "assert_async": "torch:_assert_async",
    "check_sizes": "torch:_check",
    "count_dispatch_modes": "torch:_C._len_torch_dispatch_stack",
    "count_function_modes": "torch:_C._len_torch_function_stack",
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "disable_dynamo": "torch._compile:_disable_dynamo",
    "foreach_add_": "torch:_foreach_add_",
    "foreach_copy_": "torch:_foreach_copy_",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "is_any_autocast_enabled": "torch:_C._is_any_autocast_enabled",
    "set_group_timeout": "torch.distributed.distributed_c10d:_set_pg_timeout",
    "store_of_group": "torch.distributed.distributed_c10d:_get_process_group_store",
    "torch_library": "torch:_C.__file__",
    "without_function_modes": "torch:_C.DisableTorchFunction",
    "without_innermost_mode": "torch.overrides:_pop_mode_temporarily",
    "BaseContext": "numba.core.base:BaseContext",
    "CompileResult": "numba.core.compiler:CompileResult",
    "Signature": "numba.core.typing:Signature",
    "Context": "numba.core.typing:Context",
    "cgutils": "numba.core.cgutils",
    "numba_dumps": "numba.core.serialize:dumps",
    "rebuild_compiled": "numba.core.compiler:CompileResult._rebuild",
    "reduce_compiled": "numba.core.compiler:CompileResult._reduce",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, pkgutil.resolve_name(NAMES[name]))


def all_gather_into(group: Any, whole: object, own: object, options: object) -> Any:
    """What `dist.all_gather_into_tensor` launches, but also on a group that torch did not make."""
    return group._allgather_base(whole, own, options)


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: Any) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_profiling() -> bool:
    """Whether torch's profiler is recording. Torch must have been imported."""
    return bool(sys.modules["torch.autograd.profiler"]._is_profiler_enabled)


def version_of(tensor: Any) -> int:
    """How often the tensor, or one that shares its memory as a view, has been changed in place."""
    return int(tensor._version)


def wrap_tensor_patching(interpreter: Any, wrap: Any) -> None:
    """Wraps the function by which Triton's interpreter gives its tensors their Python methods."""
    interpreter._patch_lang_tensor = wrap(interpreter._patch_lang_tensor)


def reference_counting(enabled: bool) -> dict[str, bool]:
    """Options for `numba.njit`. Without it a kernel cannot allocate, and is cheaper to call."""
    return {"_nrt": enabled}


def set_cache(kernel: Any, cache: object) -> None:
    """Makes a numba kernel ask `cache` for machine code before it compiles."""
    kernel._cache = cache
