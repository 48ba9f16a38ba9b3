"""Reads a file as blocks of whole lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import BinaryIO, cast

import numpy as np
import pyarrow as pa

from nestc_runtime.data import limits
from nestc_runtime.data.chunk import WHOLE, Part
from nestc_runtime.data.files import DataPath
from nestc_runtime.errors import DataError

BLOCK_CHARACTERS = 1 << 19
SAMPLE_LINES = 200  # from which a file's layout is decided
_FIRST_BYTES = 1 << 14, 1 << 16
_BLANK = b" \t\n,;|\x01"
_LATIN = "nestc-latin"
_NOT_DATA = re.compile(r"/$|^__MACOSX/|(^|/)(\.[^./]|_SUCCESS$)")  # among a zip's members
_DAMAGE = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)


@dataclass(frozen=True)
class Block:
    text: bytes  # UTF-8, with every line ending in "\n"
    first_line: int
    count: int  # of lines
    progress: float  # about how much of the file has been read, from 0 to 1

    def lines(self) -> Iterator[str]:
        return map(bytes.decode, io.BytesIO(self.text))

    def from_line(self, line: int) -> "Block":
        skipped = min(max(line - self.first_line, 0), self.count)
        text = self.text.split(b"\n", skipped)[-1]
        return Block(text, self.first_line + skipped, self.count - skipped, self.progress)


def read_blocks(path: DataPath, part: Part = WHOLE) -> Generator[Block, None, None]:
    """Only a file that `can_be_cut` has parts.

    Counting the lines before a part means reading them. So if the part has a stop, its lines are
    numbered from 1, and `locate_line` gives their place in the file.
    """
    line, blank = 1 + (_lines_before(path, part) if part.stop is None else 0), 0
    try:
        with path.open("rb") as raw, _text_of(raw, part) as stream:
            size = path.stat().st_size
            while data := _next_lines(path, stream, line):
                blank = blank + len(data) if holds_only(_BLANK, data) else 0
                if blank > limits.BLANK_BYTES:
                    limit = f"the limit of {limits.BLANK_BYTES:,} bytes"
                    raise DataError(f"{path}:{line}: the blank lines up to here are past {limit}")
                count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                yield Block(data, line, count, raw.tell() / size)
                line += count
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path}: cannot be read from line {line} on: {cause}") from error


def holds_only(characters: bytes, text: bytes) -> bool:
    return not (text[:64].strip(characters) or text.translate(None, characters))


def can_be_cut(head: bytes) -> bool:
    """Whether a file that starts so can be read from any line on."""
    is_compressed = any(map(head.startswith, _DECOMPRESSORS))
    return not is_compressed and json.detect_encoding(head[:4]).startswith("utf-8")


def locate_line(path: DataPath, part: Part, line: int) -> str:
    return f"{path}:{line + (0 if part.stop is None else _lines_before(path, part))}"


def _lines_before(path: DataPath, part: Part) -> int:
    count = 0
    for start in range(0, part.start, BLOCK_CHARACTERS):
        earlier = Part(start, min(start + BLOCK_CHARACTERS, part.start))
        count += sum(block.count for block in read_blocks(path, earlier))
    return count


def first_block(path: DataPath, is_cut: bool = False) -> Block | None:
    """The first that is not blank. If it `is_cut`, it has little more than the lines to sample."""
    for size in _FIRST_BYTES if is_cut else ():
        with suppress(DataError), closing(read_blocks(path, Part(0, size))) as blocks:
            lines = block.text.lstrip().count(b"\n") if (block := next(blocks, None)) else 0
            if block and lines >= (1 if block.progress == 1 else SAMPLE_LINES):
                return block
    with closing(read_blocks(path)) as blocks:
        return next((block for block in blocks if not block.text.isspace()), None)


def first_bytes(path: DataPath, count: int) -> bytes:
    """After any decompression; none if the file is damaged."""
    with suppress(*_DAMAGE), path.open("rb") as raw:
        return _decompressed(raw).read(count)
    return b""


def _next_lines(path: DataPath, stream: io.TextIOWrapper, first_line: int) -> bytes:
    """About a block's worth, to the end of a line. A long line is read a piece at a time."""
    if not (text := stream.read(BLOCK_CHARACTERS)):
        return b""
    pieces = [_encoded(text)]
    _refuse_binary(path, pieces[0], first_line)
    length = len(pieces[0]) - pieces[0].rfind(b"\n") - 1
    while text := stream.readline(BLOCK_CHARACTERS):
        pieces.append(_encoded(text))
        length += len(pieces[-1]) or len(text)
        if length > limits.LINE_BYTES or b"\0" in pieces[-1]:
            line = first_line + pieces[0].count(b"\n")
            _refuse_binary(path, pieces[-1], line)
            limit = f"the limit of {limits.LINE_BYTES:,} bytes"
            raise DataError(f"{path}:{line}: this line is longer than {limit}")
        if text.endswith("\n"):
            break
    return b"".join(pieces if pieces[-1].endswith(b"\n") else [*pieces, b"\n"])


