"""Matches a call's arguments to its signature, and reads the constant ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nestc_dsl.checking.constants import Constants
from nestc_dsl.errors import ProgramError, did_you_mean, expected, nearest, quote
from nestc_dsl.options import Option, Required, as_number
from nestc_dsl.parsing import syntax
from nestc_dsl.parsing.syntax import Expression, Name
from nestc_dsl.program import Call, Constant
from nestc_dsl.settings import Family
from nestc_dsl.source import Span


def check_unique(names: Iterable[Name], verb: str = "defined") -> None:
    seen: dict[str, Name] = {}
    for name in sorted(names, key=lambda name: name.span.start):
        if name.text in seen:
            cause = f"`{name.text}` is {verb} twice"
            raise ProgramError(
                cause, name.span, f"the first is on line {seen[name.text].span.line}"
            )
        seen[name.text] = name


def split_arguments(call: syntax.Call) -> tuple[list[Expression], list[tuple[Name, Expression]]]:
    """Those given by position, and those given by keyword."""
    positional: list[Expression] = []
    keywords: list[tuple[Name, Expression]] = []
    for argument in call.arguments:
        if argument.keyword:
            keywords.append((argument.keyword, argument.value))
        elif keywords:
            cause = f"{quote(argument.value.span)} follows a named argument, so it needs a name too"
            raise ProgramError(cause, argument.value.span)
        else:
            positional.append(argument.value)
    check_unique((name for name, _ in keywords), "given")
    return positional, keywords


def match_arguments(
    call: syntax.Call, names: Sequence[str], fixed: Sequence[str] = ()
) -> dict[str, Expression]:
    """Each argument by its name. The `fixed` options are given only by keyword."""
    function = call.function.text
    positional, keywords = split_arguments(call)
    if len(positional) > len(names):
        raise ProgramError(
            f"too many arguments for `{function}`",
            positional[len(names)].span,
            f"it is written `{function}({', '.join(names)})`",
        )
    given = dict(zip(names, positional, strict=False))
    for name, value in keywords:
        if name.text not in (*names, *fixed):
            raise unknown_option(function, name, names, fixed)
        if name.text in given:
            raise ProgramError(f"`{name.text}` is given by position and by name", name.span)
        given[name.text] = value
    return given


def unknown_option(
    owner: str, name: Name, known: Sequence[str], fixed: Sequence[str] = ()
) -> ProgramError:
    cause = f"`{owner}` has no option `{name.text}`"
    help = did_you_mean(name.text, [*known, *fixed]) or expected(known)
    return ProgramError(cause, name.span, help)


def read_options(
    options: Sequence[Option],
    given: Mapping[str, Expression],
    constants: Constants,
    owner: Name | None = None,
) -> dict[str, Any]:
    """Every option that is not fixed, from `given` or by default. `owner` must give the rest."""
    values: dict[str, Constant] = {}
    for option in options:
        if option.name in given:
            values[option.name] = _read(option, given[option.name], constants)
        elif isinstance(option.default, Required):
            assert owner, "a block's settings all have defaults"
            help = option.help or f"`{option.name}` is {option.kind.description}"
            raise ProgramError(f"`{owner.text}` needs `{option.name}`", owner.span, help)
        else:
            values[option.name] = option.default
    omitted = {o.name for o in options if (o.fixed or o.quiet) and values[o.name] == o.default}
    return {name: value for name, value in values.items() if name not in omitted}


def read_call(family: Family, written: Expression, constants: Constants) -> Call:
    """One of a family's calls. With no arguments, it needs no brackets."""
    is_constant = isinstance(written, Name) and written.text in constants
    if is_constant and "none" in family.members and constants.fold(written) is None:
        return default_call(family, "none")
    call = syntax.Call(written, (), written.span) if isinstance(written, Name) else written
    if not isinstance(call, syntax.Call) or call.function.bounds:
        cause = f"{quote(written.span)} is no {family.noun}"
        raise ProgramError(cause, written.span, expected(family.members))
    name = call.function
    if name.text in family.refused:
        cause = f"the {family.noun} `{name.text}` is not supported"
        raise ProgramError(cause, name.span, family.refused[name.text])
    if name.text not in family.members:
        cause = f"unknown {family.noun} `{name.text}`"
        raise ProgramError(cause, name.span, nearest(name.text, family.members))
    signature = family.members[name.text]
    given = match_arguments(call, *option_names(signature.options))
    options = read_options(signature.options, given, constants, name)
    if conflict := signature.conflict(options):
        raise ProgramError(conflict, call.span)
    return Call(name.text, options, call.span)


def default_call(family: Family, name: str) -> Call:
    return Call(name, read_options(family.members[name].options, {}, Constants()))


def option_names(options: Sequence[Option]) -> tuple[list[str], list[str]]:
    """Those that are free, and those that are fixed."""
    return [o.name for o in options if not o.fixed], [o.name for o in options if o.fixed]


def _read(option: Option, written: Expression, constants: Constants) -> Constant:
    kind = option.kind
    value: Constant
    if isinstance(written, Name) and not written.bounds and _is_word(written, option, constants):
        value = written.text
    else:
        try:
            value = constants.fold(written)
        except ProgramError as error:
            raise ProgramError(error.cause, error.span, error.help or option.instead) from None
    if not kind.accepts(value):
        help = did_you_mean(value, kind.words) if isinstance(value, str) else None
        cause = (
            f"`{option.name}` must be {kind.description}, but it is {_show(value, written.span)}"
        )
        raise ProgramError(cause, written.span, help)
    if option.fixed and value != option.default:
        help = option.help or f"the supported value is `{_spell(option.default)}`"
        raise ProgramError(
            f"`{option.name} = {_spell(value)}` is not supported", written.span, help
        )
    return kind.convert(value)


def _is_word(name: Name, option: Option, constants: Constants) -> bool:
    """Whether a name stands for itself: it is one of the option's words, or a misspelt one."""
    words = option.kind.words
    if name.text in words:  # where a number would do, a constant of that name comes first
        return not (name.text in constants and option.kind.accepts(1))
    return bool(words) and not option.kind.accepts(1) and not constants.resolves(name.text)


def _show(value: Constant, span: Span) -> str:
    return quote(span) if as_number(value) is None else f"`{value}`"


def _spell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
