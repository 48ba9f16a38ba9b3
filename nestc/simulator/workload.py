"""What one step asks of each table, as the busiest worker sees it."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nestc.cluster import Cluster
from nestc.scheduler.sharding import DYNAMIC_ROWS
from nestc.traffic import Popularity, observed, zipf
from nestc_dsl.program import Ids as ProgramIds
from nestc_runtime.job.findings import Survey, TableSurvey
from nestc_runtime.plan import Keys, Kind, Operation, Plan
from nestc_runtime.spec import Group, Ids, Lookup, Spec, Table, copies_on

FLOAT = 4  # bytes


@dataclass(frozen=True)
class Bags:
    """The vectors that one lookup gives a worker's dense pass, each the sum of `length` rows."""

    count: float
    length: float


@dataclass(frozen=True)
class TableLoad:
    table: Table
    group: Group
    popularity: Popularity
    bags: tuple[Bags, ...]
    draws: float  # a worker's ids, counting an input once however many lookups it feeds
    negatives: float  # distinct rows that every worker and micro-batch of a step uses
    workers: int
    copies: int
    held: float  # the share of its rows that the busiest worker has
    surveyed: TableSurvey | None = None

    @property
    def span(self) -> int:
        """The workers that share one copy."""
        return self.workers // self.copies

    @property
    def ids(self) -> float:
        return sum(bags.count * bags.length for bags in self.bags)

    @property
    def vector_bytes(self) -> int:
        return FLOAT * self.group.dim

    @property
    def row_bytes(self) -> int:
        """As stored, with its optimizer state."""
        weight = FLOAT if self.group.dtype == "fp32" else 2
        return weight * self.group.dim + FLOAT * self.group.state_width

    @property
    def sends_sums(self) -> bool:
        return self.group.send == "sums"

    @property
    def is_whole(self) -> bool:
        """Whether one worker of each copy has all its rows."""
        return self.group.shard == "table"

    def owned(self, keys: Keys) -> float:
        """The rows that the owner handles for a batch. Every copy takes all copies' keys."""
        return self.held * self._distinct(self.workers * self.draws, keys)

    @property
    def owned_for_one_copy(self) -> float:
        """Of those, the rows that the workers of its own copy ask for."""
        return self.held * self._distinct(self.span * self.draws, Keys())

    def asked(self, keys: Keys, share: float = 1) -> float:
        """The vectors that a worker needs for the first `share` of its samples."""
        if not self.sends_sums:
            return self._distinct(share * self.draws, keys)
        owners = 1 if self.is_whole else self.span
        sums = sum(b.count * owners * _hit(1 / owners, b.length) for b in self.bags)
        return share * sums * self._share_of_sums(keys)

    def served(self, vectors: float) -> float:
        """How many the owner sends, when each worker of its copy asks for that many."""
        return vectors * self.span * self.held

    def moved(self, operation: Operation, plan: Plan) -> float:
        """The vectors that a worker receives or sends in an exchange of rows or gradients.

        A row travels before its first use, and its gradient after its last.
        """
        kind, part = plan.exchange_of(operation)
        moved = self._in_part(operation.keys, part or 0, kind is Kind.GRADIENTS, plan)
        if operation.kind is kind:
            others = plan.of_kind(Kind.EARLY, Kind.LATE)
            moved -= sum(self.moved(o, plan) for o in others if plan.exchange_of(o) == (kind, part))
        return max(moved, 0)

    def _in_part(self, keys: Keys, part: int, backwards: bool, plan: Plan) -> float:
        parts = plan.micro_batches
        before = parts - 1 - part if backwards else part

        def unclustered(keys: Keys) -> float:
            return self.asked(keys, (before + 1) / parts) - self.asked(keys, before / parts)

        measured = self.surveyed.shares(parts, backwards) if self.surveyed else None
        if measured and plan.cluster and not self.sends_sums and (whole := unclustered(Keys())):
            return self.asked(Keys()) * measured[part] * unclustered(keys) / whole
        return unclustered(keys)

    def _distinct(self, ids: float, keys: Keys) -> float:
        everyone = self.workers * self.draws
        others, unless = [everyone] * len(keys.used - {0}), everyone * len(keys.unused)
        in_data = self.popularity.distinct(ids, *others, unless=unless)
        if not (self.negatives and ids):
            return in_data
        rows = self.table.rows or DYNAMIC_ROWS
        could_be = self.popularity.distinct(*others, unless=unless) if keys.batches - {0} else rows
        return in_data + max(could_be - in_data, 0) * self.negatives / rows

    def _share_of_sums(self, keys: Keys) -> float:
        """A sum counts as used by another batch, since one of its rows nearly always is."""
        return 0.0 if keys.unused else 1.0


