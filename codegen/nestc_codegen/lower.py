"""From a checked program to the `Spec` that the runtime reads."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import cast

from nestc_codegen.kernels import state_of
from nestc_codegen.operations import LOWERINGS
from nestc_codegen.passes import lower_ids, mask_slice, slices
from nestc_codegen.prefixes import CachedPasses, cached_passes
from nestc_dsl import program as ir
from nestc_dsl.operations import OPERATIONS
from nestc_runtime.spec import (
    RANK,
    Call,
    Cost,
    Group,
    Ids,
    Input,
    Loss,
    Metric,
    Pass,
    Prediction,
    Spec,
    Table,
    TopK,
)


def lower(program: ir.Program) -> Spec:
    train, evaluate, predict = (
        replace(each.needs, costs=_costs(program.needed_by(each.roots))) for each in slices(program)
    )
    schedule, cached, masks = program.train.lr_schedule, cached_passes(program), mask_slice(program)
    return Spec(
        name=program.name,
        inputs=_inputs(program),
        groups=lower_groups(program.tables),
        train=train,
        evaluate=evaluate,
        predict=predict,
        losses=tuple(map(_loss, program.losses)),
        metrics=tuple(map(_metric, program.metrics)),
        outputs=tuple(map(_prediction, program.outputs)),
        batch=program.train.batch,
        dense_optimizer=_call(program.train.dense),
        clip_norm=program.train.clip_norm,
        autocast=program.train.autocast,
        tf32=program.train.tf32,
        compile=program.train.compile,
        lr_schedule=_call(schedule) if schedule else None,
        sample_group=program.sample_group,
        module_group=math.lcm(*filter(None, (node.module_group for node in program.nodes))),
        given_up=program.given_up,
        copies=program.schedule.groups,
        masks=masks.needs if masks.roots else None,
        further_passes=_cached_needs(cached) if cached else {},
        prefixes=tuple(cached.extensions) if cached else (),
    )


def _cached_needs(cached: CachedPasses) -> dict[str, Pass]:
    ranked = (node for node in cached.rank.nodes if node not in cached.blocks)
    extensions = {
        prefix.extend: replace(part.needs, costs=_costs(part.nodes))
        for prefix, part in cached.extensions.items()
    }
    return extensions | {RANK: replace(cached.rank.needs, costs=_costs(ranked))}


def _costs(nodes: Iterable[ir.Node]) -> tuple[Cost, ...]:
    """Multiply-adds and floats written, by list. Nothing if all samples cost the same."""
    each: Counter[Ids | None] = Counter()
    squared: Counter[Ids | None] = Counter()
    crossed = []
    for node in nodes:
        if isinstance(node.type, ir.Vector):
            size = LOWERINGS[node.op].size(node)
            tokens = lower_ids(node.type.tokens) if node.type.tokens else None
            each[tokens] += size.products + size.floats
            if size.against:
                crossed.append(Cost(tokens, 0, size.attention, lower_ids(size.against)))
            else:
                squared[tokens] += size.attention
    own = (Cost(tokens, each[tokens], squared[tokens]) for tokens in each if any(each))
    return (*own, *crossed)


def _inputs(program: ir.Program) -> tuple[Input, ...]:
    labelled = (n for n in program.nodes if OPERATIONS[n.op].target in ("binary", "probability"))
    reached = {node.args[1] for node in labelled}
    for node in reversed(program.nodes):  # what is compared to make a label is not itself one
        if node in reached and not OPERATIONS[node.op].compares:
            reached.update(node.args)
    labels = {node.options["name"] for node in reached if node.op == "input"}
    shared = [each.name for each in fields(Input) if each.name != "label"]
    return tuple(
        Input(label=each.name in labels, **{key: getattr(each, key) for key in shared})
        for each in program.inputs
    )


def _call(call: ir.Call) -> Call:
    return Call(call.name, dict(call.options))


def _loss(loss: ir.Loss) -> Loss:
    tokens = loss.node.type.tokens
    return Loss(
        loss.weight, lower_ids(tokens) if tokens else None, loss.name, "mask" in loss.node.keywords
    )


def _metric(metric: ir.Metric) -> Metric:
    node = metric.node
    table, k = cast(str | None, node.options.get("table")), cast(int, node.options.get("k", 0))
    return Metric(metric.name, OPERATIONS[node.op].spelling, table, k, "by" in node.keywords)


def _prediction(output: ir.Output) -> Prediction:
    vector, options = output.node.type, output.node.options
    assert isinstance(vector, ir.Vector)
    if OPERATIONS[output.node.op].role == "output":
        top_k = TopK(str(options["table"]), cast(int, options["dim"]), vector.width)
        return Prediction(output.name, vector.width, top_k=top_k)
    follows = vector.tokens.input if vector.tokens else None
    return Prediction(output.name, vector.width, per_token=bool(follows), follows=follows)


def lower_groups(tables: Iterable[ir.Table]) -> tuple[Group, ...]:
    """Tables of one width, optimizer and storage, in order of declaration."""
    alike: dict[object, list[ir.Table]] = {}
    for table in tables:
        optimizer = table.optimizer.name, frozenset(table.optimizer.options.items())
        alone = table.name if table.rows is None else None  # its ids leave no room for others'
        storage = table.dtype, _store(table), table.shard or "rows", table.send or "rows"
        key = table.dim, None if table.frozen else (optimizer, table.rounding), storage, alone
        alike.setdefault(key, []).append(table)
    return tuple(map(_group, alike.values()))


def _store(table: ir.Table) -> ir.Store:
    """A dynamic table's index is the host's."""
    return "memory" if table.store == "auto" and table.rows is None else table.store


def _group(tables: list[ir.Table]) -> Group:
    first = tables[0]
    optimizer = Call("sgd", {"lr": 0.0}) if first.frozen else _call(first.optimizer)
    members = tuple(
        Table(t.name, t.rows, _call(t.init), t.evict_after, t.admit_after) for t in tables
    )
    state = state_of(optimizer, first.dim)
    storage = first.dtype, _store(first), first.frozen, first.shard or "rows", first.send or "rows"
    return Group(first.dim, optimizer, state, members, *storage, rounding=first.rounding)
