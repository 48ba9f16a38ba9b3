"""The choices that decide a plan: the program's own, and the compiler's for the rest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from nestc.cluster import DEFAULT_CLUSTER, Cluster
from nestc.scheduler.sharding import Choice, choose_sharding, with_sharding
from nestc.scheduler.storage import Storage, choose_storage, tables_for, under_plan, with_storage
from nestc.workload import Workload, dense_size
from nestc_codegen.lower import lower
from nestc_dsl.program import Program
from nestc_runtime.plan import Plan, Tables

MAX_CHOSEN_MICRO_BATCHES = 4  # beyond that, the matrices shrink by more than the overlap saves
_SPARSE_LAUNCHES = 16  # for a micro-batch's two exchanges, its table kernels and its lists


@dataclass(frozen=True)
class Settings:
    name: str
    lookahead: int = 1
    micro_batches: int = 1
    cluster: bool = False
    staleness: int = 0
    clips: bool = False
    tables: Tables = Tables.CACHED
    early_rows: bool = False
    balance: bool = False
    groups: int = 1
    sharding: Mapping[str, Choice] = field(default_factory=dict, compare=False)
    storage: Mapping[str, Storage] = field(default_factory=dict, compare=False)
    replicates: bool = False  # some table that is trained, on every rank

    @property
    def merges(self) -> bool:
        return self.replicates or self.groups > 1

    @property
    def late_gradients(self) -> bool:
        """A norm or a merge needs every gradient before any update."""
        return self.early_rows and not (self.clips or self.merges)

    def placed(self, program: Program, plan: Plan) -> Program:
        """The program with every table's `shard`, `send` and `store` filled in."""
        storage = under_plan(self.storage, program, plan.tables)
        return with_storage(with_sharding(program, self.sharding), storage)


def settings_for(program: Program, cluster: Cluster = DEFAULT_CLUSTER) -> Settings:
    asked, sharding = program.schedule, choose_sharding(program, cluster)
    storage = choose_storage(with_sharding(program, sharding), cluster)
    lookahead = 1 if asked.lookahead is None else asked.lookahead
    # N micro-batches cost N times the launches and expose 1/N of the wire: least at a square root.
    wire = sum(choice.wire_seconds for choice in sharding.values())
    workload = Workload(lower(program), cluster, program.train.batch / cluster.workers)
    launches = dense_size(program, workload).training_launches + _SPARSE_LAUNCHES
    ratio = wire / max(launches * cluster.launch_us / 1e6, 1e-9)
    worthwhile = min(max(round(math.sqrt(ratio)), 1), MAX_CHOSEN_MICRO_BATCHES)
    # A sum is early only if all its rows are, which is rare.
    sends_rows = any(choice.way.send == "rows" for choice in sharding.values())
    early_rows = ratio > 1 and sends_rows if asked.early_rows is None else asked.early_rows
    return Settings(
        program.name,
        lookahead=lookahead,
        micro_batches=asked.micro_batches or worthwhile,
        cluster=asked.cluster == "keys",
        staleness=asked.staleness,
        clips=program.train.clip_norm is not None,
        tables=tables_for(storage),
        # Without a lookahead no row is at hand early, and with a staleness every row is sent so.
        early_rows=early_rows and lookahead > 0 and not asked.staleness,
        balance=asked.balance == "tokens",
        groups=asked.groups,
        sharding=sharding,
        storage=storage,
        replicates=any(
            sharding[table.name].way.shard == "replicated" and not table.frozen
            for table in program.tables
        ),
    )
