"""`nestc eval` and `nestc predict`: the commands that run a trained program on some data."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nestc.cli.launch import local_ranks, run_job
from nestc.cli.machines import compile_for, job_clusters
from nestc.cli.options import (
    DATA_HELP,
    AsJson,
    Device,
    Header,
    JobClusterFile,
    ProgramFile,
    Quote,
    Ranks,
    Settings,
    Trained,
    overrides,
    text_options,
)
from nestc.cli.output import count, show, show_note, torchrun_rank
from nestc_runtime.checkpoints.reading import open_checkpoint
from nestc_runtime.core.whole_files import whole_file
from nestc_runtime.data.paths import local_files
from nestc_runtime.errors import NestError
from nestc_runtime.job.tasks import Evaluation, Inference

if TYPE_CHECKING:
    from nestc.compiler import Package
    from nestc_dsl import Program

Sources = Annotated[list[str], Option("--data", metavar="PATH", help=f"{DATA_HELP} Repeatable.")]
Output = Annotated[Path, Option("-o", "--output", metavar="OUT", help="A .parquet or .csv file.")]
Keep = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Copy this column of the data beside the outputs. Repeatable."),
]
Only = Annotated[
    list[str] | None,
    Option(metavar="OUTPUT", help="Just this output, from the inputs that it reads. Repeatable."),
]


def evaluate(
    file: ProgramFile,
    checkpoint: Trained,
    data: Sources,
    header: Header = None,
    quote: Quote = None,
    ranks: Ranks = None,
    device: Device = "auto",
    cluster: JobClusterFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Report a trained program's metrics on some data. Nothing is written."""
    from nestc_dsl import load

    processes, program = local_ranks(ranks), load(file, overrides(settings))
    if not program.metrics:
        raise NestError(f"{file} has nothing to evaluate; add a line `metric NAME = auc(...)`")
    local_files(data, show_note)  # a missing file need not wait for torch
    open_checkpoint(checkpoint.expanduser())  # the ranks choose for themselves: a run may go on
    packages = compile_for(job_clusters(cluster, processes, device), program)
    task = Evaluation(str(checkpoint.expanduser()), data, **text_options(header, quote))
    if report := run_job(file, packages, task, processes, device):
        width = max(map(len, report["metrics"]))
        lines = [f"evaluated {report['checkpoint']} on {count(report['samples'], 'sample')}"]
        lines += [f"  {name:{width}}  {value:.4f}" for name, value in report["metrics"].items()]
        show("\n".join(lines), report, as_json)


def predict(
    file: ProgramFile,
    checkpoint: Trained,
    data: Sources,
    output: Output,
    keep: Keep = None,
    only: Only = None,
    header: Header = None,
    quote: Quote = None,
    ranks: Ranks = None,
    device: Device = "auto",
    cluster: JobClusterFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a trained program's outputs for each row of some data, in their order."""
    processes, output = local_ranks(ranks), output.expanduser()
    if output.suffix.lower() not in (".parquet", ".csv") or output.is_dir():
        raise typer.BadParameter("it must be a file ending in .parquet or .csv", param_hint="'-o'")
    if any(output.exists() and output.samefile(path) for path in local_files(data, show_note)):
        raise NestError(f"{output} is among the data, and would be overwritten")
    kept = list(dict.fromkeys(keep or ()))
    program = _with_outputs(file, overrides(settings), checkpoint, only, kept)
    packages = compile_for(job_clusters(cluster, processes, device), program)
    with nullcontext(output) if torchrun_rank() else whole_file(output) as draft:
        reading = text_options(header, quote)
        task = Inference(str(checkpoint.expanduser()), data, str(draft), kept, **reading)
        report = run_job(file, packages, task, processes, device)
    if report:
        rows = count(report["samples"], "row")
        text = f"wrote {output}: {rows}, predicted with {report['checkpoint']}"
        show(text, report | {"output": str(output)}, as_json)


def trained_program(
    file: Path, settings: Mapping[str, str], checkpoint: Path, only: Sequence[str] | None = None
) -> "Package":
    """Compiles a program with `only` some outputs, once the folder is seen to hold a checkpoint."""
    program = _with_outputs(file, settings, checkpoint, only)
    from nestc.compiler import compile_program

    return compile_program(program)


def _with_outputs(
    file: Path,
    settings: Mapping[str, str],
    checkpoint: Path,
    only: Sequence[str] | None,
    kept: Sequence[str] = (),
) -> "Program":
    from nestc_dsl import load
    from nestc_dsl.errors import nearest

    program = load(file, settings)
    if not program.outputs:
        raise NestError(f"{file} has nothing to predict; add a line `output NAME = EXPRESSION`")
    names = [output.name for output in program.outputs]
    for name in (name for name in only or () if name not in names):
        problem = f"there is no output `{name}`; {nearest(name, names) or 'see the program'}"
        raise typer.BadParameter(problem, param_hint="'--only'")
    for name in (name for name in kept if name in (only or names)):
        problem = f"an output is named `{name}` too; rename it, which no checkpoint minds"
        raise typer.BadParameter(problem, param_hint="'--keep'")
    outputs = tuple(output for output in program.outputs if output.name in (only or names))
    open_checkpoint(checkpoint.expanduser())  # the ranks choose for themselves: a run may go on
    return replace(program, outputs=outputs)
