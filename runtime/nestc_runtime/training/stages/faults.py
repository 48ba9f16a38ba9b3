"""Turns a fault on any rank into one error on all of them, at the same batch."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass

from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import BatchError, ModuleError, NestError, StepError
from nestc_runtime.training.stages.values import Culprits, Totals

_MOST_NAMED = 6
_SAME_ON_EVERY_RANK = {error.__name__: error for error in (BatchError, ModuleError)}


@dataclass
class FailedStep(Exception):
    """A verdict that the host has heard. The ranks find its cause once the run has drained."""

    name: str
    step: int
    totals: Totals

    @property
    def has_finite_loss(self) -> bool:
        return math.isfinite(self.totals.verdict().loss)

    def of_the_loss(self, network: Network) -> BaseException:
        """A collective. If only the sum of the ranks' losses overflows, no rank is named."""
        if error := agreed_error(self.name, self.totals.own.failure, network):
            return error
        verdict = self.totals.verdict()
        reports = network.all_gather_text("" if math.isfinite(verdict.own_loss) else "not finite")
        rank = next((rank for rank, report in enumerate(reports) if report), None)
        where = _where(self.name, rank, network)
        return StepError(f"{where}: the loss is {float(verdict.loss)}; no weight was changed")

    def of_the_weights(
        self, own: Culprits, suspects: Iterable[str], network: Network
    ) -> StepError | None:
        """A collective: what all ranks' rehearsals have found, if anything.

        The `suspects` are named if a gradient was not finite, but was so in no rehearsal.
        """
        told = network.all_gather_text(json.dumps([[*own.gradients], [*own.updates]]))
        reports = [json.loads(text) for text in told]
        gradients, updates = ({x for report in reports for x in report[n]} for n in range(2))
        if gradients:
            cause = f"the gradient of {_listed(gradients, 'and')} is not finite"
        elif updates:
            cause = f"the update would overflow {_listed(updates, 'and')}, or its optimizer's state"
        elif not self.totals.verdict().is_finite:
            cause = f"the gradient of {_listed(suspects, 'or')} is not finite"
        else:
            return None
        return StepError(f"{self.name}: {cause}; no weight was changed")


def _listed(names: Iterable[str], conjunction: str) -> str:
    """Tables come first, so that many dense weights never hide one."""
    shown = sorted(names, key=lambda name: (name.startswith("`"), name)) or ["a weight"]
    if len(shown) > _MOST_NAMED:
        shown[_MOST_NAMED:] = [f"{len(shown) - _MOST_NAMED} more"]
    *others, last = shown
    return f"{', '.join(others)} {conjunction} {last}" if others else last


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
