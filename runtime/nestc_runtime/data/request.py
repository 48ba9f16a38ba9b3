"""What is to be read from each file, and which of its columns hold that."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

_MOST_SHOWN = 20
_LONGEST_SHOWN = 60
_NO_SPACING = str.maketrans("", "", " \N{NO-BREAK SPACE}_-.")


@dataclass(frozen=True)
class Request:
    declared: Sequence[Input]  # all the inputs, in the order of a file with no header
    needed: Sequence[Input]  # those to read
    header: bool | None  # whether each text file has one; None finds out
    quotes: bool  # False reads `"` as text
    keeps_empty_rows: bool = False  # a line of bare separators is a row
    numbering: str = "give each input its `column = N`"  # how a user picks columns by number

    def without(self, inputs: Collection[Input]) -> Self:
        declared = [each for each in self.declared if each not in inputs]
        needed = [each for each in self.needed if each not in inputs]
        return replace(self, declared=declared, needed=needed)


def plain(name: str) -> str:
    """A name without its case, surrounding spaces, or the `#` that numpy puts before a header."""
    return unicodedata.normalize("NFC", name.strip().removeprefix("#").strip().casefold())


def loose(name: str) -> str:
    """The same for `user_id`, `User Id` and `userId`."""
    return plain(name).translate(_NO_SPACING)


def column_name(declared: Input) -> str:
    return declared.column if isinstance(declared.column, str) else declared.name


def column_number(declared: Input) -> int | None:
    return declared.column if isinstance(declared.column, int) else None


class ColumnNames:
    """The names in one file. `where` is its path, and perhaps the header's line."""

    def __init__(self, where: str, names: Sequence[str], request: Request) -> None:
        self._where, self._names, self._request = where, names, request
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._places.setdefault(plain(name), []).append(place)

    def places(self) -> tuple[int, ...]:
        """Of each needed input."""
        return tuple(map(self.place, self._request.needed))

    def place(self, declared: Input) -> int:
        if (place := self.find(declared)) is None:
            raise DataError(self.describe_absent(declared))
        return place

    def find(self, declared: Input) -> int | None:
        if number := column_number(declared):
            return number - 1 if number <= len(self._names) else None
        wanted = column_name(declared)
        places = self._places.get(plain(wanted), [])
        exact = [place for place in places if self._names[place].strip() == wanted.strip()]
        if exact != places and ((declared.column and exact) or self._case_matters(wanted)):
            places = exact
        if len(places) > 1:
            numbers = " and ".join(str(place + 1) for place in places[:_MOST_SHOWN])
            raise DataError(f"{self._where}: columns {numbers} are each named `{wanted}`; keep one")
        return places[0] if places else self._find_loosely(wanted)

    def describe_absent(self, declared: Input) -> str:
        if number := column_number(declared):
            count = len(self._names)
            return f"{self._where}: there is no column {number} for `{declared.name}`, only {count}"
        return f"{self._where}: there is no column `{column_name(declared)}`{self._hint(declared)}"

    def _case_matters(self, wanted: str) -> bool:
        others = {column_name(each) for each in self._request.needed} - {wanted}
        return plain(wanted) in map(plain, others)

    def _find_loosely(self, wanted: str) -> int | None:
        """Only if no other column or input could be meant."""

        def is_alike(name: str) -> bool:
            digits = re.findall(r"\d+", name) == re.findall(r"\d+", wanted)  # c1_1 is not c11
            return digits and loose(name) == loose(wanted)

        rivals = {column_name(each) for each in self._request.declared} - {wanted}
        places = [place for place, name in enumerate(self._names) if is_alike(name)]
        return places[0] if len(places) == 1 and not any(map(is_alike, rivals)) else None

    def _hint(self, declared: Input) -> str:
        wanted = plain(column_name(declared))
        taken = {plain(column_name(each)) for each in self._request.needed}
        short = (name for name in self._names if len(name) <= _LONGEST_SHOWN)
        free = {plain(name): name for name in short if plain(name) not in taken}
        with_type = [name for name in free if re.match(rf"{re.escape(wanted)}\W", name)]
        if nearest := with_type or difflib.get_close_matches(wanted, free, n=1):
            name = free[nearest[0]]
            advice = f', which the input reads if it has `column = "{name.strip()}"`'
            return f"; the nearest is `{name}`{'' if declared.column else advice}"
        shown = [f"`{name[:_LONGEST_SHOWN]}`" for name in self._names[:_MOST_SHOWN] if name]
        more = ", ..." if len(self._names) > _MOST_SHOWN else ""
        advice = '; an input reads another name with `column = "NAME"`'
        return f"; the columns are {', '.join(shown)}{more}{'' if declared.column else advice}"
