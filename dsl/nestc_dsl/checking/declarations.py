"""Checks the statements outside the graph: inputs, `train` and `schedule`."""

from collections.abc import Mapping
from typing import Any, cast

from nestc_dsl import settings
from nestc_dsl.checking.arguments import default_call, read_call, read_options
from nestc_dsl.checking.constants import Constants
from nestc_dsl.parsing.syntax import Expression, Statement
from nestc_dsl.program import Input, InputKind, Schedule, Train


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
