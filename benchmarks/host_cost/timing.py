"""The second run, on torch's `meta` device, where the host does all its work and nothing else.

Doing the device's work on the CPU, even off the clock, would empty the caches that the host's own
code runs from, and so slow that down.
"""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.host_cost.counting import Counts, aten
from benchmarks.host_cost.rank import next_answer, stepping
from nestc_runtime.devices import Accelerator
from nestc_runtime.tables import memory

META = torch.device("meta")


def host_ms(package: ModuleType, samples: int, rows: int, counts: Counts, steps: int) -> float:
    """The median step's CPU time, over all threads."""

    def seconds() -> float:
        began = time.process_time()
        step()
        return time.process_time() - began

    kernels = import_module(f"{package.__name__}.kernels_triton")
    settings = kernels.settings_for(torch.device("cpu"))
    with (
        _meta_device(counts),
        mock.patch.object(kernels, "settings_for", lambda _: settings),
        stepping(
            package, Accelerator(_Driver(), META, "gloo"), samples, rows, lambda: None
        ) as step,
    ):
        return 1000 * statistics.median(seconds() for _ in range(steps))


class _Driver:
    """It is its own streams and events, all of which are always done."""

    def stream(self, stream: object) -> Any:
        return nullcontext()

    def query(self) -> bool:
        return True

    def _itself(self, *_: object, **__: object) -> Any:
        return self

    Stream = Event = current_stream = set_device = _itself
    record = record_event = wait_event = synchronize = _itself


@contextmanager
def _meta_device(counts: Counts) -> Iterator[None]:
    """Its operations cost about what a launch does, once torch's slow ones in Python are gone."""
    torch._meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    empty = torch.empty

    def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        return target if target.is_meta else target.copy_(counts.answers[next_answer()])

    def index_select(source: Tensor, dim: int, index: Tensor) -> Tensor:
        return source.new_empty(len(index), *source.shape[1:])

    kernels = dict(_without_native_kernels()) | {
        aten.abs.out: lambda x, out: out.resize_as_(x),
        aten.log_sigmoid_forward.default: lambda x: (torch.empty_like(x), torch.empty_like(x)),
        aten.index_select.default: index_select,
        aten.searchsorted.Tensor: lambda _, sought, **__: torch.empty_like(sought),
        aten.copy_.default: copy,
        aten._local_scalar_dense.default: lambda _: counts.answers[next_answer()],
        aten.nonzero.default: lambda _: counts.answers[next_answer()].to(META),
    }
    with (
        torch.library._scoped_library("aten", "IMPL", "Meta") as library,
        mock.patch.object(
            torch, "empty", lambda *size, pin_memory=False, **others: empty(*size, **others)
        ),
        mock.patch.object(Tensor, "is_pinned", lambda _: True),
        mock.patch.object(memory, "_free_on_device", lambda _: None),
    ):
        with warnings.catch_warnings(action="ignore"):  # that torch's own are overridden
            for operation, kernel in kernels.items():
                library.impl(operation, kernel, allow_override=True)
        yield


def _without_native_kernels() -> Iterator[tuple[Any, Callable[..., object]]]:
    """These operations need their shapes worked out in Python still."""
    keys = "Meta", "CompositeImplicitAutograd", "CompositeExplicitAutograd"
    for table in torch._decomp.global_decomposition_table.values():
        for operation, kernel in table.items():
            if getattr(operation, "namespace", None) == "aten" and not any(
                torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)
                for key in (*keys, "CompositeExplicitAutogradNonFunctional")
            ):
                yield operation, kernel
