"""The schedules that a program leaves open, and what the simulator needs to know of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from nestc.scheduler import Settings
from nestc.scheduler.sharding import open_ways, with_sharding
from nestc.scheduler.storage import Storage, choose_storage, tables_for, under_plan, with_storage
from nestc.search.shardings import Sharding, shardings
from nestc.simulator.estimate import CostModel
from nestc.workload import Workload, dense_size
from nestc_codegen.lower import lower, lower_groups
from nestc_dsl.program import Program
from nestc_runtime.plan import Plan, Tables

LOOKAHEADS = (0, 1, 2, 3)
MICRO_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)

_Value = TypeVar("_Value")


class Candidate(NamedTuple):
    """One schedule."""

    micro_batches: int
    early_rows: bool
    lookahead: int
    cluster: bool
    groups: int
    sharding: int  # a place in `Space.shardings`

    @property
    def preference(self) -> tuple[int, ...]:
        """Of two that are as fast, the lesser is chosen: the plainer, but with a lookahead of 1.

        That also hides what the simulator does not know of, such as a slow data loader.
        """
        return self.micro_batches, self.early_rows, self.lookahead != 1, *self[2:]


class _Placement(NamedTuple):
    workload: Workload
    storage: Mapping[str, Storage]
    tables: Tables
    replicates: bool
    is_in_place: bool  # no table's rows pass through a cache


class Space:
    """Each setting's values, from the plainest on. One that the program sets has only that value.

    A hand-written `plan` leaves only the sharding open. `groups` has no `auto`, so others than the
    program's are tried only if they are given.
    """

    def __init__(
        self,
        program: Program,
        model: CostModel,
        plan: Plan | None = None,
        groups: Sequence[int] = (),
    ) -> None:
        self.program, self.model, self.plan = program, model, plan
        self._workload = model.workload(lower(program))
        self._placements: dict[tuple[int, int], _Placement] = {}
        self.dense = dense_size(program, self._workload)
        self.allowed = open_ways(program, self._workload)

        asked = program.schedule
        runs = math.ceil(self._workload.samples / program.sample_group)
        self.micro_batches = _either(asked.micro_batches, [n for n in MICRO_BATCHES if n <= runs])
        self.early_rows = _either(asked.early_rows, (False, True))
        needs_lookahead = bool(asked.early_rows and not asked.staleness)
        self.lookaheads = _either(asked.lookahead, LOOKAHEADS[needs_lookahead:])
        # What clustering gains depends on how samples share keys, which only data can tell.
        is_open = asked.cluster is None and model.survey is not None
        self.clusters = (False, True) if is_open else (asked.cluster == "keys",)
        self.groups = tuple(groups) or (asked.groups,)

    @cached_property
    def shardings(self) -> list[Sharding]:
        return shardings(self.allowed, self._workload)

    @property
    def start(self) -> Candidate:
        """The plainest that is pipelined, or the rest would first be chosen for a plain loop."""
        lookahead = next(filter(None, self.lookaheads), 0)
        plainest = self.micro_batches[0], self.early_rows[0], lookahead, self.clusters[0]
        return self.possible(Candidate(*plainest, self.groups[0], sharding=0))

    def possible(self, candidate: Candidate) -> Candidate:
        """Without a lookahead no row is at hand early, and with a staleness all go early."""
        can_be_early = candidate.lookahead > 0 and not self.program.schedule.staleness
        return candidate._replace(early_rows=candidate.early_rows and can_be_early)

    def settings(self, candidate: Candidate) -> Settings:
        """All but the `sharding`, whose reasons are known only after the search."""
        program, placement = self.program, self._placement(candidate)
        return Settings(
            program.name,
            lookahead=candidate.lookahead,
            micro_batches=candidate.micro_batches,
            cluster=candidate.cluster,
            staleness=program.schedule.staleness,
            clips=program.train.clip_norm is not None,
            tables=placement.tables,
            early_rows=candidate.early_rows,
            balance=program.schedule.balance == "tokens",
            groups=candidate.groups,
            storage=placement.storage,
            replicates=placement.replicates,
            one_processor=placement.is_in_place and self.model.cluster.device == "cpu",
        )

    def workload(self, candidate: Candidate) -> Workload:
        return self._placement(candidate).workload

    def _placement(self, candidate: Candidate) -> _Placement:
        key = candidate.sharding, candidate.groups
        if key not in self._placements:
            self._placements[key] = self._place(*key)
        return self._placements[key]

    def _place(self, sharding: int, groups: int) -> _Placement:
        program = with_sharding(self.program, self.shardings[sharding])
        storage = choose_storage(program, self._workload, groups)
        if self.plan is not None:
            storage = under_plan(storage, program, self.plan.tables)
        tables = with_storage(program, storage).tables
        spec = replace(self._workload.spec, groups=lower_groups(tables), copies=groups)
        replicates = any(table.shard == "replicated" and not table.frozen for table in tables)
        workload, is_in_place = self.model.workload(spec), all(x.is_resident for x in spec.groups)
        return _Placement(workload, storage, tables_for(storage), replicates, is_in_place)


def _either(asked: _Value | None, otherwise: Sequence[_Value]) -> tuple[_Value, ...]:
    return tuple(otherwise) if asked is None else (asked,)
