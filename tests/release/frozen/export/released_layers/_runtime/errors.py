"""Errors that a user can cause and mend. Each message stands alone, with no traceback."""


class NestError(Exception):
    """The base of every error that nestc's runtime raises on purpose."""


class BatchError(NestError, ValueError):
    """A batch does not fit the program's inputs."""


class DataError(NestError, ValueError):
    """A data file cannot be read as the program's inputs."""


class StateError(NestError, ValueError):
    """Weights or a checkpoint do not fit the model."""


class StorageError(NestError):
    """There is no room for a table, in memory or on disk."""


class ModuleError(NestError):
    """A user's `module(...)` cannot be loaded, or breaks what nestc assumes of it."""


class DeviceError(NestError):
    """The device that was asked for cannot be used."""


class DeviceWarning(UserWarning):
    """The virtual device has met something that a real one would refuse."""


class NetworkError(NestError):
    """The other ranks cannot be reached: one has ended, or has not answered in time."""


class PlanError(NestError):
    """A plan cannot be read or run."""


class RankError(NestError):
    """The ranks differ in something that they must share."""


class StepError(NestError):
    """A step was abandoned, on every rank, because of a fault on some rank."""
