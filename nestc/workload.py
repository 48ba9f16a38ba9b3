"""What one step asks of the tables and the dense model."""

import math
from collections import defaultdict
from dataclasses import astuple, dataclass, replace
from functools import cached_property

from nestc.cluster import Cluster
from nestc.traffic import Popularity, observed, zipf
from nestc_codegen.operations import LOWERINGS
from nestc_codegen.passes import slices
from nestc_dsl.program import Ids as ProgramIds
from nestc_dsl.program import Node, Program, Vector
from nestc_runtime.job.tasks import Survey, TableSurvey
from nestc_runtime.plan import Keys, Kind, Operation, Plan
from nestc_runtime.spec import Group, Ids, Input, Lookup, Spec, Table, copies_on, whole_table_owners

FLOAT, KEY_BYTES = 4, 4  # bytes
DYNAMIC_ROWS = 10**8  # how many ids a dynamic table is taken to draw from
_MANY_TABLES, _SIMILAR_SIZE = 100, 1.5


@dataclass(frozen=True)
class Bags:
    """The vectors that one lookup gives a worker's dense pass, each the sum of `length` rows."""

    count: float
    length: float


@dataclass(frozen=True)
class TableLoad:
    """One table's traffic in a step, as the busiest worker sees it."""

    table: Table
    group: Group
    popularity: Popularity
    bags: tuple[Bags, ...]
    draws: float  # a worker's ids, counting an input once however many lookups it feeds
    negatives: float  # distinct rows that every worker and micro-batch of a step uses
    workers: int
    groups: int  # of workers, each with a copy of every table
    surveyed: TableSurvey | None = None
    is_elsewhere: bool = False  # whole, and not on the busiest worker
    count: int = 1  # of tables alike that it stands for; ids, rows and vectors are those of all

    @property
    def copies(self) -> int:
        return self.workers if self.group.shard == "replicated" else self.groups

    @property
    def held(self) -> float:
        """The share of its rows that the busiest worker has."""
        return float(not self.is_elsewhere) if self.is_whole else 1 / self.span

    @property
    def span(self) -> int:
        """The workers that share one copy."""
        return self.workers // self.copies

    @property
    def ids(self) -> float:
        return self.count * sum(bags.count * bags.length for bags in self.bags)

    @property
    def vector_bytes(self) -> int:
        return FLOAT * self.group.dim

    @property
    def row_bytes(self) -> int:
        """As stored, with its optimizer state."""
        weight = FLOAT if self.group.dtype == "fp32" else 2
        return weight * self.group.dim + FLOAT * self.group.state_width

    @property
    def table_bytes(self) -> int:
        """Of one table with a fixed number of rows."""
        return (self.table.rows or 0) * self.row_bytes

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
        # A sum counts as used by every other batch, since one of its rows nearly always is.
        return 0 if keys.unused else self.count * share * sums

    @property
    def keys_asked(self) -> float:
        """The keys that a worker sends to their owners."""
        return self.ids if self.sends_sums else self.asked(Keys())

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
            return self.count * in_data
        rows = self.table.rows or DYNAMIC_ROWS
        could_be = self.popularity.distinct(*others, unless=unless) if keys.batches - {0} else rows
        return self.count * (in_data + max(could_be - in_data, 0) * self.negatives / rows)


