from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nestc.cli.options import (
    AsJson,
    ClusterFile,
    Device,
    Header,
    PlanFile,
    Quote,
    Ranks,
    Settings,
    overrides,
    text_options,
)
from nestc.cli.output import check_writable, count, is_picture, show, show_note
from nestc.cli.study import Calibrate, Data, Sources, Workers
from nestc.cluster import GB
from nestc_runtime.core.whole_files import write_text

if TYPE_CHECKING:
    from nestc.simulator.estimate import Estimate
    from nestc.simulator.prediction import Simulator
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
Plot = Annotated[Path | None, Option(metavar="SVG", help="Plot scaling up to that many workers.")]
Trace = Annotated[Path | None, Option(metavar="OUT", help="Write the timeline as a Chrome trace.")]


def simulate(
    file: File,
    costs: Costs = None,
    cluster: ClusterFile = None,
    workers: Workers = None,
    data: Data = None,
    calibrate: Calibrate = False,
    header: Header = None,
    quote: Quote = None,
    ranks: Ranks = None,
    device: Device = "auto",
    plot: Plot = None,
    trace: Trace = None,
    plan: PlanFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Predict a step's time, what limits it, and each worker's memory."""
    from nestc_dsl import load
    from nestc_runtime.plan.timeline.chrome import trace_text

    sources = Sources(cluster, workers, data, calibrate, ranks, device, text_options(header, quote))
    inputs = [file, cluster, plan, *(Path(each) for each in (costs, data) if each)]
    for result in (plot, trace):
        check_writable(result, inputs)
    if is_picture(trace):
        raise typer.BadParameter("it writes JSON; `nestc viz` draws", param_hint="'--trace'")
    fields: dict[str, object] = {}
    if costs is not None:
        _refuse_beside_costs(cluster=cluster, data=data, calibrate=calibrate, plot=plot)
        prediction, title = _from_costs(sources, file, costs, plan, settings), "from its costs"
    elif file.suffix.lower() == ".plan":
        raise typer.BadParameter("a .plan file needs --costs, or give it to a program with --plan")
    else:
        program = load(file, overrides(settings))
        if (simulator := sources.simulator(file, program)) is None:
            return
        prediction, workers = simulator.predict(program, plan), simulator.cluster.workers
        rate = 1000 * program.train.batch / prediction.step_ms
        title = f"on {count(workers, 'worker')}"
        fields = {"workers": workers, "samples_per_second": rate}
        if plot is not None:
            fields |= {"scaling": _plot(simulator, program, plan, plot)}
    if trace is not None:
        write_text(trace_text(prediction.timeline.between(0, prediction.steady[-1])), trace)
    show(_report(prediction, title), prediction.to_json() | fields, as_json)


def _refuse_beside_costs(**options: object) -> None:
    for name in (name for name, value in options.items() if value):
        raise typer.BadParameter(f"it cannot go with --{name}", param_hint="'--costs'")


def _from_costs(
    sources: Sources, file: Path, source: str, plan: Path | None, settings: list[str] | None
) -> "Estimate":
    from nestc.compiler import prove_file
    from nestc.simulator.costs import read_costs, work_from
    from nestc.simulator.estimate import predict
    from nestc.simulator.prediction import Simulator
    from nestc_dsl import load
    from nestc_runtime.plan import read_plan

    costs = read_costs(source)
    if file.suffix.lower() == ".plan":
        prove_file(file, overrides(settings))
        prediction = predict(alone := read_plan(file), work_from(costs, alone))
    else:
        program = load(file, overrides(settings))
        prediction = Simulator(sources.machines()).from_costs(program, costs, plan)
    for kind, ms in costs.items():
        if ms and not prediction.timeline.plan.of_kind(kind):
            show_note(f"this schedule has no `{kind}`, so its {ms:g} ms are not spent")
    return prediction


def _plot(
    simulator: "Simulator", program: "Program", plan: Path | None, path: Path
) -> list[dict[str, float]]:
    from nestc.drawing.curves import scaling_svg
    from nestc.simulator.prediction import scaling, unpipelined

    points = scaling(simulator, program, plan)
    curves = {"this schedule": points, "unpipelined": scaling(simulator, unpipelined(program))}
    write_text(f"{scaling_svg(program.name, curves)}\n", path)
    return list(map(asdict, points))


def _report(prediction: "Estimate", title: str) -> str:
    step_ms, name = prediction.step_ms, prediction.timeline.plan.name
    lines = [f"simulated {name} {title}: {step_ms:,.2f} ms a step", str(prediction.breakdown)]
    if prediction.limit is not None:
        busiest = sorted(prediction.busy.items(), key=lambda item: -item[1])
        busy = ", ".join(f"{resource} {ms / step_ms:.0%}" for resource, ms in busiest)
        lines.append(f"limited by {prediction.limit} (busy: {busy})")
    if (memory := prediction.memory) is not None:
        for place, parts in (("device", memory.device), ("host", memory.host)):
            listed = ", ".join(f"{name} {_size(size)}" for name, size in parts.items() if size)
            if parts:  # a CPU has no memory but its host's
                lines.append(f"{place} memory of a worker: {_size(sum(parts.values()))} ({listed})")
    return "\n".join(lines)


def _size(size: float) -> str:
    return f"{size / GB:,.1f} GB" if size >= GB else f"{1000 * size / GB:,.1f} MB"
