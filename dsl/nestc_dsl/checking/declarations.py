"""Checks the statements outside the graph: inputs, tables, `train` and `schedule`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from nestc_dsl import settings
from nestc_dsl.checking.arguments import default_call, match_arguments, read_call, read_options
from nestc_dsl.checking.constants import Constants
from nestc_dsl.errors import ProgramError
from nestc_dsl.parsing import syntax
from nestc_dsl.parsing.syntax import Argument, Expression, Name, Statement
from nestc_dsl.program import Call, Input, InputKind, Schedule, Table, Train


def read_input(statement: Statement, constants: Constants) -> Input:
    call = read_call(settings.INPUT_TYPES, statement.value, constants)
    options: dict[str, Any] = {"hash": None, **call.options}
    longest, width = options.pop("max", None), options.pop("n", None)
    kind = "float_list" if call.name == "floats" and longest else cast(InputKind, call.name)
    name, size = statement.name, longest or width or 1
    return Input(name.text, kind, size, span=name.span, **options)


def read_train(given: Mapping[str, Expression], constants: Constants) -> Train:
    options = read_options(settings.TRAIN, given, constants)
    for key, (family, name) in settings.TRAIN_CALLS.items():
        call = (
            read_call(family, given[key], constants) if key in given else default_call(family, name)
        )
        options[key] = None if call.name == "none" else call
    return Train(**options, spans={key: value.span for key, value in given.items()})


def read_schedule(given: Mapping[str, Expression], constants: Constants) -> Schedule:
    options = read_options(settings.SCHEDULE, given, constants)
    return Schedule(**options, spans={key: value.span for key, value in given.items()})


def read_table(
    statement: Statement, constants: Constants, sparse: Call, schedule: Schedule
) -> Table:
    call = cast(syntax.Call, statement.value)
    call = replace(call, arguments=_with_flag_named(call.arguments, constants))
    by_keyword = [o.name for o in settings.TABLE if o.name not in settings.TABLE_POSITIONS]
    given = match_arguments(call, settings.TABLE_POSITIONS, by_keyword)
    options = read_options(settings.TABLE, given, constants, statement.name)
    if "optimizer" in given:
        sparse = read_call(settings.SPARSE_OPTIMIZERS, given["optimizer"], constants)
    for key in {"store", "shard", "send"} - given.keys():
        options[key] = getattr(schedule, key)
    name, init = statement.name, _read_init(given.get("init"), constants)
    table = Table(name.text, init=init, optimizer=sparse, span=name.span, **options)
    if table.admit_after > 1 and (table.rows is not None or table.frozen):
        cause = "`admit_after` is for a table with `rows = dynamic` that is not `frozen`"
        raise ProgramError(cause, given["admit_after"].span)
    if table.rounding == "stochastic" and table.dtype == "fp32":
        cause = "`rounding = stochastic` is for a 16-bit table, but this one is `fp32`"
        raise ProgramError(cause, given["rounding"].span, "add `dtype = bf16` or `dtype = fp16`")
    if table.rows is None and table.store == "device":
        cause = "a table with `rows = dynamic` cannot be stored on the device"
        span = given["store"].span if "store" in given else schedule.spans["store"]
        raise ProgramError(cause, span, "its index is the host's; use `memory`")
    if conflict := _eviction_conflict(table, schedule):
        raise ProgramError(f"`evict_after` {conflict}", given["evict_after"].span)
    return table


def _with_flag_named(arguments: tuple[Argument, ...], constants: Constants) -> tuple[Argument, ...]:
    """A bare `frozen` is `frozen = true`."""
    return tuple(
        Argument(value, syntax.Literal(True, value.span))
        if argument.keyword is None
        and isinstance(value := argument.value, Name)
        and value.text == "frozen"
        and value.text not in constants
        else argument
        for argument in arguments
    )


def _eviction_conflict(table: Table, schedule: Schedule) -> str | None:
    if table.evict_after is None:
        return None
    if table.rows is not None:
        return "is for a table with `rows = dynamic`"
    if table.frozen:
        return "would change a `frozen` table"
    if table.evict_after <= schedule.staleness:
        return f"must be more than the `staleness` of {schedule.staleness}"
    return None


def _read_init(written: Expression | None, constants: Constants) -> Call:
    if written is None:
        return default_call(settings.INITS, settings.DEFAULT_INIT)
    if isinstance(written, syntax.Literal) and isinstance(written.value, str):
        written = syntax.Call(Name("file", written.span), (Argument(None, written),), written.span)
    init = read_call(settings.INITS, written, constants)
    if init.name == "file":
        path = _beside(written.span.source.name, str(init.options["path"]))
        return replace(init, options={**init.options, "path": path})
    return Call("constant", {"value": 0.0}, init.span) if init.name == "zeros" else init


def _beside(program: str, path: str) -> str:
    """The file beside the program, if there is one. Otherwise the run looks where it starts."""
    near = Path(program).parent / path
    try:
        return str(near.absolute()) if near.is_file() else path
    except OSError:
        return path
