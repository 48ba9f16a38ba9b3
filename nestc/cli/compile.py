from pathlib import Path
from typing import Annotated

import typer

from nestc.cli.options import AsJson, ClusterFile, PlanFile, ProgramFile, Settings, overrides
from nestc.cli.output import show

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
    from nestc.scheduler.reasons import sharding_fields, sharding_lines

    package = compile_program(program, plan, read_cluster(cluster))
    folder = package.write(output)
    figures = ", ".join(f"{key} = {str(value).lower()}" for key, value in package.summary.items())
    lines = [f"proved and wrote {folder}", figures, *sharding_lines(package.sharding)]
    fields = {"name": package.name, "package": str(folder), "proved": True, **package.summary}
    show("\n  ".join(lines), fields | {"tables": sharding_fields(package.sharding)}, as_json)
