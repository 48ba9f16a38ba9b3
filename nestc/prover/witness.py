"""Shows what a race does to a row, by following one key through the order that the race allows.

This only explains a refusal. No verdict depends on it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nestc.prover.claims import TABLE, Place, place_name, row_operations, source_and_target
from nestc.prover.conflicts import Conflict
from nestc.prover.counterexample import Event
from nestc.prover.order import IssueOrder, RunOrder
from nestc_runtime.plan import Buffer, Keys, Kind, Operation, Plan, batch_name

ROW_BUFFERS = (Buffer.TABLE, Buffer.CACHE, Buffer.RESIDENT)


class Witness(NamedTuple):
    summary: str
    events: tuple[Event, ...]
    keys: Keys


class _Job(NamedTuple):
    operation: Operation
    batch: int


@dataclass(frozen=True)
class _Row:
    """What one place holds for the key."""

    updates: frozenset[int] | None  # the batches; None where nothing has put the row
    carriers: tuple[_Job, ...] = ()  # the copies that brought it here


def follow_row(conflict: Conflict, plan: Plan, run: RunOrder) -> Witness | None:
    """None if the race is not over a row, or spoils none when each operation runs whole."""
    if conflict.buffer not in ROW_BUFFERS or conflict.reuses_slot:
        return None
    used, in_place = conflict.keys.used, conflict.buffer is Buffer.RESIDENT
    early = _Job(conflict.second.operation, 0)
    late = _Job(conflict.first.operation, -conflict.behind)
    jobs = _overtaken(list(_jobs(plan, used, in_place)), early, late, run)
    trace = _Trace(used, plan.staleness, in_place)
    for summary, guilty in trace.harms(jobs):
        events = (trace.events[job] for job in jobs if job in {early, late, *guilty})
        between = frozenset(range(min(used), max(used))) - used
        return Witness(summary, tuple(events), conflict.keys & Keys(unused=between))
    return None


def _jobs(plan: Plan, used: frozenset[int], in_place: bool) -> Iterator[_Job]:
    """All that is done to a key which only those batches use, in the order of issue."""
    issue = IssueOrder(plan)
    jobs = (_Job(operation, batch) for operation in row_operations(plan) for batch in used)
    for job in sorted(jobs, key=lambda job: issue.time(*job)):
        keys = job.operation.keys.shifted(job.batch)
        skipped = in_place and job.operation.kind.copies_rows
        if keys.used <= used and keys.unused.isdisjoint(used) and not skipped:
            yield job


def _overtaken(jobs: list[_Job], early: _Job, late: _Job, run: RunOrder) -> list[_Job]:
    """Puts `late`, and all that must follow it, after `early`."""

    def is_held(job: _Job) -> bool:
        distance = (job.batch - job.operation.lead) - (late.batch - late.operation.lead)
        return run.precedes(late.operation, job.operation, distance)

    end = jobs.index(early) + 1
    return sorted(jobs[:end], key=is_held) + jobs[end:]


class _Trace:
    def __init__(self, used: frozenset[int], staleness: int, in_place: bool) -> None:
        self.events: dict[_Job, Event] = {}
        self._used, self._staleness, self._in_place = used, staleness, in_place
        self._rows: dict[Place, _Row] = {TABLE: _Row(frozenset())}
        self._updates: dict[int, _Job] = {}

    def harms(self, jobs: Iterable[_Job]) -> list[tuple[str, list[_Job]]]:
        """Each wrong outcome in turn, with the jobs that lead to it."""
        harms = [(harm, row, job) for job in jobs for harm, row in self._run(job)]
        if (table := self._rows[TABLE]).updates != self._used:
            return [*self._blamed(harms), ("an update never reaches the table", self._trail(table))]
        return list(self._blamed(harms))

    def _blamed(self, harms: Iterable[tuple[str, _Row, _Job]]) -> Iterator[tuple[str, list[_Job]]]:
        return ((harm, [*self._trail(row, job.batch), job]) for harm, row, job in harms)

    def _trail(self, row: _Row, before: int | None = None) -> list[_Job]:
        """The updates that the row lacks, and the copies that carried it."""
        lacked = self._used - (row.updates or frozenset())
        missed = (self._updates[b] for b in lacked if before is None or b < before)
        return [*missed, *row.carriers]

    def _run(self, job: _Job) -> Iterator[tuple[str, _Row]]:
        operation, batch = job
        source = target = TABLE if self._in_place else batch
        if operation.kind.copies_rows:
            source, target = source_and_target(replace(operation, lead=batch))
        row = self._rows.get(source, _Row(None))
        value = self._describe(row, batch + (operation.kind is Kind.WRITEBACK))
        if operation.kind.copies_rows:
            does = f"copies {value} from {place_name(source)} to {place_name(target)}"
            self._rows[target] = _Row(row.updates, (*row.carriers, job))
        elif operation.kind is Kind.UPDATE:
            does = f"changes the row in {place_name(target)}"
            self._rows[target] = _Row((row.updates or frozenset()) | {batch})
            self._updates[batch] = job
            if not self._holds(row, batch, 0):
                does = f"updates {value}"
                yield "an update can be lost", row
        else:
            does = f"gives the model {value}"
            if not self._holds(row, batch, self._staleness):
                yield f"batch {batch_name(batch)} can read {_fault(row, batch)}", row
        self.events[job] = Event(operation, batch, does)

    def _holds(self, row: _Row, batch: int, lag: int) -> bool:
        needed = {earlier for earlier in self._used if earlier < batch - lag}
        return row.updates is not None and needed <= row.updates and not _is_future(row, batch)

    def _describe(self, row: _Row, batch: int) -> str:
        if row.updates is None:
            return "whatever the slot held"
        if _is_future(row, batch):
            return "a later step's value"
        return "the row" if self._holds(row, batch, 0) else "the old value"


def _is_future(row: _Row, batch: int) -> bool:
    return any(update >= batch for update in row.updates or ())


def _fault(row: _Row, batch: int) -> str:
    if row.updates is None:
        return "a row before it has been fetched"
    return "a row that has changed inside its window" if _is_future(row, batch) else "a stale row"
