import importlib.util
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nestc.cli.job_options import DATA_HELP, Device, Ranks
from nestc.cli.launch import local_ranks, run_job
from nestc.cli.options import AsJson, ClusterFile, PlanFile, ProgramFile, Settings, overrides
from nestc.cli.output import count, show, show_note
from nestc.cli.results import check_writable
from nestc.cli.viz import drawn_afterwards
from nestc_runtime.data.files import find_files
from nestc_runtime.errors import NestError
from nestc_runtime.job.folder import Report
from nestc_runtime.job.tasks import KEEP, Training
from nestc_runtime.plan.timeline import Breakdown

Data = Annotated[str | None, Option(metavar="PATH", help=f"{DATA_HELP} Generated if left out.")]
Eval = Annotated[str | None, Option("--eval", metavar="PATH", help="Data for the metrics.")]
Epochs = Annotated[int, Option(metavar="N", min=1, help="Passes over the data.")]
Seed = Annotated[int, Option(metavar="N", min=0, help="Decides all that is random in the run.")]
Shuffle = Annotated[bool, Option("--shuffle", help="Shuffle the rows, anew in each epoch.")]
Checkpoints = Annotated[
    Path | None, Option(metavar="DIR", help="Save here, and resume from what is here.")
]
SaveEvery = Annotated[
    str | None,
    Option(metavar="PERIOD", help="Steps (500) or time (30s, 10m, 2h). Else 10m and each epoch."),
]
Keep = Annotated[
    int | None, Option(metavar="N", min=1, help=f"Checkpoints to keep; {KEEP} if left out.")
]
RestartData = Annotated[
    bool, Option("--restart-data", help="If the data has changed mid-epoch, begin it anew.")
]
Timeout = Annotated[
    float | None,
    Option(metavar="SECONDS", min=0.001, help="When a silent rank is lost; 1800 if left out."),
]
TensorBoard = Annotated[Path | None, Option(metavar="DIR", help="Log curves for TensorBoard here.")]
Trace = Annotated[
    Path | None, Option(metavar="OUT", help="The last steps' timeline: .html, .svg or .json.")
]

_SECONDS = {"s": 1, "m": 60, "h": 3600}


def train(
    file: ProgramFile,
    data: Data = None,
    held_out: Eval = None,
    epochs: Epochs = 1,
    ranks: Ranks = None,
    seed: Seed = 0,
    shuffle: Shuffle = False,
    device: Device = "auto",
    checkpoint: Checkpoints = None,
    save_every: SaveEvery = None,
    keep: Keep = None,
    restart_data: RestartData = False,
    timeout: Timeout = None,
    tensorboard: TensorBoard = None,
    trace: Trace = None,
    plan: PlanFile = None,
    cluster: ClusterFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Compile a program, train it, and report its loss and metrics."""
    from nestc.cluster import read_cluster
    from nestc_dsl import load

    processes = local_ranks(ranks)
    if checkpoint is None:
        _refuse_without_checkpoint(save_every=save_every, keep=keep, restart_data=restart_data)
    save_steps, save_seconds = _period(save_every)
    task = Training(
        *(data, held_out, epochs, seed, shuffle),
        checkpoints=_text(checkpoint),
        save_steps=save_steps,
        save_seconds=save_seconds,
        keep=keep or KEEP,
        restart_data=restart_data,
        tensorboard=_text(tensorboard),
    )
    program = load(file, overrides(settings))
    check_writable(trace, [file, plan, cluster, *_check_early(task)])
    from nestc.compiler import compile_program

    package = compile_program(program, plan, read_cluster(cluster))
    if data is None:
        show_note("there is no --data, so this trains on generated data")
    if held_out is not None and not program.metrics:
        show_note("the program has no `metric`, so --eval is not read")
    with drawn_afterwards(trace, program, package) as written:
        task = replace(task, trace=_text(written))
        report = run_job(file, package, task, processes, device, timeout)
    if report:
        fields = report | {"generated": data is None}
        show(_summary(package.name, report, data is None and held_out is None), fields, as_json)


def _refuse_without_checkpoint(**options: object) -> None:
    for name in (name for name, value in options.items() if value):
        option = name.replace("_", "-")
        raise typer.BadParameter("it needs --checkpoint", param_hint=f"'--{option}'")


def _period(text: str | None) -> tuple[int | None, float | None]:
    """In steps, or else in seconds."""
    if text is None:
        return None, None
    found = re.fullmatch(r"([0-9]+)|([0-9]*\.?[0-9]+) ?([smh])", text.strip())
    if not found or not float(found[1] or found[2]):
        problem = f"`{text}` is neither a number of steps nor a time such as 30s, 10m or 2h"
        raise typer.BadParameter(problem, param_hint="'--save-every'")
    return (int(found[1]), None) if found[1] else (None, float(found[2]) * _SECONDS[found[3]])


def _text(path: Path | None) -> str | None:
    return None if path is None else str(path.expanduser())


def _check_early(task: Training) -> list[Path]:
    """These mistakes need not wait for torch. Gives the data's files."""
    files = [
        path for each in (task.data, task.eval) if each is not None for path in find_files(each)
    ]
    if task.tensorboard is not None and not importlib.util.find_spec("tensorboard"):
        raise NestError("--tensorboard needs TensorBoard: pip install tensorboard")
    return files


def _summary(name: str, report: Report, generated: bool) -> str:
    done = f"{count(report['steps'], 'step')}, {count(report['samples'], 'sample')}"
    time = f"{report['seconds']:.1f} s"
    if report["resumed_at"]:
        time += f" since resuming at step {report['resumed_at']:,}"
    lines = [f"trained {name} on {count(report['ranks'], 'rank')}: {done}, {time}"]
    metrics = report["metrics"]
    width = max(map(len, ["loss", *metrics]))
    lines.append(f"  {'loss':{width}}  {report['loss']:.4f}  (last step)")
    source = "  (held-out generated data)" if generated else ""
    lines += [f"  {key:{width}}  {value:.4f}{source}" for key, value in metrics.items()]
    if "trace" in report:
        traced = Breakdown.from_json(report["trace"])
        lines += [f"a traced step takes {traced.step_ms:,.2f} ms:", str(traced)]
    return "\n".join(lines)
