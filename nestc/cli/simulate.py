from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nestc.cli.options import AsJson, ClusterFile, PlanFile, Settings, overrides
from nestc.cli.output import count, show, show_note
from nestc.cluster import GB, MAX_WORKERS, Cluster, read_cluster
from nestc_runtime.errors import NestError

if TYPE_CHECKING:
    from nestc.simulator.prediction import Prediction, Simulator
    from nestc_dsl.program import Program

File = Annotated[
    Path, typer.Argument(metavar="FILE", help="A .nest program or, with --costs, a .plan file.")
]
Costs = Annotated[
    str | None,
    Option(
        metavar="JSON", help="A step's milliseconds for each stage: a file, or the JSON itself."
    ),
]
Workers = Annotated[
    int | None, Option(metavar="N", min=1, max=MAX_WORKERS, help="If not the cluster's number.")
]
Plot = Annotated[Path | None, Option(metavar="SVG", help="Plot scaling up to that many workers.")]
Trace = Annotated[Path | None, Option(metavar="OUT", help="Write the timeline as a Chrome trace.")]


def simulate(
    file: File,
    costs: Costs = None,
    cluster: ClusterFile = None,
    workers: Workers = None,
    plot: Plot = None,
    trace: Trace = None,
    plan: PlanFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Predict a step's time, what limits it, and each worker's memory."""
    from nestc.simulator.prediction import Simulator
    from nestc_dsl import load
    from nestc_runtime.timeline import write_trace

    if costs is not None and (cluster or plot):
        other = "--cluster" if cluster else "--plot"
        raise typer.BadParameter(f"it cannot go with {other}", param_hint="'--costs'")
    simulator = Simulator(machines(cluster, workers))
    fields: dict[str, object] = {}
    if costs is not None:
        prediction, title = _from_costs(simulator, file, costs, plan, settings), "from its costs"
    elif file.suffix.lower() == ".plan":
        raise typer.BadParameter("a .plan file needs --costs, or give it to a program with --plan")
    else:
        program = load(file, overrides(settings))
        note_assumptions(simulator, program, cluster)
        prediction, workers = simulator.predict(program, plan), simulator.cluster.workers
        rate = 1000 * program.train.batch / prediction.step_ms
        title = f"on {count(workers, 'worker')}"
        fields = {"workers": workers, "samples_per_second": rate}
        if plot is not None:
            fields |= {"scaling": _plot(simulator, program, plan, plot)}
    if trace is not None:
        write_trace(prediction.timeline.between(0, prediction.steady[-1]), trace)
    show(_report(prediction, title), prediction.to_json() | fields, as_json)


def machines(file: Path | None, workers: int | None) -> Cluster:
    cluster = read_cluster(file)
    return replace(cluster, workers=workers or cluster.workers)


def note_assumptions(simulator: "Simulator", program: "Program", file: Path | None) -> None:
    batch, workers = program.train.batch, simulator.cluster.workers
    if file is None:
        show_note("there is no --cluster, so this is for the default machines")
    if batch < workers:
        show_note(f"`batch` is global: {batch:,} samples leave some of {workers:,} workers idle")
    if program.modules:
        show_note("what a `module` computes is unknown, and is left out of the dense time")


def _from_costs(
    simulator: "Simulator", file: Path, source: str, plan: Path | None, settings: list[str] | None
) -> "Prediction":
    from nestc.compiler import prove_file
    from nestc.simulator.costs import read_costs, work_from
    from nestc.simulator.prediction import predict
    from nestc_dsl import load
    from nestc_runtime.plan import read_plan

    costs = read_costs(source)
    if file.suffix.lower() == ".plan":
        prove_file(file, overrides(settings))
        prediction = predict(alone := read_plan(file), work_from(costs, alone))
    else:
        prediction = simulator.from_costs(load(file, overrides(settings)), costs, plan)
    for kind, ms in costs.items():
        if ms and not prediction.timeline.plan.of_kind(kind):
            show_note(f"this schedule has no `{kind}`, so its {ms:g} ms are not spent")
    return prediction


def _plot(
    simulator: "Simulator", program: "Program", plan: Path | None, path: Path
) -> list[dict[str, float]]:
    from nestc.simulator.scaling import plot, scaling, unpipelined

    points = scaling(simulator, program, plan)
    curves = {"this schedule": points, "unpipelined": scaling(simulator, unpipelined(program))}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(plot(program.name, curves), encoding="utf-8")
    except OSError as error:
        raise NestError(f"cannot write {path}: {error.strerror}") from error
    return list(map(asdict, points))


def _report(prediction: "Prediction", title: str) -> str:
    step_ms, name = prediction.step_ms, prediction.timeline.plan.name
    lines = [f"simulated {name} {title}: {step_ms:,.2f} ms a step", str(prediction.breakdown)]
    if prediction.limit is not None:
        busiest = sorted(prediction.busy.items(), key=lambda item: -item[1])
        busy = ", ".join(f"{resource} {ms / step_ms:.0%}" for resource, ms in busiest)
        lines.append(f"limited by {prediction.limit} (busy: {busy})")
    if (memory := prediction.memory) is not None:
        for place, parts in (("device", memory.device), ("host", memory.host)):
            listed = ", ".join(f"{name} {_size(size)}" for name, size in parts.items() if size)
            lines.append(f"{place} memory of a worker: {_size(sum(parts.values()))} ({listed})")
    return "\n".join(lines)


def _size(size: float) -> str:
    return f"{size / GB:,.1f} GB" if size >= GB else f"{1000 * size / GB:,.1f} MB"
