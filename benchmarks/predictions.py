"""Prints the simulated tables of docs/simulation.md: `python -m benchmarks.predictions`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from nestc.cluster import read_cluster
from nestc.simulator.costs import read_costs
from nestc.simulator.prediction import Simulator
from nestc_dsl import load
from nestc_runtime.plan import Kind

HERE = Path(__file__).parent
PROGRAM, CLUSTERS = HERE / "trillion.nest", HERE.parent / "examples" / "clusters"
PUBLISHED_MS = 1896
LOOKUP = (Kind.PREFETCH, Kind.H2D, Kind.ROUTE, Kind.RETRIEVE)
SPLITS = [(25, 25, 25, 25), (30, 30, 10, 30), (15, 15, 15, 55), (20, 20, 40, 20), (10, 10, 10, 70)]
GROUP_SIZE = 128
WORKERS = (128, 256, 512, 1024, 1536)


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(*cells: object) -> str:
    return f"{row(*cells)}\n|{'---|' * len(cells)}"


def paper() -> Iterable[str]:
    costs, counts = read_costs(str(CLUSTERS / "paper-costs.json")), (4, 8, 16)
    lookup = sum(costs[kind] for kind in LOOKUP)
    yield head("prefetch, h2d, route, retrieve (%)", *(f"{n} micro-batches" for n in counts))
    for split in SPLITS:
        shares = {kind: lookup * share / 100 for kind, share in zip(LOOKUP, split, strict=True)}
        settings = ({"micro_batches": str(count), "early_rows": "false"} for count in counts)
        programs = (load(PROGRAM, each) for each in settings)
        steps = (Simulator().from_costs(p, {**costs, **shares}).step_ms for p in programs)
        cells = (f"{ms:,.0f} ms ({ms / PUBLISHED_MS - 1:+.1%})" for ms in steps)
        yield row(", ".join(map(str, split)), *cells)


def trillion() -> Iterable[str]:
    cluster = read_cluster(CLUSTERS / "large.toml")

    def step_ms(workers: int, settings: Mapping[str, str], grouped: bool) -> str:
        groups = workers // GROUP_SIZE if grouped else 1
        program = load(PROGRAM, {"WORKERS": str(workers), "groups": str(groups), **settings})
        return f"{Simulator(replace(cluster, workers=workers)).predict(program).step_ms:,.0f}"

    late, early = {"early_rows": "false"}, {"early_rows": "true"}
    schedules = {
        "unpipelined": (late | {"lookahead": "0", "micro_batches": "1"}, False),
        "DBP": (late | {"micro_batches": "1"}, False),
        "DBP and FWP": (late, False),
        "with early rows": (early, False),
        f"with groups of {GROUP_SIZE}": (late, True),
        "with both": (early, True),
    }
    yield head("ms a step, by workers", *(f"{workers:,}" for workers in WORKERS))
    for name, schedule in schedules.items():
        yield row(name, *(step_ms(workers, *schedule) for workers in WORKERS))


if __name__ == "__main__":
    for table in (paper, trillion):
        print(*table(), sep="\n", end="\n\n")
