"""The choices that decide a plan: the program's own, and the compiler's for the rest."""

from dataclasses import dataclass

from nestc.cluster import DEFAULT_CLUSTER, Cluster
from nestc_dsl.program import Index, Node, Program, Vector
from nestc_runtime.plan import Tables

# Each micro-batch adds two exchanges and a pass through autograd. Below this much traffic each,
# that costs more than the overlap saves; beyond four, so does the shrinking of the matrices.
BYTES_A_MICRO_BATCH = 1 << 20
MAX_CHOSEN_MICRO_BATCHES = 4


@dataclass(frozen=True)
class Settings:
    name: str
    lookahead: int = 1
    micro_batches: int = 1
    cluster: bool = False
    staleness: int = 0
    clips: bool = False
    tables: Tables = Tables.CACHED


def settings_for(program: Program, cluster: Cluster = DEFAULT_CLUSTER) -> Settings:
    asked = program.schedule
    return Settings(
        program.name,
        lookahead=1 if asked.lookahead is None else asked.lookahead,
        micro_batches=asked.micro_batches or _choose_micro_batches(program),
        cluster=asked.cluster == "keys",
        staleness=asked.staleness,
        clips=program.train.clip_norm is not None,
        tables=tables_of(program),
    )


def tables_of(program: Program) -> Tables:
    resident = [table.store == "device" for table in program.tables]
    if not any(resident):
        return Tables.CACHED
    return Tables.RESIDENT if all(resident) else Tables.BOTH


def _choose_micro_batches(program: Program) -> int:
    trained = program.needed_by(loss.node for loss in program.losses)
    floats = sum(_floats_a_sample(node, program) for node in trained if node.op == "lookup")
    worthwhile = 4 * floats * program.train.batch // BYTES_A_MICRO_BATCH
    return max(1, min(worthwhile, MAX_CHOSEN_MICRO_BATCHES))


def _floats_a_sample(lookup: Node, program: Program) -> int:
    index = lookup.args[0].type
    assert isinstance(lookup.type, Vector) and isinstance(index, Index)
    if index.tokens is None:
        return lookup.type.width
    return lookup.type.width * next(i.size for i in program.inputs if i.name == index.ids.input)
