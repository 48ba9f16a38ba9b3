"""nestc's Python interface, which docs/api.md lists. The subpackages are the compiler.

A name is imported when it is first used, so that compiling a program imports no torch.
"""

from importlib import import_module

_MODULES = {
    "nestc.importing": "compile",
    "nestc.prover": "Refuted",
    "nestc.torchrec": "from_torchrec",
    "nestc_dsl": "Program ProgramError load parse",
    "nestc_runtime.checkpoints.warm_start": "WarmStart",
    "nestc_runtime.data.hashing": "bucket",
    "nestc_runtime.data.reader": "FileData",
    "nestc_runtime.data.shares": "Share",
    "nestc_runtime.devices": "VirtualDevice",
    "nestc_runtime.errors": """
        BatchError DataError DeviceError DeviceWarning ModuleError NestError NestWarning
        NetworkError NoDataError OptimizerError PackageError PlanError RankError StateError
        StepError StorageError
    """,
    "nestc_runtime.model.sharded": "ShardedModel",
    "nestc_runtime.spec": "Input",
    "nestc_runtime.training.torchrec": "TorchRecTrainer",
    "nestc_runtime.training.trainer": "Batch Step Trainer",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'nestc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
