"""Finds the files that a path, a folder or a glob stands for."""

import difflib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nestc_runtime.errors import DataError

Source = str | os.PathLike[str]
Sources = Source | Sequence[Source]


def find_files(sources: Sources, may_be_empty: bool = False) -> tuple[Path, ...]:
    """The files of each source in turn, in the order of their names: `part-2` before `part-10`.

    A file that is reached twice, through a link or by two sources, comes once.
    """
    files: dict[Path, Path] = {}
    for source in _each(sources):
        for file in _find(source, may_be_empty):
            files.setdefault(file.resolve(), file)
    return tuple(files.values())


def describe(sources: Sources) -> str:
    return ", ".join(map(os.fspath, _each(sources)))


def _each(sources: Sources) -> Sequence[Source]:
    return [sources] if isinstance(sources, str | os.PathLike) else sources or [""]


def _find(source: Source, may_be_empty: bool) -> list[Path]:
    if not os.fspath(source):
        raise DataError("the path of the data is empty")
    path = Path(source).expanduser()
    try:
        files = {file for match in _matches(path) for file in _files_in(match)}
    except OSError as error:
        raise DataError(f"{error.filename}: {error.strerror}") from error
    if not (files or may_be_empty):
        raise DataError(f"{source}: there are no data files here")
    return sorted(files, key=_natural_order)


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    if glob.has_magic(str(path)):
        found = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        return [match for match in found if _is_data(match)]
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(path.name, siblings, n=1)
    hint = f"; did you mean {path.with_name(nearest[0])}?" if nearest else ""
    raise DataError(f"{path}: no such file or folder{hint}")


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for entry in filter(_is_data, path.iterdir()):
            yield from _files_in(entry)
    elif path.is_file():
        yield path
    else:
        raise DataError(f"{path}: not a regular file; data is read again by each rank and epoch")


def _is_data(path: Path) -> bool:
    """Spark and Hadoop leave markers and checksums, such as `_SUCCESS`, beside the data."""
    return not path.name.startswith((".", "_"))


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split("([0-9]+)", str(path))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], str(path)
