from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nestc.cli.options import AsJson, ClusterFile, PlanFile, ProgramFile, Settings, overrides
from nestc.cli.output import count, show

if TYPE_CHECKING:
    from nestc.cluster import Cluster
    from nestc_codegen.prefixes import Analysis
    from nestc_dsl import Program

MAX_LINES = 12

Folder = Annotated[
    Path, typer.Option("-o", "--output", metavar="DIR", help="Write the package to DIR/NAME.")
]


def compile_(
    file: ProgramFile,
    output: Folder,
    plan: PlanFile = None,
    cluster: ClusterFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a program's Python package, if its schedule is proved exact."""
    from nestc.cluster import read_cluster
    from nestc_dsl import load

    program = load(file, overrides(settings))
    from nestc.compiler import compile_program  # a wrong program need not wait for the prover
    from nestc_codegen.prefixes import analyse

    machines = read_cluster(cluster)
    package = compile_program(program, plan, machines)
    folder = package.write(output)
    figures = ", ".join(f"{key} = {str(value).lower()}" for key, value in package.summary.items())
    tables = {name: c.way._asdict() | {"reason": c.reason} for name, c in package.sharding.items()}
    for name, (store, reason) in package.storage.items():
        tables[name] |= {"store": "device" if store == "auto" else store, "store_reason": reason}
    step_ms, unpipelined_ms = package.search.estimate.step_ms, package.search.unpipelined_ms()
    predicted = (
        f"simulated on {_machines(machines, cluster)}: "
        f"{step_ms:,.2f} ms a step, against {unpipelined_ms:,.2f} ms unpipelined"
    )
    lines = [f"proved and wrote {folder}", figures, predicted, *_sharding_lines(tables)]
    fields = {"name": package.name, "package": str(folder), "proved": True, **package.summary}
    fields |= {"step_ms": step_ms, "unpipelined_step_ms": unpipelined_ms}
    lines += _rounding_advice(program)
    if program.given_up:
        lines += [f"given up: {text}" for text in program.given_up]
        fields["given_up"] = program.given_up
    if analyses := analyse(program):
        lines += [line for analysis in analyses for line in _prefix_lines(analysis)]
        fields["prefixes"] = {analysis.name: _prefix_fields(analysis) for analysis in analyses}
    show("\n  ".join(lines), fields | {"tables": tables}, as_json)


def _machines(cluster: "Cluster", path: Path | None) -> str:
    workers = count(cluster.workers, "CPU worker" if cluster.device == "cpu" else "accelerator")
    return workers if path else f"the default {workers}"


def _prefix_lines(analysis: "Analysis") -> list[str]:
    from nestc_dsl.errors import excerpt

    if (obstacle := analysis.obstacle) is None:
        inputs = ", ".join(analysis.inputs)
        return [f"{analysis.name}: its prefix depends on {inputs}, and a server can cache it"]
    head = f"{analysis.name}: its prefix cannot be cached, so a server infers it in full"
    return [f"{head}: {obstacle.cause}", *excerpt(obstacle.span)]


def _prefix_fields(analysis: "Analysis") -> dict[str, object]:
    obstacle = analysis.obstacle
    why = {} if obstacle is None else {"reason": obstacle.cause, "line": obstacle.span.line}
    return {"inputs": analysis.inputs, "cached": obstacle is None, **why}


def _rounding_advice(program: "Program") -> list[str]:
    nearest = (x for x in program.tables if x.rounding == "nearest" and not x.frozen)
    names = [table.name for table in nearest if table.dtype == "bf16"]
    advice = "bf16 loses an update below about 1/256 of a weight; consider `rounding = stochastic`"
    return [f"note: {_some(names)}: {advice}"] if names else []


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"


def _sharding_lines(tables: dict[str, dict[str, str]]) -> list[str]:
    """One line for all the tables of which the same is said."""
    alike = defaultdict(list)
    for name, choice in tables.items():
        alike["shard = {shard}, send = {send} ({reason})".format(**choice)].append(name)
        alike["store = {store} ({store_reason})".format(**choice)].append(name)
    lines = []
    for way, names in list(alike.items())[:MAX_LINES]:
        lines.append(f"{_some(names)}: {way}")
    return [*lines, "and more, which --json lists"] if len(alike) > MAX_LINES else lines
