"""Arithmetic on constants. Whole numbers stay exact, and no result leaves the stated limits."""

import operator
from collections.abc import Callable

from nestc_dsl import limits
from nestc_dsl.errors import ProgramError
from nestc_dsl.source import Span


def read_number(span: Span) -> float:
    digits = span.text.replace("_", "")
    approximate = _within_limits(float(digits), span)  # first, since `int` refuses a long text
    return _within_limits(int(digits.lstrip("0") or 0), span) if digits.isdigit() else approximate


def calculate(sign: Span, left: float, right: float, span: Span) -> float:
    try:
        return _within_limits(_OPERATORS[sign.text](left, right), span)
    except ZeroDivisionError:
        raise ProgramError("division by zero", span) from None
    except OverflowError:
        raise _too_large(span) from None


def _divide(left: float, right: float) -> float:
    return left // right if left % right == 0 else left / right


def _power(base: float, exponent: float) -> float | complex:
    approximate: float | complex = float(base) ** exponent  # overflows where an int would hang
    return base**exponent if abs(approximate) <= limits.FLOAT else approximate


_OPERATORS: dict[str, Callable[[float, float], float | complex]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "//": operator.floordiv,
    "**": _power,
    "<": lambda a, b: int(a < b),
    "<=": lambda a, b: int(a <= b),
    ">": lambda a, b: int(a > b),
    ">=": lambda a, b: int(a >= b),
    "==": lambda a, b: int(a == b),
    "!=": lambda a, b: int(a != b),
}


def _within_limits(value: float | complex, span: Span) -> float:
    if isinstance(value, complex):
        raise ProgramError("this is not a real number", span)
    if abs(value) > (limits.INTEGER if isinstance(value, int) else limits.FLOAT):
        raise _too_large(span)
    return value


def _too_large(span: Span) -> ProgramError:
    help = f"a whole number is below 2**63, and any other at most {limits.FLOAT}"
    return ProgramError("this number is too large", span, help)
