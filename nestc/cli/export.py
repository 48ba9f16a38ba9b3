import os
from pathlib import Path
from typing import Annotated

from typer import Option

from nestc.cli.job_options import Trained
from nestc.cli.launch import run_job
from nestc.cli.options import AsJson, ProgramFile, Settings, overrides
from nestc.cli.output import show, torchrun_rank
from nestc.cli.predict import Only, trained_program
from nestc_runtime.core.whole_files import whole_folder, write_texts
from nestc_runtime.errors import NestError
from nestc_runtime.job.tasks import Export

Folder = Annotated[Path, Option("-o", "--output", metavar="DIR", help="Write to DIR/NAME.")]


def export(
    file: ProgramFile,
    checkpoint: Trained,
    output: Folder,
    only: Only = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a trained program as safetensors and a plain nn.Module that needs no nestc."""
    if torchrun_rank() is not None:
        raise NestError("export is one process's work; run it without torchrun")
    package = trained_program(file, overrides(settings), checkpoint, only)
    from nestc_codegen.standalone import WEIGHTS, standalone

    target = output.expanduser() / package.name
    try:
        if os.path.lexists(target) and not (target / WEIGHTS).exists() and any(target.iterdir()):
            raise NestError(f"{target} exists and is not an exported model; choose another folder")
        with whole_folder(target) as draft:
            write_texts(standalone(package.files), draft)
            task = Export(str(checkpoint.expanduser()), str(draft / WEIGHTS), all_tables=not only)
            report = run_job(file, package, task, 1, "cpu") or {}
    except OSError as error:
        raise NestError(f"cannot write {target}: {error.strerror or error}") from error
    fields = {"name": package.name, "output": str(target)} | report
    show(f"wrote {target}, with the weights of {report['checkpoint']}", fields, as_json)
