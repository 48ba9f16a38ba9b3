"""`nestc inspect`: what a run's folder holds, and what each checkpoint came from."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from nestc.cli.options import AsJson
from nestc.cli.output import count, show
from nestc_runtime.checkpoints.reading import Checkpoint, open_checkpoint
from nestc_runtime.checkpoints.series import ABANDONED, BEST, Series
from nestc_runtime.errors import StateError

Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder, or one checkpoint.")]
Entry = dict[str, Any]


def inspect(run: Run, as_json: AsJson = False) -> None:
    """List a run's checkpoints, with the files that each was trained on, and its metrics."""
    run = run.expanduser()
    if not (folders := Series(run).checkpoints()):
        open_checkpoint(run)  # which says what is wrong
    checkpoints = [entry for item in folders.items() if (entry := _entry(*item))]
    best = _entry(run / BEST)
    abandoned = [entry for path in sorted(run.glob(f"{ABANDONED}/*")) if (entry := _entry(path))]
    listed = [*checkpoints, *([best] if best else []), *abandoned]
    fields = {"checkpoints": checkpoints, "best": best, "abandoned": abandoned}
    show("\n".join([*_table(run, listed), *_origin(checkpoints)]), fields, as_json)


def _entry(folder: Path, steps: int | None = None) -> Entry | None:
    """A damaged checkpoint is listed with its `error`. One that was pruned just now is not."""
    entry: Entry = {"step": steps, "path": str(folder), "bytes": 0, "incremental": False}
    entry |= {"files": [], "metrics": {}}
    try:
        checkpoint = Checkpoint.at(folder)
        entry |= _described(checkpoint)
        checkpoint.check_sizes()
    except StateError as error:
        entry["error"] = str(error)
    return entry if folder.is_dir() else None


def _described(checkpoint: Checkpoint) -> Entry:
    manifest, scores = checkpoint.manifest, checkpoint.scores()
    lineage, program = manifest.lineage, manifest.program
    return {
        "step": manifest.steps,
        "bytes": manifest.bytes,
        "incremental": manifest.base is not None,
        "files": [file.path for file in lineage.files if file.finished],
        "unfinished_files": [file.path for file in lineage.files if not file.finished],
        "metrics": scores.metrics if scores else {},
        "evaluated_on": scores.files if scores else [],
        "pipeline": manifest.pipeline,
        "program": program and program.source,
        "overrides": program.overrides if program else {},
        "warm_start": lineage.warm_start,
        "id": manifest.sha256,
    }


def _table(run: Path, entries: list[Entry]) -> list[str]:
    from rich.filesize import decimal

    rows = [["checkpoint", "step", "size", "kind", "files", "metrics"]]
    for entry in entries:
        scores = "  ".join(f"{name} {value:.4f}" for name, value in entry["metrics"].items())
        begun = len(entry.get("unfinished_files", ()))
        rows.append(
            [
                str(Path(entry["path"]).relative_to(run)),
                "" if entry["step"] is None else f"{entry['step']:,}",
                decimal(entry["bytes"]),
                "increment" if entry["incremental"] else "whole",
                f"{len(entry['files']):,}" + (f", {begun:,} begun" if begun else ""),
                f"cannot be loaded: {entry['error']}" if "error" in entry else scores,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _origin(checkpoints: list[Entry]) -> list[str]:
    """Of the newest checkpoint."""
    if not checkpoints or "pipeline" not in (newest := checkpoints[-1]):
        return []
    options = "".join(f" --set {key}={value}" for key, value in newest["overrides"].items())
    lines = ["", f"the newest was saved by `{newest['pipeline']}`{options}"]
    if newest["warm_start"]:
        lines.append(f"its run began from {newest['warm_start']}")
    if files := newest["files"]:
        lines.append(f"it has trained on {count(len(files), 'file')}, last on {files[-1]}")
    return lines
