"""`nestc export` on its one rank: a checkpoint's weights, or their changes, in one file."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from nestc_runtime.checkpoints.loading import load_for_inference
from nestc_runtime.errors import NestError
from nestc_runtime.export.changes import changes_between
from nestc_runtime.job.folder import Report
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import Export
from nestc_runtime.spec import Spec


def export(rank: Rank, task: Export) -> Report:
    with rank.trained(task.checkpoint) as (trainer, checkpoint):
        weights, manifest = trainer.state_dict(), checkpoint.manifest
        facts = {"format": "pt", "seed": str(manifest.seed), "steps": str(manifest.steps)}
        facts["checkpoint"] = manifest.sha256  # step numbers recur after a rollback
        if task.since is not None:
            since = load_for_inference(trainer.model, Path(task.since)).manifest
            facts |= {"since": since.sha256, "since_steps": str(since.steps)}
            weights = changes_between(rank.spec, trainer.state_dict(), weights)
    unread = set() if task.all_tables else _unread_tables(rank.spec)
    weights = {k: x.contiguous() for k, x in weights.items() if k.partition(".")[0] not in unread}
    (output := Path(task.output)).touch()
    mode = output.stat().st_mode  # what the umask allows; safetensors makes its own file 0600
    try:
        save_file(weights, output, facts)
        output.chmod(mode)
    except SafetensorError as error:
        raise NestError(f"cannot write the weights: {error}") from error
    size = output.stat().st_size
    return {"checkpoint": str(checkpoint.folder), "steps": manifest.steps, "bytes": size}


def _unread_tables(spec: Spec) -> set[str]:
    read = {lookup.table for lookup in spec.predict.lookups}
    read |= {output.top_k.table for output in spec.outputs if output.top_k}
    return {table.name for group in spec.groups for table in group.tables} - read
