"""`nestc export` on its one rank: a checkpoint's weights, whole, in one file."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from nestc_runtime.errors import NestError
from nestc_runtime.job.folder import Report
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.tasks import Export


def export(rank: Rank, task: Export) -> Report:
    with rank.trained(task.checkpoint) as (trainer, checkpoint):
        weights = {name: value.contiguous() for name, value in trainer.state_dict().items()}
    if not task.all_tables:
        spec = rank.spec
        unread = {table.name for group in spec.groups for table in group.tables}
        unread -= {lookup.table for lookup in spec.predict.lookups}
        unread -= {output.top_k.table for output in spec.outputs if output.top_k}
        weights = {name: x for name, x in weights.items() if name.partition(".")[0] not in unread}
    manifest = checkpoint.manifest
    facts = {"format": "pt", "seed": str(manifest.seed), "steps": str(manifest.steps)}
    (output := Path(task.output)).touch()
    mode = output.stat().st_mode  # what the umask allows; safetensors makes its own file 0600
    try:
        save_file(weights, output, facts)
        output.chmod(mode)
    except SafetensorError as error:
        raise NestError(f"cannot write the weights: {error}") from error
    size = output.stat().st_size
    return {"checkpoint": str(checkpoint.folder), "steps": manifest.steps, "bytes": size}