def _encoded(text: str) -> bytes:
    # Files joined with `cat` have byte-order marks in the middle too.
    return text.replace("\ufeff", "").encode()


def _refuse_binary(path: DataPath, text: bytes, first_line: int) -> None:
    if (place := text.find(b"\0")) >= 0:
        line = first_line + text.count(b"\n", 0, place)
        raise DataError(
            f"{path}:{line}: binary data, where Parquet, JSON Lines or delimited text is expected"
        )


def _only_member(raw: BinaryIO) -> object:
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not _NOT_DATA.search(name)]
    if "xl/workbook.xml" in names:
        raise OSError("it is an Excel workbook; save the sheet as CSV")
    if names and all(name.endswith(".npy") for name in names):
        raise OSError(
            "it is a numpy npz archive; save its arrays as the columns of a Parquet file, with "
            "pyarrow.parquet.write_table"
        )
    if len(names) != 1:
        raise OSError(f"it is an archive of {len(names)} files; unpack it and name the folder")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise OSError(str(error)) from error


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[BinaryIO], object]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): lambda raw: pa.CompressedInputStream(raw, "zstd"),
    (b"\x04\x22\x4d\x18",): lambda raw: pa.CompressedInputStream(raw, "lz4"),
    (b"PK\x03\x04",): _only_member,
}


def _decompressed(raw: io.BufferedReader) -> io.BufferedReader:
    head = raw.peek(8)
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            return io.BufferedReader(cast(io.RawIOBase, decompress(raw)))
    return raw


def _text_of(raw: io.BufferedReader, part: Part) -> io.TextIOWrapper:
    if part == WHOLE:
        return _decoded(_decompressed(raw))
    start = _line_start(raw, part.start)
    stop = None if part.stop is None else _line_start(raw, part.stop)
    raw.seek(start)
    return io.TextIOWrapper(
        raw if stop is None else io.BytesIO(raw.read(stop - start)), "utf-8", _LATIN
    )


def _line_start(raw: io.BufferedReader, place: int) -> int:
    """Of the first line that starts there or later."""
    if not place:
        return 0
    raw.seek(min(place - 1, raw.seek(0, io.SEEK_END)))
    if len(raw.readline(limits.LINE_BYTES)) == limits.LINE_BYTES:
        raise OSError("there is no line feed to cut it at")
    return raw.tell()


def _decoded(stream: io.BufferedReader) -> io.TextIOWrapper:
    encoding = json.detect_encoding(stream.peek(4)[:4])
    return io.TextIOWrapper(stream, encoding, _LATIN if encoding.startswith("utf-8") else "strict")


def _as_latin(error: UnicodeError) -> tuple[str, int]:
    """Reads a byte that is not UTF-8 as Windows' Latin-1; the first may come late in a file."""
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_LATIN, _as_latin)
