"""Errors and warnings that a user can cause and mend. Each stands alone, with no traceback."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def printable(text: str) -> str:
    """The text, with whatever could drive a terminal spelled out, as in `\\x1b`.

    Messages quote users' cells, headers and paths as they are. Whatever prints one calls this.
    """
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


class NestWarning(UserWarning):
    """The work goes on, but probably not as the user meant it to.

    Raise one with `warn`, on any rank and any thread. A command shows each distinct
    message once, on standard error and under `warnings` in its JSON.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class NestError(Exception):
    """The base of every error that nestc's runtime raises on purpose."""

    def __str__(self) -> str:
        return printable(super().__str__())


class BatchError(NestError, ValueError):
    """A batch does not fit the program's inputs."""


class DataError(NestError, ValueError):
    """A data file cannot be read as the program's inputs."""


class NoDataError(DataError):
    """The data's files hold no rows."""


class StateError(NestError, ValueError):
    """Weights or a checkpoint do not fit the model."""


class StorageError(NestError):
    """There is no room for a table, in memory or on disk."""


class ModuleError(NestError):
    """A user's `module(...)` cannot be loaded, or breaks what nestc assumes of it."""


class OptimizerError(NestError, ValueError):
    """A user's `dense_optimizer` does not give an optimizer of the model's dense parameters."""


class DeviceError(NestError):
    """The device that was asked for cannot be used."""


class DeviceWarning(UserWarning):
    """The virtual device has met something that a real one would refuse."""


class NetworkError(NestError):
    """The other ranks cannot be reached: one has ended, or has not answered in time."""


class PackageError(NestError, ImportError):
    """A generated package needs a newer nestc."""


class PlanError(NestError):
    """A plan cannot be read or run."""


class RankError(NestError):
    """The ranks differ in something that they must share."""


class StepError(NestError):
    """A step was abandoned, on every rank, because of a fault on some rank."""


def warn(text: str) -> None:
    warnings.warn(text, NestWarning, stacklevel=2)


@contextmanager
def reporting_os_errors(subject: object, kind: type[NestError] = NestError) -> Iterator[None]:
    """Turns the system's refusal into an error of that kind, which reads "subject: cause"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{subject}: {error.strerror or error}") from error
