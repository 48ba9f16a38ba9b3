from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from nestc.cli.options import AsJson, ClusterFile, PlanFile, ProgramFile, Settings, overrides
from nestc.cli.output import show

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

    package = compile_program(program, plan, read_cluster(cluster))
    folder = package.write(output)
    figures = ", ".join(f"{key} = {str(value).lower()}" for key, value in package.summary.items())
    tables = {name: c.way._asdict() | {"reason": c.reason} for name, c in package.sharding.items()}
    lines = [f"proved and wrote {folder}", figures, *_sharding_lines(tables)]
    fields = {"name": package.name, "package": str(folder), "proved": True, **package.summary}
    show("\n  ".join(lines), fields | {"tables": tables}, as_json)


def _sharding_lines(tables: dict[str, dict[str, str]]) -> list[str]:
    """One line for all the tables of which the same is said."""
    alike = defaultdict(list)
    for name, choice in tables.items():
        alike["shard = {shard}, send = {send} ({reason})".format(**choice)].append(name)
    lines = []
    for way, names in list(alike.items())[:MAX_LINES]:
        some = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
        lines.append(f"{some}: {way}")
    return [*lines, "and more, which --json lists"] if len(alike) > MAX_LINES else lines
