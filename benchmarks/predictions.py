"""Prints the simulated tables of docs/simulation.md: `python -m benchmarks.predictions`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from nestc.cluster import Cluster, read_cluster
from nestc.simulator.costs import read_costs
from nestc.simulator.memory import DoesNotFit
from nestc.simulator.prediction import Simulator
from nestc_dsl import load
from nestc_runtime.plan import Kind

EXAMPLES = Path(__file__).parents[1] / "examples" / "clusters"
PROGRAM = Path(__file__).parent / "trillion.nest"

PUBLISHED_MS = 1896
LOOKUP = (Kind.PREFETCH, Kind.H2D, Kind.ROUTE, Kind.RETRIEVE)
SPLITS = [(25, 25, 25, 25), (30, 30, 10, 30), (15, 15, 15, 55), (20, 20, 40, 20), (10, 10, 10, 70)]

WORKERS, GROUP_SIZE = (128, 256, 512, 1024, 1536), 128
PLAIN, EARLY = {"early_rows": "false"}, {"early_rows": "true"}
SCHEDULES = {  # settings, and whether the workers are in groups
    "unpipelined": (PLAIN | {"lookahead": "0", "micro_batches": "1"}, False),
    "DBP": (PLAIN | {"micro_batches": "1"}, False),
    "DBP and FWP": (PLAIN, False),
    "with early rows": (EARLY, False),
    f"with groups of {GROUP_SIZE}": (PLAIN, True),
    "with both": (EARLY, True),
}
OTHER_ASSUMPTIONS = {"compute_tflops": 400, "inter_host_gb_s": 1, "message_us": 50, "skew": 0.8}


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(*cells: object) -> str:
    return f"{row(*cells)}\n|{'---|' * len(cells)}"


def paper() -> Iterator[str]:
    costs, counts = read_costs(str(EXAMPLES / "paper-costs.json")), (4, 8, 16)
    lookup = sum(costs[kind] for kind in LOOKUP)
    yield head("prefetch, h2d, route, retrieve (%)", *(f"{n} micro-batches" for n in counts))
    for split in SPLITS:
        shares = {kind: lookup * share / 100 for kind, share in zip(LOOKUP, split, strict=True)}
        programs = (load(PROGRAM, PLAIN | {"micro_batches": str(count)}) for count in counts)
        steps = (Simulator().from_costs(p, {**costs, **shares}).step_ms for p in programs)
        cells = (f"{ms:,.0f} ms ({ms / PUBLISHED_MS - 1:+.1%})" for ms in steps)
        yield row(", ".join(map(str, split)), *cells)


def by_workers() -> Iterator[str]:
    large = read_cluster(EXAMPLES / "large.toml")
    return steps_on({f"{n:,} workers": replace(large, workers=n) for n in WORKERS})


def by_assumption() -> Iterator[str]:
    large, changes = read_cluster(EXAMPLES / "large.toml"), OTHER_ASSUMPTIONS.items()
    return steps_on(
        {f"`{key} = {value}`": replace(large, **{key: value}) for key, value in changes}
    )


def steps_on(clusters: Mapping[str, Cluster]) -> Iterator[str]:
    yield head("predicted ms a step", *clusters)
    for name, schedule in SCHEDULES.items():
        yield row(name, *(step_ms(cluster, *schedule) for cluster in clusters.values()))


def step_ms(cluster: Cluster, settings: Mapping[str, str], is_grouped: bool) -> str:
    groups = cluster.workers // GROUP_SIZE if is_grouped else 1
    program = load(PROGRAM, {"WORKERS": str(cluster.workers), "groups": str(groups), **settings})
    try:
        return f"{Simulator(cluster).predict(program).step_ms:,.0f}"
    except DoesNotFit:
        return "does not fit"


TABLES = (paper, by_workers, by_assumption)

if __name__ == "__main__":
    for table in TABLES:
        print(*table(), sep="\n", end="\n\n")
