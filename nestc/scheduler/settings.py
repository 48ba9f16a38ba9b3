"""The choices that decide a plan. `nestc.search` makes those that a program leaves open."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nestc.scheduler.sharding import Choice, with_sharding
from nestc.scheduler.storage import Storage, under_plan, with_storage
from nestc_dsl.program import Program
from nestc_runtime.plan import Plan, Tables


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
    one_processor: bool = False  # a CPU does all the work, on tables that it holds in place

    @property
    def keys_fill_the_tail(self) -> bool:
        """Whether later batches' keys are worked on while the last gradients travel.

        One processor idles then, unless few gradients are awaited, and gains nothing by working on
        keys during a dense pass.
        """
        return self.one_processor and self.lookahead > 0 and not (self.early_rows or self.staleness)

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
        ways = {name: choice.way for name, choice in self.sharding.items()}
        return with_storage(with_sharding(program, ways), storage)
