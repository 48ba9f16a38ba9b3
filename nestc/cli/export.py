"""`nestc export`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from nestc.cli.job_options import Trained
from nestc.cli.launch import run_job
from nestc.cli.options import AsJson, ProgramFile, Settings, overrides
from nestc.cli.output import show, torchrun_rank
from nestc.cli.predict import Only, trained_program
from nestc_runtime.checkpoints.series import Series, is_step_name
from nestc_runtime.core.whole_files import whole_folder, write_texts
from nestc_runtime.errors import NestError, StateError
from nestc_runtime.job.tasks import Export

Folder = Annotated[Path, Option("-o", "--output", metavar="DIR", help="Write to DIR/NAME.")]
Since = Annotated[
    int | None,
    Option(metavar="STEP", min=0, help="Write only what has changed since that checkpoint."),
]

_CHANGES = "changes-{}-{}.safetensors"


def export(
    file: ProgramFile,
    checkpoint: Trained,
    output: Folder,
    only: Only = None,
    since: Since = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a trained program as safetensors and a plain nn.Module that needs no nestc."""
    if torchrun_rank() is not None:
        raise NestError("export is one process's work; run it without torchrun")
    checkpoint = checkpoint.expanduser()
    package = trained_program(file, overrides(settings), checkpoint, only)
    earlier = None if since is None else str(_at_step(checkpoint, since))
    from nestc_codegen.standalone import WEIGHTS, standalone

    target = output.expanduser() / package.name
    with whole_folder(target) as draft:
        _refuse_foreign(target, draft, WEIGHTS)
        task = Export(str(checkpoint), str(draft / WEIGHTS), all_tables=not only, since=earlier)
        report = run_job(file, package, task, 1, "cpu") or {}
        if since is None:
            write_texts(standalone(package.files), draft)
            text = f"wrote {target}, with the weights of {report['checkpoint']}"
        else:
            name = _CHANGES.format(since, report["steps"])
            (draft / WEIGHTS).rename(draft / name)
            report |= {"since": since, "changes": str(target / name)}
            text = f"wrote {target / name}; an exported model takes it up with `apply_changes`"
    show(text, {"name": package.name, "output": str(target)} | report, as_json)


def _at_step(given: Path, steps: int) -> Path:
    run = given.resolve().parent if is_step_name(given.resolve().name) else given
    try:
        return Series(run).at_step(steps)
    except StateError as error:
        raise StateError(f"cannot export the changes in {run}: {error}") from error


def _refuse_foreign(target: Path, draft: Path, weights: str) -> None:
    if os.path.lexists(target) and not (target / weights).exists():
        own = {draft, *target.glob(_CHANGES.format("*", "*"))}
        if not own.issuperset(target.iterdir()):
            raise NestError(f"{target} exists and is not an exported model; choose another folder")
