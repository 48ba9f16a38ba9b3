"""Why a plan is refused: the obligation, the key, the order of events and the mend."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from nestc_runtime.plan import Keys, Operation, Wait, batch_name, format_wait


class Obligation(StrEnum):
    ORDER = "order"
    RACES = "races"
    FRESHNESS = "freshness"
    FROZEN_WINDOW = "frozen-window"
    DEADLOCK = "deadlock"
    SEPARABILITY = "separability"
    YIELD = "yield"


@dataclass(frozen=True)
class Event:
    """An operation at work on one batch."""

    operation: Operation
    batch: int
    does: str

    def __str__(self) -> str:
        return self.operation.at(self.batch)


@dataclass(frozen=True)
class Counterexample:
    obligation: Obligation
    summary: str
    events: tuple[Event, ...]  # in the order in which they run
    help: str
    keys: Keys = Keys()  # the batches that must, and must not, hold the key
    missing_wait: Wait | None = None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    @property
    def key(self) -> str:
        """The key that comes to harm, in words. Empty if the fault is not about one."""
        if not self.keys.used:
            return ""
        unused = f", but not by {_listed(self.keys.unused, 'or')}" if self.keys.unused else ""
        return f"a key used by {_listed(self.keys.used, 'and')}{unused}"

    def _lines(self) -> Iterator[str]:
        yield f"error: {self.summary} [{self.obligation}]"
        if self.key:
            yield f"  {self.key}:"
        width = max((len(str(event)) for event in self.events), default=0)
        for event in self.events:
            line = "" if event.operation.line is None else f"line {event.operation.line:<4}"
            yield f"    {line}{event!s:<{width}}  {event.does}"
        yield f"help: {self.help}"

    def to_json(self) -> dict[str, object]:
        return {
            "obligation": self.obligation,
            "summary": self.summary,
            "key": {"used_by": sorted(self.keys.used), "not_used_by": sorted(self.keys.unused)},
            "order": [
                {
                    "operation": event.operation.name,
                    "batch": event.batch,
                    "line": event.operation.line,
                    "does": event.does,
                }
                for event in self.events
            ],
            "missing_wait": self.missing_wait and format_wait(self.missing_wait),
            "help": self.help,
        }


class Refuted(Exception):
    """A plan does not meet an obligation."""

    def __init__(self, counterexample: Counterexample) -> None:
        super().__init__(counterexample)
        self.counterexample = counterexample

    def to_json(self) -> dict[str, object]:
        return {"proved": False, "counterexample": self.counterexample.to_json()}


def _listed(batches: Iterable[int], conjunction: str) -> str:
    *rest, last = map(batch_name, sorted(batches))
    return f"{', '.join(rest)} {conjunction} {last}" if rest else last
