"""The constant options of calls and blocks: what each accepts, and its default."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from nestc_dsl.errors import either
from nestc_dsl.program import Constant


class Required(enum.Enum):
    REQUIRED = enum.auto()


REQUIRED = Required.REQUIRED


@dataclass(frozen=True)
class Kind:
    """A set of constants, described so as to follow "must be"."""

    description: str
    accepts: Callable[[Constant], bool]
    convert: Callable[[Constant], Constant] = lambda value: value
    words: tuple[str, ...] = ()  # bare names that stand for themselves


@dataclass(frozen=True)
class Option:
    name: str
    kind: Kind
    default: "Constant | Required" = REQUIRED
    help: str | None = None  # why it is required, or fixed
    fixed: bool = False  # only the default is supported, so the checked program leaves it out
    quiet: bool = False  # left out at its default, as it is in checkpoints from before it existed
    instead: str | None = None  # what to write for a value that is not a constant


def as_number(value: Constant) -> int | float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def number(description: str, test: Callable[[float], bool], to: type[float] = float) -> Kind:
    def accepts(value: Constant) -> bool:
        found = as_number(value)
        return found is not None and test(found)

    return Kind(description, accepts, lambda value: to(as_number(value) or 0))


def whole(low: int, high: int) -> Kind:
    """Whole numbers, however they are written: `1e6` and `DIM / 2` will do."""
    description = f"a whole number from {low} to {high:_}"
    return number(description, lambda n: low <= n <= high and n == int(n), int)


def list_of(item: Kind, shortest: int, longest: int) -> Kind:
    def items(value: Constant) -> tuple[Constant, ...]:
        return value if isinstance(value, tuple) else ()

    count = f"{shortest}" if shortest == longest else f"{shortest} to {longest:_}"
    return Kind(
        f"a list of {count} values, each {item.description}",
        lambda value: (
            shortest <= len(items(value)) <= longest and all(map(item.accepts, items(value)))
        ),
        lambda value: tuple(map(item.convert, items(value))),
    )


def choice(*words: str) -> Kind:
    return Kind(either(f"`{word}`" for word in words), lambda value: value in words, words=words)


def one_of(first: Kind, second: Kind) -> Kind:
    return Kind(
        f"{first.description}, or {second.description}",
        lambda value: first.accepts(value) or second.accepts(value),
        lambda value: (first if first.accepts(value) else second).convert(value),
    )


def or_unset(kind: Kind, word: str) -> Kind:
    """Also takes a word that means None, with which `--set` can undo a setting."""
    unset = (word, None) if word == "none" else (word,)  # a constant may hold `none`
    return Kind(
        f"{kind.description}, or `{word}`",
        lambda value: value in unset or kind.accepts(value),
        lambda value: None if value in unset else kind.convert(value),
        (*kind.words, word),
    )


NUMBER = number("a number", lambda _: True)
POSITIVE = number("a number above 0", lambda x: x > 0)
NON_NEGATIVE = number("a number, 0 or more", lambda x: x >= 0)
FRACTION = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
BELOW_ONE = number("a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)
BOOLEAN = Kind("`true` or `false`", lambda value: isinstance(value, bool))
