"""Loads a generated package, and refuses one whose plan is not the one that was proved."""

import hashlib
import json
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module, invalidate_caches, resources
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

from nestc_runtime.batches.snapshots import Snapshot
from nestc_runtime.core.ascend import retry_crashed_lowering
from nestc_runtime.core.importing import import_package
from nestc_runtime.dense.attention_kernels import KernelsByShape
from nestc_runtime.dense.graph import DenseGraph
from nestc_runtime.dense.pick_kernels import KernelsByWidth
from nestc_runtime.devices.base import KernelSet
from nestc_runtime.errors import DeviceError, PlanError
from nestc_runtime.fused.backend import Backend
from nestc_runtime.fused.fusion import FusedPass, under_autocast
from nestc_runtime.model.first_contract import CompactingKernels, Float32Attention
from nestc_runtime.plan import Plan, parse_plan, plan_digest
from nestc_runtime.spec import Spec
from nestc_runtime.tables.kernels import GroupKernels

_imported: dict[str, int] = {}  # by package, a hash of its code when it was last imported
_importing = threading.Lock()


@dataclass(frozen=True)
class LoadedPackage:
    spec: Spec
    plan: Plan
    dense: Callable[[int], DenseGraph]
    host_kernels: Sequence[GroupKernels]
    kernels: Sequence[GroupKernels]  # the device's
    fused: FusedPass | None
    attention: KernelsByShape  # the host has none: it attends in PyTorch
    training_attention: Callable[[torch.device], KernelsByShape]  # at `Spec.precision`
    picks: KernelsByWidth  # the host has none of these either
    digest: str  # the same exactly for packages of one program and plan
    record: Mapping[str, Any] | None  # its program.json, which nestc 0.1.0 did not write
    version: int  # its PACKAGE_VERSION, or 0 for a package from before there were versions
    read: Callable[[object], Snapshot] | None = None  # copies a batch that is not by input name

    @classmethod
    def of(cls, package: ModuleType, kernels: KernelSet) -> Self:
        """Loads this very package, even if its name has since passed to another."""
        if sys.modules.get(package.__name__) is not package:
            package = import_package(Path(package.__path__[0]))
        return cls.named(package.__name__, kernels)

    @classmethod
    def named(cls, package: str, kernels: KernelSet) -> Self:
        forget_if_recompiled(package)
        attention = _attention(package, kernels)
        return cls(
            import_module(f"{package}.spec").SPEC,
            _proved_plan(package),
            import_module(f"{package}.dense").Dense,
            _table_kernels(package, "host"),
            _table_kernels(package, kernels),
            _fused(package, kernels),
            attention,
            getattr(_kernels(package, kernels), "training_attention", lambda _: attention),
            getattr(_kernels(package, kernels), "PICKS", {}),
            _digest(package),
            _record(package),
            _version(package),
        )


def forget_if_recompiled(package: str) -> None:
    """Python keeps a package's modules, even through `importlib.reload` of the package itself.

    They would go with the new plan and the new record of the program, and train the old model.
    """
    sources = (each for each in resources.files(package).iterdir() if each.name.endswith(".py"))
    code = hash(frozenset((each.name, each.read_bytes()) for each in sources))
    with _importing:
        if _imported.setdefault(package, code) != code:
            _imported[package] = code
            invalidate_caches()
            for name in [name for name in list(sys.modules) if name.startswith(f"{package}.")]:
                del sys.modules[name]
                vars(sys.modules[package]).pop(name.removeprefix(f"{package}."), None)


def _record(package: str) -> Mapping[str, Any] | None:
    file = resources.files(package) / "program.json"
    try:
        return json.loads(file.read_bytes()) if file.is_file() else None
    except ValueError as error:
        raise PlanError(f"{file} is damaged ({error}); compile `{package}` again") from error


def _version(package: str) -> int:
    return getattr(import_module(package), "PACKAGE_VERSION", 0)


def _digest(package: str) -> str:
    files = (resources.files(package) / name for name in ("spec.py", "dense.py", "schedule.plan"))
    text = "".join(file.read_text(encoding="utf-8-sig") for file in files)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _proved_plan(package: str) -> Plan:
    folder = resources.files(package)
    mend = "to change a plan, edit a copy and pass it to `nestc compile --plan`"
    try:
        text = (folder / "schedule.plan").read_text(encoding="utf-8-sig")
        proved = json.loads((folder / "proof.json").read_bytes())["plan_sha256"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"the schedule.plan or proof.json of `{package}` is missing or damaged ({error})"
        raise PlanError(f"{cause}; compile it again") from error
    if plan_digest(text) != proved:
        raise PlanError(f"{folder / 'schedule.plan'} does not match its proof; {mend}")
    return parse_plan(text, str(folder / "schedule.plan"))


def _table_kernels(package: str, kernel_set: KernelSet) -> Sequence[GroupKernels]:
    kernels: Sequence[GroupKernels] = _kernels(package, kernel_set).KERNELS
    return kernels if _version(package) else [CompactingKernels(each) for each in kernels]


def _attention(package: str, kernel_set: KernelSet) -> KernelsByShape:
    attention: KernelsByShape = getattr(_kernels(package, kernel_set), "ATTENTION", {})
    if _version(package):
        return attention
    return {shape: Float32Attention(kernels) for shape, kernels in attention.items()}


def _fused(package: str, kernel_set: KernelSet) -> FusedPass | None:
    module = _kernels(package, kernel_set)
    if not hasattr(module, "FUSED"):
        return None
    on_host = kernel_set == "host"
    losses = import_module(f"{package}.fused").losses
    if import_module(f"{package}.spec").SPEC.autocast:
        losses = under_autocast(losses)
    return FusedPass(
        losses, Backend(module.FUSED, on_host), None if on_host else module.warm_up_fused
    )


def _kernels(package: str, kernel_set: KernelSet) -> ModuleType:
    try:
        module = import_module(f"{package}.kernels_{kernel_set}")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise DeviceError(
            "this device runs the Triton kernels, but Triton is not installed\n"
            "help: a CUDA build of torch brings it; an NPU needs triton-ascend"
        ) from error
    if kernel_set == "triton":
        retry_crashed_lowering()
    return module
