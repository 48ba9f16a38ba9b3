"""Loads what fits of a checkpoint that another program saved."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nestc_runtime.checkpoints import parts
from nestc_runtime.checkpoints.fit import describe
from nestc_runtime.checkpoints.loading import change, dense_weights
from nestc_runtime.checkpoints.manifest import Model
from nestc_runtime.checkpoints.reading import Checkpoint
from nestc_runtime.checkpoints.source import Source, reading_together
from nestc_runtime.errors import StateError
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.spec import Spec
from nestc_runtime.tables.shard import LAST_USED

_STATELESS = {"weight", LAST_USED}  # the columns that no optimizer owns


@dataclass(frozen=True)
class WarmStart:
    """What became of each weight, under the names of `state_dict`."""

    kept: list[str]  # as they were saved
    grown: list[str]  # tables that keep their rows, and have new ones after those
    new: list[str]  # the program's own, which the checkpoint lacks or has in another shape or hash
    left: list[str]  # the checkpoint's, which the program lacks or has in another shape or hash
    new_state: list[str]  # kept or grown, but their optimizer is another, so its state is new

    def lines(self) -> Iterator[str]:
        titles = {"new_state": "kept with new optimizer state", "left": "left in the checkpoint"}
        for kind, names in vars(self).items():
            if names:
                yield f"{titles.get(kind, kind)}: {', '.join(names)}"


def load_what_fits(
    model: ShardedModel, given: Path, weights_only: bool
) -> tuple[Checkpoint, WarmStart]:
    """A collective. The model keeps its step count and its seed."""
    with reading_together(model.network, given) as checkpoint:
        saved, own = checkpoint.manifest.model, describe(model)
        tables = [t for t in model.shard.tables if _table_fits(t.name, saved, own, model.spec)]
        dense = [name for name in own.dense if _dense_fits(name, saved, own)]
        if not (tables or dense):
            raise StateError(f"cannot start from {checkpoint.folder}: no weight of it fits")
        stateful = [t.name for t in tables if not weights_only and _same_state(t.name, saved, own)]
        dense_state = not weights_only and saved.dense_optimizer == own.dense_optimizer
        source = Source(model, checkpoint, tables)

        def restore() -> None:
            weights = dense_weights(source)
            model.dense.load_state_dict({name: weights[name] for name in dense})
            if dense_state and model.dense.optimizer:
                model.dense.optimizer.restore_state(source.dense(parts.OPTIMIZER), only=dense)
            for table in tables:
                model.shard.clear(table)
            for table, ids, columns in source.rows():
                if table.name not in stateful:
                    columns = {name: columns[name] for name in columns.keys() & _STATELESS}
                if LAST_USED in columns:  # a row keeps its age, though the steps are counted anew
                    shift = model.steps - checkpoint.manifest.steps
                    columns[LAST_USED] = columns[LAST_USED] + shift
                model.shard.restore(table, ids, columns)

        change(model, source, restore)
    names = [table.name for table in tables]
    grown = _weights(name for name in names if saved.tables[name].rows != own.tables[name].rows)
    taken = [*_weights(names), *dense]
    new_state = _weights(name for name in names if name not in stateful)
    new_state += [
        name for name in model.dense.named_parameters() if name in dense and not dense_state
    ]
    result = WarmStart(
        kept=[name for name in taken if name not in grown],
        grown=grown,
        new=_all_but(taken, own),
        left=_all_but(taken, saved),
        new_state=[] if weights_only else new_state,
    )
    for line in result.lines():
        logging.getLogger("nestc").info("from %s, %s", checkpoint.folder, line)
    return checkpoint, result


def _table_fits(name: str, saved: Model, own: Model, spec: Spec) -> bool:
    if (was := saved.tables.get(name)) is None:
        return False
    now = own.tables[name]
    if isinstance(was.rows, int) and isinstance(now.rows, int):
        has_room = was.rows <= now.rows
    else:
        has_room = was.rows == now.rows
    lookups = (each for needs in spec.passes.values() for each in needs.lookups)
    inputs = {each.ids.input for each in lookups if each.table == name} & own.hashes.keys()
    same_width = was.columns["weight"].shape == now.columns["weight"].shape
    made_alike = set(was.derived) & set(now.derived) or not (was.derived or now.derived)
    same_ids = bool(made_alike) and all(_same_ids(each, saved, own) for each in inputs)
    return has_room and same_width and same_ids


def _same_ids(name: str, saved: Model, own: Model) -> bool:
    """Whether an input's values lead to the same rows. A new input may be an old one renamed."""
    if name in saved.hashes:
        return saved.hashes[name] == own.hashes[name]
    return own.hashes[name] in saved.hashes.values()


def _dense_fits(name: str, saved: Model, own: Model) -> bool:
    return name in saved.dense and saved.dense[name].shape == own.dense[name].shape


def _same_state(name: str, saved: Model, own: Model) -> bool:
    was, now = saved.tables[name], own.tables[name]
    return was.optimizer == now.optimizer and was.columns.keys() == now.columns.keys()


def _all_but(taken: list[str], model: Model) -> list[str]:
    known = set(taken)
    return [name for name in (*_weights(model.tables), *model.dense) if name not in known]


def _weights(tables: Iterable[str]) -> list[str]:
    return [f"{table}.weight" for table in tables]
