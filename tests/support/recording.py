"""Records what a virtual device is asked to launch: torch's operations and Triton's kernels."""

from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from nestc_runtime.devices.virtual import interpreter
from nestc_runtime.plan import Kind
from tests.support.devices import watch_stages

NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_LAUNCH |= {"_unsafe_view", "scalar_tensor"}


class Launch(NamedTuple):
    name: str
    operation: object  # torch's, or None for a Triton kernel
    arguments: tuple
    options: dict


class Recorder(TorchDispatchMode):
    """Sees backward passes too. With `run_kernels=False`, a package's kernels give zeros."""

    def __init__(self, monkeypatch, run_kernels=True):
        from triton.runtime.interpreter import GridExecutor

        super().__init__()
        interpreter.switch_on()
        self._run_kernels = run_kernels
        self.launches, self._depth, launch = [], 0, GridExecutor.__call__

        def recorded(executor, *arguments, **options):
            if self._depth:
                self.launches.append(Launch(executor.fn.__name__, None, arguments, options))
            if run_kernels or not executor.fn.__module__.endswith("kernels_triton"):
                with _disable_current_modes():
                    launch(executor, *arguments, **options)

        monkeypatch.setattr(GridExecutor, "__call__", recorded)

    @contextmanager
    def recording(self):
        self._depth += 1
        try:
            with self:
                yield
        finally:
            self._depth -= 1

    def watch_dense_passes(self, monkeypatch):
        def watch(task):
            return self.recording() if task.operation.kind == Kind.DENSE else nullcontext()

        watch_stages(monkeypatch, watch)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, result = operation.overloadpacket.__name__, operation(*arguments, **options or {})
        if "empty" in name and not self._run_kernels:
            result.zero_()
        writes_nothing = torch.is_tensor(result) and not result.numel()
        if not (operation.is_view or name in NO_LAUNCH or writes_nothing):
            self.launches.append(Launch(name, operation, arguments, options or {}))
        return result
