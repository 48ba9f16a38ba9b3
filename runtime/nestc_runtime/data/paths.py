"""Finds the files on this host that a path, a folder or a glob stands for. It needs no pyarrow."""

import difflib
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path, PurePath

from nestc_runtime.errors import DataError, NoDataError

Source = str | os.PathLike[str]
Sources = Source | Sequence[Source]
Note = Callable[[str], None]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+://)(?:[^/@]*@)?([^?]*)")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.\w+)?"
    r"|.*\.(md|rst|pbtxt|proto|avsc|ya?ml|toml|html|pdf|png|ipynb|py|sql|sh|md5|sha256)"
    r"|(.*[_.-])?(schema|metadata|manifest|info|stats|config)\.json|(schema|notes|file_list)\.txt"
    r"|.*\.(_copying_|inprogress|crdownload|tmp)",  # still being written
    re.IGNORECASE,
)
_MOST_SHOWN = 5


def each_source(sources: Sources) -> list[str]:
    each = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not each or not all(map(os.fspath, each)):
        raise DataError("the path of the data is empty")
    return [os.fspath(source) for source in each]


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def describe(sources: Sources) -> str:
    """For messages, without the password or options of a URL."""
    found = ((source, _URL.match(source)) for source in each_source(sources))
    return ", ".join(url[1] + url[2] if url else source for source, url in found)


def local_files(
    sources: Sources, note: Note | None = None, may_be_empty: bool = False
) -> list[Path]:
    """The files of each source that is not a URL, in the order of their names.

    `note` is told of those that are passed over, such as a README.
    """
    files = []
    for source in each_source(sources):
        with suppress(NoDataError) if may_be_empty else nullcontext():
            files += [] if is_url(source) else _find(source, note)
    return files


def is_hidden(name: str) -> bool:
    """Spark and Hadoop keep markers, checksums and unfinished files under such names."""
    return name.startswith((".", "_"))


def is_hidden_by(pattern: PurePath, path: PurePath) -> bool:
    """Whether a glob's wildcards have led into something hidden."""
    spelt_out = [part for part in pattern.parts if is_hidden(part)]
    return any(
        is_hidden(part) and not any(PurePath(part).match(each) for each in spelt_out)
        for part in path.parts
    )


def data_among(source: str, paths: Sequence[str], note: Note | None) -> list[str]:
    """Those of a folder's or a glob's files that are data, with `part-2` before `part-10`."""
    ordered = sorted(paths, key=_natural_order)
    others = [path for path in ordered if _NOT_DATA.fullmatch(os.path.basename(path))]  # noqa: PTH119
    if len(others) == len(ordered):
        raise NoDataError(f"{describe(source)}: there are no data files here")
    if others and note:
        more = f" and {len(others) - _MOST_SHOWN:,} more" if len(others) > _MOST_SHOWN else ""
        note(f"passed over, as not data: {', '.join(others[:_MOST_SHOWN])}{more}")
    left_out = set(others)
    return [path for path in ordered if path not in left_out]


def _find(source: str, note: Note | None) -> list[Path]:
    path = Path(source).expanduser()
    try:
        if path.is_file():
            return [path]
        files = {str(file) for match in _matches(path) for file in _files_in(match, ())}
    except OSError as error:
        raise DataError(f"{error.filename}: {error.strerror}") from error
    return list(map(Path, data_among(source, list(files), note)))


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    if glob.has_magic(str(path)):
        found = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        return [match for match in found if not is_hidden_by(path, match)]
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(path.name, siblings, n=1)
    hint = f"; did you mean {path.with_name(nearest[0])}?" if nearest else ""
    raise DataError(f"{path}: no such file or folder{hint}")


def _files_in(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """`above` is the folders that led here, to which a link must not lead back."""
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise DataError(f"{path}: not a regular file; data is read again by each rank and epoch")
    elif (real := path.resolve()) not in above:
        for entry in path.iterdir():
            if not is_hidden(entry.name):
                yield from _files_in(entry, (*above, real))


def _natural_order(path: str) -> tuple[list[str | int], str]:
    pieces = re.split("([0-9]+)", path)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], path
