"""Files behind a URL, such as `s3://bucket/logs`, through pyarrow's file systems."""

import fnmatch
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal, NamedTuple, Self
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from nestc_runtime.data.paths import Note, data_among, describe, is_hidden_by
from nestc_runtime.errors import DataError

_BUFFER_BYTES = 1 << 20
_WILDCARD = re.compile(r"[*\[]")  # in a URL, `?` starts the options


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int
    st_ino: int = 0


@dataclass(frozen=True)
class RemotePath:
    """As much of `pathlib.Path` as reading needs."""

    origin: str = field(compare=False, repr=False)  # the URL up to `path`, with any password
    path: PurePosixPath
    options: str = field(repr=False)  # the URL's query, with its `?`
    system: fs.FileSystem = field(compare=False, repr=False)

    @classmethod
    def from_url(cls, url: str) -> Self:
        system, path = fs.FileSystem.from_uri(url)
        address, mark, options = url.partition("?")
        # A bucket is part of pyarrow's path, and a host is not.
        origin = r"[^/]*//[^/]*" if path.startswith("/") else r"[^/]*//(?:[^/]*@)?"
        found = re.match(origin, address)
        return cls(found[0] if found else "", PurePosixPath(path), mark + options, system)

    def __fspath__(self) -> str:
        """The whole URL, by which another rank finds the same file."""
        return f"{self.origin}{quote(str(self.path), safe='/=')}{self.options}"

    def __str__(self) -> str:
        return describe(f"{self.origin}{self.path}")

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parts(self) -> tuple[str, ...]:
        return self.path.parts

    @property
    def parent(self) -> Self:
        """A bucket is its own parent."""
        return replace(self, path=self.path.parent) if len(self.parts) > 1 else self

    def resolve(self) -> Self:
        return self

    def is_dir(self) -> bool:
        return bool(self.system.get_file_info(str(self.path)).type == fs.FileType.Directory)

    def iterdir(self) -> list[Self]:
        found = self.system.get_file_info(fs.FileSelector(str(self.path)))
        return [self / info.base_name for info in found]

    def stat(self) -> Status:
        info = self.system.get_file_info(str(self.path))
        if not info.is_file:
            raise FileNotFoundError(2, "No such file", str(self))
        return Status(info.size, info.mtime_ns or 0, info.mtime_ns or 0)

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(self.open_native(), _BUFFER_BYTES)

    def open_native(self) -> pa.NativeFile:
        return self.system.open_input_file(str(self.path))


def remote_files(url: str, note: Note | None) -> list[RemotePath]:
    """The files of a URL that names a file, a folder or a glob, in the order of their names."""
    address, mark, options = url.partition("?")
    wildcard = _WILDCARD.search(address)
    folder = address[: address.rindex("/", 0, wildcard.start())] if wildcard else address
    try:
        root = RemotePath.from_url(folder + mark + options)
        info = root.system.get_file_info(str(root.path))
        if info.is_file:
            return [root]
        if info.type != fs.FileType.Directory:
            raise DataError(f"{root}: no such file or folder")
        listed = root.system.get_file_info(fs.FileSelector(str(root.path), recursive=True))
    except (OSError, pa.ArrowException, ImportError) as error:
        cause = str(error).replace(folder + mark + options, describe(folder))
        raise DataError(f"{describe(url)}: pyarrow cannot reach it: {cause}") from None
    pattern = PurePosixPath(address[len(folder) :].strip("/"))
    names = (PurePosixPath(each.path).relative_to(root.path) for each in listed if each.is_file)
    found = [str(name) for name in names if _is_wanted(pattern, name)]
    return [root / name for name in data_among(url, found, note)]


def _is_wanted(pattern: PurePosixPath, name: PurePosixPath) -> bool:
    return not is_hidden_by(pattern, name) and _matches(pattern.parts, name.parts)


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether the pattern matches the path, or a folder that holds it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])
