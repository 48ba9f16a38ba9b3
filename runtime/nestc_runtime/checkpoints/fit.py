"""Whether a checkpoint fits a program. Rates, schedules, sharding and storage may differ."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor

from nestc_runtime.checkpoints.lineage import ProgramRecord
from nestc_runtime.checkpoints.manifest import Array, Model, SavedTable
from nestc_runtime.dense.state import is_extra_state
from nestc_runtime.errors import StateError
from nestc_runtime.model.optimizer import optimizer_name
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.spec import Spec

WEIGHTS_ONLY = "; `load(folder, weights_only=True)` takes the weights alone"


def describe(model: ShardedModel) -> Model:
    spec, made_by = model.spec, _derived_ids(model.spec)
    tables = {
        table.name: SavedTable(
            "dynamic" if table.rows is None else table.rows,
            optimizer_name(group.optimizer),
            {name: _array(column, 1) for name, column in model.shard.columns(table).items()},
            sorted(made_by[table.name]),
        )
        for group in spec.groups
        for table in group.tables
    }
    dense = {name: _array(x) for name, x in model.dense.state_dict().items()}
    dense |= {name: Array("any", []) for name in dense if is_extra_state(name)}
    hashes = {each.name: each.hash for each in spec.inputs if each.kind in ("id", "ids")}
    derived = (each for needs in spec.passes.values() for each in needs.derived)
    hashes |= {each.name: each.call.options["n"] for each in derived if "n" in each.call.options}
    optimizer = model.dense.optimizer
    name = optimizer.name if optimizer else optimizer_name(spec.dense_optimizer)
    return Model(tables, dense, name, hashes)


def program_of(model: ShardedModel) -> ProgramRecord | None:
    record = model.package.record
    return ProgramRecord.from_json(record) if record else None


def check_fit(saved: Model, own: Model, weights_only: bool) -> None:
    for difference in _in_weights(saved, own):
        raise StateError(difference)
    for difference in () if weights_only else _in_optimizers(saved, own):
        raise StateError(difference + WEIGHTS_ONLY)


def _in_weights(saved: Model, own: Model) -> Iterator[str]:
    yield from _in_names("table", saved.tables, own.tables)
    for name, table in own.tables.items():
        theirs = saved.tables[name]
        yield from _between(f"table `{name}` has rows =", theirs.rows, table.rows)
        weights = theirs.columns["weight"], table.columns["weight"]
        yield from _between(f"a row of table `{name}` is", *weights)
    yield from _in_arrays("weight", saved.dense, own.dense)
    for name, buckets in own.hashes.items():
        theirs_and_ours = saved.hashes.get(name, buckets) or "none", buckets or "none"
        yield from _between(f"input `{name}` has hash =", *theirs_and_ours)


def _in_optimizers(saved: Model, own: Model) -> Iterator[str]:
    for name, table in own.tables.items():
        theirs = saved.tables[name]
        yield from _between(f"the optimizer of `{name}` is", theirs.optimizer, table.optimizer)
        yield from _in_arrays(f"`{name}` column", theirs.columns, table.columns)
    yield from _between("the dense optimizer is", saved.dense_optimizer, own.dense_optimizer)


def _in_arrays(noun: str, saved: Mapping[str, Array], own: Mapping[str, Array]) -> Iterator[str]:
    yield from _in_names(noun, saved, own)
    for name, array in own.items():
        if not is_extra_state(name):
            yield from _between(f"{noun} `{name}` is", saved[name], array)


def _in_names(noun: str, saved: Collection[str], own: Collection[str]) -> Iterator[str]:
    yield from (f"it lacks the program's {noun} `{name}`" for name in own if name not in saved)
    yield from (f"the program lacks its {noun} `{name}`" for name in saved if name not in own)


def _between(subject: str, saved: object, own: object) -> Iterator[str]:
    if saved != own:
        yield f"{subject} {saved} in the checkpoint, but {own} in the program"


def _derived_ids(spec: Spec) -> defaultdict[str, set[str]]:
    """By table, a text for each way of making its ids, which changes if they would."""
    found = defaultdict(set)
    for needs in spec.passes.values():
        texts = {each.name: f"{each.name} % {each.hash}" for each in spec.inputs if each.hash}
        for made in needs.derived:
            sources = [texts.get(ids.input, ids.input) for ids in made.sources]
            options = [f"{key} = {value}" for key, value in made.call.options.items()]
            texts[made.name] = f"{made.call.name}({', '.join(sources + options)})"
        made_names = {made.name for made in needs.derived}
        for lookup in (each for each in needs.lookups if each.ids.input in made_names):
            found[lookup.table].add(texts[lookup.ids.input])
    return found


def _array(tensor: Tensor, first_dimension: int = 0) -> Array:
    return Array(str(tensor.dtype).removeprefix("torch."), list(tensor.shape[first_dimension:]))
