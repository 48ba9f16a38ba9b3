import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nestc.cli.launch import run_job
from nestc.cli.options import AsJson, PlanFile, ProgramFile, Settings, overrides
from nestc.cli.output import count, show, show_note, torchrun_rank
from nestc_runtime.data.files import find_files
from nestc_runtime.job.folder import Job, JobFolder, Report

_PATH = "Parquet or delimited text: a file, a folder or a quoted glob."
Data = Annotated[str | None, Option(metavar="PATH", help=f"{_PATH} Generated if left out.")]
Eval = Annotated[str | None, Option("--eval", metavar="PATH", help="Data for the metrics.")]
Epochs = Annotated[int, Option(metavar="N", min=1, help="Passes over the data.")]
Ranks = Annotated[
    int | None, Option(metavar="N", min=1, help="Processes on this machine; one if left out.")
]
Seed = Annotated[int, Option(metavar="N", min=0, help="Decides all that is random in the run.")]
Shuffle = Annotated[bool, Option("--shuffle", help="Shuffle the rows, anew in each epoch.")]
Device = Annotated[str, Option(metavar="D", help="The device of the generated Trainer.")]


def train(
    file: ProgramFile,
    data: Data = None,
    held_out: Eval = None,
    epochs: Epochs = 1,
    ranks: Ranks = None,
    seed: Seed = 0,
    shuffle: Shuffle = False,
    device: Device = "auto",
    plan: PlanFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Compile a program, train it, and report its loss and metrics."""
    from nestc_dsl import load

    processes = _processes(ranks)
    program = load(file, overrides(settings))
    for source in (data, held_out):
        if source is not None:
            find_files(source)  # a mistyped path need not wait for torch
    from nestc.compiler import compile_program

    package = compile_program(program, plan)
    if data is None:
        show_note("there is no --data, so this trains on generated data")
    if held_out is not None and not program.metrics:
        show_note("the program has no `metric`, so --eval is not read")
    module_folders = [str(Path.cwd()), str(file.resolve().parent)]
    with tempfile.TemporaryDirectory(prefix="nestc-", ignore_cleanup_errors=True) as scratch:
        folder, written = JobFolder(Path(scratch)), str(package.write(Path(scratch) / "package"))
        folder.put_job(Job(written, module_folders, data, held_out, epochs, seed, shuffle, device))
        report = run_job(folder, processes)
    if report:
        fields = asdict(report) | {"generated": data is None}
        show(_summary(package.name, report, data is None and held_out is None), fields, as_json)


def _processes(ranks: int | None) -> int:
    """How many ranks this command starts: under torchrun, only its own."""
    if torchrun_rank() is None:
        return ranks or 1
    if ranks not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise typer.BadParameter(f"torchrun has started {started}", param_hint="'--ranks'")
    return 1


def _summary(name: str, report: Report, generated: bool) -> str:
    done = f"{count(report.steps, 'step')}, {count(report.samples, 'sample')}"
    lines = [f"trained {name} on {count(report.ranks, 'rank')}: {done}, {report.seconds:.1f} s"]
    width = max(map(len, ["loss", *report.metrics]))
    lines.append(f"  {'loss':{width}}  {report.loss:.4f}  (last step)")
    source = "  (held-out generated data)" if generated else ""
    lines += [f"  {key:{width}}  {value:.4f}{source}" for key, value in report.metrics.items()]
    return "\n".join(lines)
