"""Turns a fault on any rank into one error on all of them, at the same batch."""

import math
from dataclasses import dataclass

from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import BatchError, ModuleError, NestError, StepError

_SAME_ON_EVERY_RANK = {error.__name__: error for error in (BatchError, ModuleError)}


@dataclass
class FailedStep(Exception):
    """A verdict that the host has heard. The ranks find its cause once the run has drained."""

    name: str
    step: int
    loss: float
    own_loss: float
    own_failure: BaseException | None

    def explained(self, network: Network) -> BaseException:
        """A collective. If only the sum of the ranks' losses overflows, no rank is named."""
        if error := agreed_error(self.name, self.own_failure, network):
            return error
        reports = network.all_gather_text("" if math.isfinite(self.own_loss) else "not finite")
        rank = next((rank for rank, report in enumerate(reports) if report), None)
        where = _where(self.name, rank, network)
        return StepError(f"{where}: the loss is {self.loss}; no weight was changed")


def agreed_error(name: str, own: BaseException | None, network: Network) -> BaseException | None:
    """A collective: the first rank's failure, if any has one. The user's own exception stays."""
    reports = network.all_gather_text("" if own is None else f"{type(own).__name__}: {own}")
    if not any(reports):
        return None
    rank, report = next((rank, report) for rank, report in enumerate(reports) if report)
    kind, _, cause = report.partition(": ")
    where = _where(name, rank, network)
    if kind not in _SAME_ON_EVERY_RANK:
        return own or StepError(f"{where}: {report}")
    error: NestError = _SAME_ON_EVERY_RANK[kind](f"{where}: {cause}")
    error.__cause__ = own and own.__cause__
    return error


def _where(name: str, rank: int | None, network: Network) -> str:
    return name if rank is None or network.size == 1 else f"{name}, rank {rank}"
