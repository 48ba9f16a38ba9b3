"""Matches a file's column names to the program's inputs."""

import difflib
from collections.abc import Sequence

from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

_MOST_SHOWN = 20


def plain(name: str) -> str:
    """A name without its case, surrounding spaces, or the `#` that numpy puts before a header."""
    return name.strip().removeprefix("#").strip().casefold()


def find_columns(where: str, names: Sequence[str], needed: Sequence[Input]) -> tuple[int, ...]:
    """The place in `names` of each needed input."""
    return tuple(_find(where, names, declared.name, needed) for declared in needed)


def _find(where: str, names: Sequence[str], wanted: str, needed: Sequence[Input]) -> int:
    inputs = [plain(declared.name) for declared in needed]
    spelling = str.strip if inputs.count(plain(wanted)) > 1 else plain
    places = [place for place, name in enumerate(names) if spelling(name) == spelling(wanted)]
    if len(places) > 1:
        numbers = " and ".join(str(place + 1) for place in places)
        raise DataError(f"{where}: columns {numbers} are each named `{wanted}`; keep one")
    if not places:
        raise DataError(f"{where}: there is no column `{wanted}`{_hint(wanted, names, inputs)}")
    return places[0]


def _hint(wanted: str, names: Sequence[str], taken: Sequence[str]) -> str:
    free = {plain(name): name for name in names if plain(name) not in taken}
    if nearest := difflib.get_close_matches(plain(wanted), free, n=1):
        return f"; the nearest is `{free[nearest[0]]}`"
    shown = ", ".join(f"`{name[:40]}`" for name in names[:_MOST_SHOWN] if name)
    return f"; the columns are {shown}{', ...' if len(names) > _MOST_SHOWN else ''}"