@dataclass(frozen=True)
class Workload:
    spec: Spec
    cluster: Cluster
    samples: float  # of one worker
    survey: Survey | None = None

    @cached_property
    def tables(self) -> list[TableLoad]:
        loads = [self._load(table, group) for group in self.spec.groups for table in group.tables]
        return list(_on_busiest_owner(loads))

    def length(self, ids: Ids | ProgramIds | None) -> float:
        """The mean number of ids that a sample has; with none, 1."""
        if ids is None:
            return 1
        declared = next((each for each in self.spec.inputs if each.name == ids.input), None)
        whole = 1.0
        if declared and declared.kind == "ids":
            measured = self.survey.lengths if self.survey else {}
            whole = measured.get(ids.input, declared.size * self.cluster.list_fill)
        kept = max(whole - ids.drop_first - ids.drop_last, 0)
        return min(kept, 1) if ids.last else kept

    def _load(self, table: Table, group: Group) -> TableLoad:
        workers, shard = self.cluster.workers, group.shard
        copies = workers if shard == "replicated" else copies_on(workers, self.spec.copies)
        surveyed = self.survey.tables.get(table.name) if self.survey else None
        lookups = [lookup for lookup in self.spec.train.lookups if lookup.table == table.name]
        drawn = {draw.name: draw.count or draw.rows for draw in self.spec.train.draws}
        longest: dict[str, float] = defaultdict(float)
        for ids in (lookup.ids for lookup in lookups if lookup.ids.input not in drawn):
            longest[ids.input] = max(longest[ids.input], self.length(ids))
        negatives = sum(drawn.get(lookup.ids.input, 0) for lookup in lookups)
        return TableLoad(
            table,
            group,
            _popularity(table, surveyed, self.cluster.skew),
            tuple(
                Bags(drawn[x.ids.input], 1) if x.ids.input in drawn else self._bags(x)
                for x in lookups
            ),
            self.samples * sum(longest.values()),
            min(negatives, table.rows or 0),
            workers,
            copies,
            held=1 if shard == "table" else copies / workers,
            surveyed=surveyed,
        )

    def _bags(self, lookup: Lookup) -> Bags:
        length = self.length(lookup.ids)
        return Bags(self.samples, length) if lookup.pooled else Bags(self.samples * length, 1)


def _on_busiest_owner(loads: Sequence[TableLoad]) -> Iterator[TableLoad]:
    """Whole tables are dealt as the runtime deals them: the busiest to the least busy worker."""
    whole = [load for load in loads if load.is_whole]
    busiest = max(dealt(whole), key=lambda hand: sum(map(_work, hand)), default=[])
    elsewhere = {load.table.name for load in whole} - {load.table.name for load in busiest}
    return (replace(load, held=0) if load.table.name in elsewhere else load for load in loads)


def dealt(whole: Sequence[TableLoad]) -> list[list[TableLoad]]:
    hands: list[list[TableLoad]] = [[] for _ in whole[: whole[0].span if whole else 0]]
    least_busy = [(0.0, 0, place) for place in range(len(hands))]
    for load in sorted(whole, key=lambda load: (_work(load), _size(load)), reverse=True):
        work, size, place = heapq.heappop(least_busy)
        hands[place].append(load)
        heapq.heappush(least_busy, (work + _work(load), size + _size(load), place))
    return hands


def _work(load: TableLoad) -> float:
    return load.ids * load.group.dim


def _size(load: TableLoad) -> int:
    return (load.table.rows or 0) * load.group.dim


def _hit(chance: float, draws: float) -> float:
    return draws * chance if draws < 1 else float(1 - (1 - chance) ** draws)


def _popularity(table: Table, surveyed: TableSurvey | None, skew: float) -> Popularity:
    if surveyed is None or not surveyed.frequencies:
        return zipf(table.rows or DYNAMIC_ROWS, skew)
    return observed(tuple(surveyed.frequencies.items()), table.rows or DYNAMIC_ROWS)
