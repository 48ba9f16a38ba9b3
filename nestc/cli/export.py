"""`nestc export`."""

import importlib.util
import os
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from nestc.cli.launch import run_job
from nestc.cli.options import AsJson, ProgramFile, Settings, Trained, overrides
from nestc.cli.output import show, torchrun_rank
from nestc.cli.predict import Only, trained_program
from nestc_runtime.checkpoints.series import Series, is_step_name
from nestc_runtime.core.whole_files import whole_folder, write_texts
from nestc_runtime.errors import NestError, StateError
from nestc_runtime.job.folder import Report
from nestc_runtime.job.tasks import Export


class Format(StrEnum):
    PACKAGE = "package"
    PT2 = "pt2"
    ONNX = "onnx"


class Rows(StrEnum):
    INT8 = "int8"


Folder = Annotated[
    Path,
    Option("-o", "--output", metavar="DIR", help="Write DIR/NAME, DIR/NAME.pt2 or DIR/NAME.onnx."),
]
Form = Annotated[Format, Option("--format", help="A Python package, or a graph of tensors alone.")]
Tables = Annotated[
    Rows | None, Option(help="Keep rows in 8 bits, with a scale and an offset each.")
]
Since = Annotated[
    int | None,
    Option(metavar="STEP", min=0, help="Write only what has changed since that checkpoint."),
]

_CHANGES = "changes-{}-{}.safetensors"


def export(
    file: ProgramFile,
    checkpoint: Trained,
    output: Folder,
    form: Form = Format.PACKAGE,
    only: Only = None,
    tables: Tables = None,
    since: Since = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a trained program as a plain nn.Module, or a pt2 or ONNX graph, that needs no nestc."""
    if torchrun_rank() is not None:
        raise NestError("export is one process's work; run it without torchrun")
    if since is not None and form is not Format.PACKAGE:
        raise BadParameter(
            "only a package can take up changes, not a graph", param_hint="'--since'"
        )
    if form is Format.ONNX and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise NestError("--format onnx needs the extra `onnx`: pip install 'nestc[onnx]'")
    checkpoint, output = checkpoint.expanduser(), output.expanduser()
    package = trained_program(file, overrides(settings), checkpoint, only)
    earlier = None if since is None else str(_at_step(checkpoint, since))

    def run(path: Path) -> Report:
        all_tables, int8 = form is Format.PACKAGE and not only, tables is Rows.INT8
        task = Export(str(checkpoint), str(path), all_tables, earlier, form.value, int8)
        return run_job(file, package, task, 1, "cpu") or {}

    if form is Format.PACKAGE:
        target = output / package.name
        report = _write_package(target, package.files, run, since)
    else:
        target = output / f"{package.name}.{form}"
        with whole_folder(output) as draft:  # a large ONNX graph has its weights in a second file
            report = run(draft / target.name)
    text = f"wrote {target}, with the weights of {report['checkpoint']}"
    if since is not None:
        text = f"wrote {report['changes']}; an exported model takes it up with `apply_changes`"
    show(text, {"name": package.name, "output": str(target)} | report, as_json)


def _write_package(
    target: Path, generated: Mapping[str, str], run: Callable[[Path], Report], since: int | None
) -> Report:
    from nestc_codegen.standalone import WEIGHTS, standalone

    with whole_folder(target) as draft:
        _refuse_foreign(target, draft, WEIGHTS)
        report = run(draft / WEIGHTS)
        if since is None:
            write_texts(standalone(generated), draft)
            return report
        name = _CHANGES.format(since, report["steps"])
        (draft / WEIGHTS).rename(draft / name)
        return report | {"since": since, "changes": str(target / name)}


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
