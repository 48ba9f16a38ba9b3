"""Turns a fault on any rank into the end of the run on all of them, at the same batch."""

import math
from typing import NoReturn

from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import BatchError, ModuleError, NestError, StepError
from nestc_runtime.training.engine.executor import EndOfRun
from nestc_runtime.training.stages.values import Task

_SAME_ON_EVERY_RANK = {error.__name__: error for error in (BatchError, ModuleError)}


def end_with_fault(task: Task, own: BaseException | None, network: Network) -> NoReturn:
    """A collective, for when all ranks know that one has failed. The user's own exception stays."""
    reports = network.all_gather_text("" if own is None else f"{type(own).__name__}: {own}")
    rank, report = next((rank, report) for rank, report in enumerate(reports) if report)
    kind, _, cause = report.partition(": ")
    where = _where(task, rank, network)
    error: NestError
    if kind in _SAME_ON_EVERY_RANK:
        error = _SAME_ON_EVERY_RANK[kind](f"{where}: {cause}")
        error.__cause__ = own and own.__cause__
    elif own is not None:
        raise EndOfRun(own)
    else:
        error = StepError(f"{where}: {report}")
    raise EndOfRun(error)


def end_with_loss(task: Task, total: float, own: float, network: Network) -> NoReturn:
    """A collective, for a loss that is not finite. If only the sum overflows, no rank is named."""
    reports = network.all_gather_text("" if math.isfinite(own) else str(own))
    rank = next((rank for rank, report in enumerate(reports) if report), None)
    where = _where(task, rank, network)
    raise EndOfRun(StepError(f"{where}: the loss is {total}; no weight was changed"))


def _where(task: Task, rank: int | None, network: Network) -> str:
    return task.name if rank is None or network.size == 1 else f"{task.name}, rank {rank}"
