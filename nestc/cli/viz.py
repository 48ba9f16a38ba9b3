import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nestc.cli.options import AsJson, ClusterFile, PlanFile, Settings, overrides
from nestc.cli.output import check_writable, is_picture, show, show_note, torchrun_rank
from nestc.cli.simulate import Costs
from nestc.cli.study import Workers

if TYPE_CHECKING:
    from nestc.compiler import Package
    from nestc.drawing.model import Drawing
    from nestc_dsl.program import Program

File = Annotated[
    Path, typer.Argument(metavar="FILE", help="A .nest program, a .plan file or a .json trace.")
]
Output = Annotated[
    Path | None,
    Option("-o", "--output", metavar="OUT", help="A .html, .svg or .json file; else the terminal."),
]
Steps = Annotated[int | None, Option(metavar="N", min=1, help="How many steps to show.")]
First = Annotated[
    int | None, Option("--from", metavar="STEP", min=0, help="The first step to show of a trace.")
]


def viz(
    file: File,
    output: Output = None,
    costs: Costs = None,
    cluster: ClusterFile = None,
    workers: Workers = None,
    steps: Steps = None,
    first: First = None,
    plan: PlanFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Draw a schedule, the counterexample to one, or a trace."""
    check_writable(output, [file, cluster, plan, Path(costs) if costs else None])
    if output is not None and not (is_picture(output) or output.suffix.lower() == ".json"):
        raise typer.BadParameter("it must end in .html, .svg or .json", param_hint="'--output'")
    for_programs = {"cluster": cluster, "workers": workers, "plan": plan, "set": settings}
    match file.suffix.lower():
        case ".json":
            _refuse("a trace", {"costs": costs, **for_programs})
            drawing = _of_trace(file, steps, first)
        case ".plan":
            _refuse("a .plan file", {"from": first, **for_programs})
            drawing = _of_plan(file, costs, steps)
        case _:
            _refuse("a program", {"from": first})
            if costs is not None:
                _refuse("--costs", {"cluster": cluster})
            drawing = _of_program(file, settings, plan, costs, cluster, workers, steps)
    if output is None:
        _print(drawing, as_json)
        return
    from nestc.drawing.files import write_drawing

    write_drawing(drawing, output)
    wrong = drawing.counterexample
    summary = f"wrote {output}" + (f"; the plan is refuted: {wrong.summary}" if wrong else "")
    show(summary, drawing.to_json() | {"output": str(output)}, as_json)


@contextmanager
def trace_file(out: Path | None) -> Iterator[Path | None]:
    """The path for rank 0's JSON trace. If `out` is a picture, `draw_trace` makes it from that."""
    if out is None or not is_picture(out):
        yield out
        return
    with tempfile.TemporaryDirectory(prefix="nestc-") as scratch:
        yield Path(scratch) / "trace.json"


def draw_trace(trace: Path, out: Path, program: "Program", package: "Package") -> None:
    from nestc.drawing.files import write_drawing
    from nestc.drawing.subjects import from_trace
    from nestc_runtime.plan.timeline.chrome import read_trace

    drawing = from_trace(read_trace(trace), program)
    write_drawing(replace(drawing, sharding=package.sharding), out.expanduser())


def _refuse(beside: str, options: dict[str, object]) -> None:
    for name in (name for name, value in options.items() if value is not None):
        raise typer.BadParameter(f"it cannot go with {beside}", param_hint=f"'--{name}'")


def _of_trace(file: Path, steps: int | None, first: int | None) -> "Drawing":
    from nestc.drawing.subjects import from_trace
    from nestc_runtime.plan.timeline.chrome import read_trace

    return from_trace(read_trace(file), None, steps, first)


def _of_plan(file: Path, costs: str | None, steps: int | None) -> "Drawing":
    from nestc.drawing.subjects import of_plan
    from nestc.simulator.costs import read_costs
    from nestc_runtime.plan import read_plan

    return of_plan(read_plan(file), None if costs is None else read_costs(costs), steps)


def _of_program(
    file: Path,
    settings: list[str] | None,
    plan: Path | None,
    costs: str | None,
    cluster: Path | None,
    workers: int | None,
    steps: int | None,
) -> "Drawing":
    from nestc.cluster import read_cluster
    from nestc_dsl import load

    program, machines = load(file, overrides(settings)), read_cluster(cluster)
    from nestc.drawing.subjects import NOMINAL_COSTS, of_program
    from nestc.simulator.costs import read_costs
    from nestc.simulator.memory import DoesNotFit

    machines = replace(machines, workers=workers or machines.workers)
    stated = None if costs is None else read_costs(costs)
    try:
        drawing = of_program(program, plan, machines, stated, steps)
    except DoesNotFit:
        if cluster is not None:
            raise
        show_note("this does not fit the default machines; give --cluster or --costs for its times")
        return of_program(program, plan, machines, NOMINAL_COSTS, steps)
    if cluster is None and costs is None and not drawing.counterexample:
        show_note("there is no --cluster or --costs, so the times are for the default machines")
    return drawing


def _print(drawing: "Drawing", as_json: bool) -> None:
    from rich.console import Console

    from nestc.drawing.terminal import ASCII, terminal_text

    console = Console(file=sys.stdout, soft_wrap=True)
    text = terminal_text(drawing, console.width)
    if as_json:
        show("", drawing.to_json() | {"drawing": text.plain}, as_json)
    elif not torchrun_rank():
        if console.options.ascii_only:
            text.plain = text.plain.translate(ASCII).encode("ascii", "replace").decode()
        console.print(text)
