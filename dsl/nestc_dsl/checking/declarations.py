"""Checks the statements outside the graph: inputs, tables, `train` and `schedule`."""

from collections.abc import Mapping
from typing import Literal, cast

from nestc_dsl import settings
from nestc_dsl.checking.arguments import (
    default_call,
    match_arguments,
    read_call,
    read_options,
)
from nestc_dsl.checking.constants import Constants
from nestc_dsl.errors import ProgramError
from nestc_dsl.parsing import syntax
from nestc_dsl.parsing.syntax import Argument, Expression, Name, Statement
from nestc_dsl.program import Call, DType, Input, InputKind, Schedule, Store, Table, Train


def read_input(statement: Statement, constants: Constants) -> Input:
    call = read_call(settings.INPUT_TYPES, statement.value, constants)
    return Input(
        name=statement.name.text,
        kind=cast(InputKind, call.name),
        size=cast(int, call.options.get("max") or call.options.get("n") or 1),
        missing=cast(float | None, call.options["missing"]),
        hash=cast(int | None, call.options.get("hash")),
        span=statement.name.span,
    )


def read_table(statement: Statement, constants: Constants, sparse: Call) -> Table:
    call = cast(syntax.Call, statement.value)
    for argument in call.arguments:
        _refuse_storage(argument, constants)
    by_keyword = [o.name for o in settings.TABLE if o.name not in settings.TABLE_POSITIONS]
    given = match_arguments(call, settings.TABLE_POSITIONS, by_keyword)
    options = read_options(settings.TABLE, given, constants, statement.name)
    if "optimizer" in given:
        sparse = read_call(settings.SPARSE_OPTIMIZERS, given["optimizer"], constants)
    return Table(
        name=statement.name.text,
        rows=cast(int, options["rows"]),
        dim=cast(int, options["dim"]),
        init=_read_init(given.get("init"), constants),
        optimizer=sparse,
        dtype=cast(DType, options["dtype"]),
        store=cast(Store, options["store"]),
        span=statement.name.span,
    )


def read_train(given: Mapping[str, Expression], constants: Constants) -> Train:
    options = read_options(settings.TRAIN, given, constants)
    calls = {
        key: read_call(family, given[key], constants)
        if key in given
        else default_call(family, name)
        for key, (family, name) in settings.TRAIN_CALLS.items()
    }
    return Train(
        batch=cast(int, options["batch"]),
        sparse=calls["sparse"],
        dense=calls["dense"],
        clip_norm=cast(float | None, options["clip_norm"]),
        lr_schedule=None if calls["lr_schedule"].name == "none" else calls["lr_schedule"],
        spans={key: value.span for key, value in given.items()},
    )


def read_schedule(given: Mapping[str, Expression], constants: Constants) -> Schedule:
    options = read_options(settings.SCHEDULE, given, constants)
    return Schedule(
        lookahead=cast(int | None, options["lookahead"]),
        micro_batches=cast(int | None, options["micro_batches"]),
        cluster=cast(Literal["keys", "none"] | None, options["cluster"]),
        staleness=cast(int, options["staleness"]),
        spans={key: value.span for key, value in given.items()},
    )


def _read_init(written: Expression | None, constants: Constants) -> Call:
    if written is None:
        return default_call(settings.INITS, settings.DEFAULT_INIT)
    if isinstance(written, syntax.Literal) and isinstance(written.value, str):
        written = Name("file", written.span)
    init = read_call(settings.INITS, written, constants)
    return Call("constant", {"value": 0.0}, init.span) if init.name == "zeros" else init


def _refuse_storage(argument: Argument, constants: Constants) -> None:
    """The bare words among a table's options, which would otherwise be unknown constants."""
    value = argument.value
    if not isinstance(value, Name) or value.text in constants:
        return
    if value.text == "dynamic":
        help = "give a number of rows, and map any id into them with `id(hash = ROWS)`"
        raise ProgramError("`rows = dynamic` is not supported", value.span, help)
    if value.text == "frozen":
        raise ProgramError("a `frozen` table is not supported", value.span)
