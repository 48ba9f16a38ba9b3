"""`nestc export` on its one rank: a checkpoint's weights or their changes, or a graph."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nestc_runtime.checkpoints.loading import load_for_inference
from nestc_runtime.errors import NestError
from nestc_runtime.export.changes import changes_between
from nestc_runtime.export.model import WholeModel
from nestc_runtime.export.tables import in_int8
from nestc_runtime.job.folder import Report
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import Export
from nestc_runtime.spec import Spec


def export(rank: Rank, task: Export) -> Report:
    with rank.trained(task.checkpoint) as (trainer, checkpoint):
        weights, manifest = trainer.state_dict(), checkpoint.manifest
        dense = type(trainer.model.dense.graph)
        facts = {"format": "pt", "seed": str(manifest.seed), "steps": str(manifest.steps)}
        facts["checkpoint"] = manifest.sha256  # step numbers recur after a rollback
        if task.since is not None:
            since = load_for_inference(trainer.model, Path(task.since)).manifest
            facts |= {"since": since.sha256, "since_steps": str(since.steps)}
            weights = changes_between(rank.spec, trainer.state_dict(), weights)
    unread = set() if task.all_tables else _unread_tables(rank.spec)
    weights = {k: x.contiguous() for k, x in weights.items() if k.partition(".")[0] not in unread}
    if task.int8:
        weights, facts["tables"] = in_int8(rank.spec, weights), "int8"
    output, report = (
        Path(task.output),
        {"checkpoint": str(checkpoint.folder), "steps": manifest.steps},
    )
    if task.format == "package":
        _save_weights(weights, facts, output)
    else:
        report |= _save_graph(WholeModel(rank.spec, dense, weights, manifest.seed), task)
    return report | {"bytes": sum(file.stat().st_size for file in output.parent.iterdir())}


def _save_weights(weights: dict[str, Tensor], facts: dict[str, str], output: Path) -> None:
    output.touch()
    mode = output.stat().st_mode  # what the umask allows; safetensors makes its own file 0600
    try:
        save_file(weights, output, facts)
        output.chmod(mode)
    except SafetensorError as error:
        raise NestError(f"cannot write the weights: {error}") from error


def _save_graph(model: WholeModel, task: Export) -> Mapping[str, list[str]]:
    # These take seconds to import, and ONNX's libraries are an extra.
    if task.format == "onnx":
        from nestc_runtime.export.onnx_file import save_onnx as save
    else:
        from nestc_runtime.export.tracing import save_pt2 as save
    try:
        return save(model, Path(task.output))._asdict()
    except OSError as error:
        raise NestError(f"cannot write the graph: {error.strerror or error}") from error


def _unread_tables(spec: Spec) -> set[str]:
    read = {lookup.table for lookup in spec.predict.lookups}
    read |= {output.top_k.table for output in spec.outputs if output.top_k}
    return {table.name for group in spec.groups for table in group.tables} - read