@dataclass(frozen=True)
class Workload:
    spec: Spec
    cluster: Cluster
    samples: float  # of one worker
    survey: Survey | None = None

    @cached_property
    def tables(self) -> list[TableLoad]:
        lookups = defaultdict(list)
        for lookup in self.spec.train.lookups:
            lookups[lookup.table].append(lookup)
        loads = [self._load(t, g, lookups[t.name]) for g in self.spec.groups for t in g.tables]
        owners = self.by_owner(loads)
        busiest = max(owners, key=lambda own: sum(x.ids * x.group.dim for x in own), default=[])
        elsewhere = {load.table.name for own in owners if own is not busiest for load in own}
        return [replace(x, is_elsewhere=True) if x.table.name in elsewhere else x for x in loads]

    @cached_property
    def distinct_tables(self) -> list[TableLoad]:
        """One load for all the tables that cost the same, since a model may have a thousand.

        Among very many, those of nearly one size count as the middle one of them.
        """
        alike, roughly = defaultdict(list), len(self.tables) > _MANY_TABLES
        for x in sorted(self.tables, key=lambda load: load.table.rows or 0):
            rows = x.table.rows
            size = round(math.log(rows, _SIMILAR_SIZE)) if rows and roughly else rows
            ids = size, x.bags, x.draws, x.negatives, id(x.surveyed)
            alike[id(x.group), x.is_elsewhere, ids].append(x)
        return [replace(loads[len(loads) // 2], count=len(loads)) for loads in alike.values()]

    def by_owner(self, loads: list[TableLoad]) -> list[list[TableLoad]]:
        """The whole tables among these, in one list for each worker that has any."""
        lists = defaultdict(list)
        for load in (load for load in loads if load.is_whole):
            lists[self._owners[load.table.name]].append(load)
        return list(lists.values())

    def length(self, ids: Ids | ProgramIds | None) -> float:
        """The mean number of ids that a sample has; with none, 1."""
        if ids is None:
            return 1
        for derived in self.spec.train.derived:
            if derived.name == ids.input:
                return self.length(derived.tokens)
        declared, whole = self._inputs.get(ids.input), 1.0
        if declared and declared.is_list:
            measured = self.survey.lengths if self.survey else {}
            whole = measured.get(ids.input, declared.size * self.cluster.list_fill)
        kept = max(whole - ids.drop_first - ids.drop_last, 0)
        return min(kept, 1) if ids.last else kept

    @cached_property
    def _owners(self) -> dict[str, int]:
        return whole_table_owners(self.spec, self.cluster.workers)

    @cached_property
    def _inputs(self) -> dict[str, Input]:
        return {each.name: each for each in self.spec.inputs}

    def _load(self, table: Table, group: Group, lookups: list[Lookup]) -> TableLoad:
        workers = self.cluster.workers
        surveyed = self.survey.tables.get(table.name) if self.survey else None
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
            copies_on(workers, self.spec.copies),
            surveyed,
        )

    def _bags(self, lookup: Lookup) -> Bags:
        length = self.length(lookup.ids)
        return Bags(self.samples, length) if lookup.pooled else Bags(self.samples * length, 1)


def _hit(chance: float, draws: float) -> float:
    return draws * chance if draws < 1 else float(1 - (1 - chance) ** draws)


def _popularity(table: Table, surveyed: TableSurvey | None, skew: float) -> Popularity:
    if surveyed is None or not surveyed.frequencies:
        return zipf(table.rows or DYNAMIC_ROWS, skew)
    return observed(tuple(surveyed.frequencies.items()), table.rows or DYNAMIC_ROWS)


@dataclass(frozen=True)
class DenseSize:
    """The size of the dense model's forward pass. Products and floats are for one sample."""

    products: float = 0  # multiply-adds in matrix products
    floats: float = 0
    parameters: float = 0
    launches: float = 1

    @property
    def training_launches(self) -> float:
        """The backward pass takes twice what the forward pass does."""
        return 3 * self.launches


def dense_size(program: Program, workload: Workload) -> DenseSize:
    training = slices(program)[0]
    computed = (node for node in training.nodes if node not in training.supplied)
    sizes = [
        _for_a_sample(node, workload)
        for node in computed
        if isinstance(node.type, Vector) and node.op != "input"
    ]
    inside = program.module_size  # each weight is taken to be used once for a sample
    sizes.append(DenseSize(inside.parameters, 0, inside.parameters, inside.layers))
    return DenseSize(*map(sum, zip(*map(astuple, sizes), strict=True)))


def _for_a_sample(node: Node, workload: Workload) -> DenseSize:
    size, tokens = LOWERINGS[node.op].size(node), workload.length(node.type.tokens)
    met = workload.length(size.against) if size.against else tokens
    products = tokens * (size.products + met * size.attention)
    parameters = 0 if node.like else size.parameters
    return DenseSize(products, tokens * size.floats, parameters, size.launches)
