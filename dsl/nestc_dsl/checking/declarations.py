"""Checks the statements outside the graph: inputs, `train` and `schedule`."""

from collections.abc import Mapping
from typing import Literal, cast

from nestc_dsl import settings
from nestc_dsl.checking.arguments import (
    default_call,
    read_call,
    read_options,
)
from nestc_dsl.checking.constants import Constants
from nestc_dsl.parsing.syntax import Expression, Statement
from nestc_dsl.program import Input, InputKind, Schedule, Send, Shard, Store, Train


def read_input(statement: Statement, constants: Constants) -> Input:
    call = read_call(settings.INPUT_TYPES, statement.value, constants)
    is_float_list = call.name == "floats" and call.options["max"]
    return Input(
        name=statement.name.text,
        kind="float_list" if is_float_list else cast(InputKind, call.name),
        size=cast(int, call.options.get("max") or call.options.get("n") or 1),
        missing=cast(float | None, call.options["missing"]),
        hash=cast(int | None, call.options.get("hash")),
        span=statement.name.span,
        column=cast(str | int | None, call.options["column"]),
        separator=cast(str | None, call.options.get("separator")),
        padding=cast(int | None, call.options.get("padding")),
        positive=cast(tuple[str, ...] | None, call.options.get("positive")),
        stride=cast(int | None, call.options.get("stride")),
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
        autocast=cast(bool, options["autocast"]),
        tf32=cast(bool, options["tf32"]),
        compile=cast(bool, options["compile"]),
        spans={key: value.span for key, value in given.items()},
    )


def read_schedule(given: Mapping[str, Expression], constants: Constants) -> Schedule:
    options = read_options(settings.SCHEDULE, given, constants)
    return Schedule(
        lookahead=cast(int | None, options["lookahead"]),
        micro_batches=cast(int | None, options["micro_batches"]),
        cluster=cast(Literal["keys", "none"] | None, options["cluster"]),
        staleness=cast(int, options["staleness"]),
        early_rows=cast(bool | None, options["early_rows"]),
        balance=cast(Literal["tokens", "none"], options["balance"]),
        groups=cast(int, options["groups"]),
        store=cast(Store, options["store"]),
        shard=cast(Shard | None, options["shard"]),
        send=cast(Send | None, options["send"]),
        fuse=cast(bool | None, options["fuse"]),
        merge_repeats=cast(bool, options["merge_repeats"]),
        spans={key: value.span for key, value in given.items()},
    )
