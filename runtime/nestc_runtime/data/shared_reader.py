"""Reading that the ranks share: each decodes some parts of the files, and they exchange the rows.

The windows, their order and so the global batches are those of `FileData`.
"""

import heapq
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.data.chunk import Part, joined
from nestc_runtime.data.opening import Opener, OpenFile
from nestc_runtime.data.reader import FileData, order_of
from nestc_runtime.data.row_stream import Ending, RowStream, Unit
from nestc_runtime.data.shares import Batch
from nestc_runtime.distributed.agreement import require_same
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input

PART_BYTES = 1 << 16, 1 << 22  # the least and the most, where a file can be cut at will
_PARTS_A_RANK = 16
_AHEAD_VALUES = 1 << 22  # the most that a rank decodes before they are wanted
_AHEAD_BATCHES = 48  # more than any plan reads ahead
_FEW_ROWS = 1000  # an estimate below this may be of blank lines alone


class _Found(NamedTuple):
    """What the rank that opens a file tells the others."""

    file: int
    estimated_rows: int
    has_header: bool
    starts: list[int]  # of its parts
    is_text: bool


class SharedFileData(FileData):
    """Making one, taking a batch and `read_ahead` are collectives on `network`.

    A trainer takes batches ahead of its steps, and after a fault one rank may take one more than
    another. So call `read_ahead` after each step: then taking a batch never waits for a rank.
    """

    def __init__(self, *arguments: Any, network: Network, **options: Any) -> None:
        """The other arguments are `FileData`'s."""
        self._network = network
        self._source: Iterator[Batch] = iter(())
        self._ahead: deque[Batch | DataError] = deque()
        super().__init__(*arguments, **options)

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        self._source = self._exchanged_batches(epoch, start)
        self._ahead.clear()
        while True:
            if not self._ahead:
                self.read_ahead()
            if not self._ahead:
                return
            if isinstance(batch := self._ahead.popleft(), DataError):
                raise batch
            yield batch

    def read_ahead(self) -> None:
        try:
            while len(self._ahead) < _AHEAD_BATCHES and (batch := next(self._source, None)):
                self._ahead.append(batch)
        except DataError as error:  # it belongs to the step that would have had this batch
            self._ahead.append(error)

    def _open(self) -> bool:
        """Each file is checked by one rank, which also reads it unless it is cut into parts."""
        network, sizes = self._network, [path.stat().st_size for path in self.paths]
        require_same(network, {"--data": f"{len(sizes):,} files of {sum(sizes):,} bytes in all"})
        part_bytes = int(np.clip(sum(sizes) // (_PARTS_A_RANK * network.size), *PART_BYTES))
        largest_first = sorted(range(len(sizes)), key=lambda file: -sizes[file])
        loads = [(0, rank) for rank in range(network.size)]
        openers = {file: _assign(loads, sizes[file]) for file in largest_first}
        self._schema = pa.schema({each.name: _arrow_type(each) for each in self._needed})
        self._opener = Opener(self.request, self.paths)
        self._opened: dict[int, OpenFile] = {}
        own = [file for file in range(len(sizes)) if openers[file] == network.rank]
        found = self._open_together(own, part_bytes)
        self._units = _units(found, sizes, openers, network.size)
        parts = (unit for units in self._units for unit in units if unit.owner == network.rank)
        self._open_together(sorted({unit.file for unit in parts} - self._opened.keys()), part_bytes)
        self._estimated_rows = sum(each.estimated_rows for each in found)
        self.has_headers = all(each.has_header for each in found)
        if self._estimated_rows >= _FEW_ROWS:
            return True
        return bool(self._stream(range(len(self._units)), 1).take(1).owners.size)

    def _open_together(self, own: Sequence[int], part_bytes: int) -> list[_Found]:
        """Every rank's findings, in the order of the files. All raise the first file's error."""
        found, failures, file = [], [], 0
        try:
            for file in own:
                if opened := self._opener.open(self.paths[file]):
                    self._opened[file], it = opened, opened.file
                    cuts = it.part_starts(part_bytes), it.is_text
                    found.append(_Found(file, it.estimated_rows, bool(it.names), *cuts))
            self._opener.check_json_keys()
        except DataError as error:
            failures.append((file, str(error)))
        heard = list(map(json.loads, self._network.all_gather_text(json.dumps([found, failures]))))
        if failures := [failure for _, theirs in heard for failure in theirs]:
            raise DataError(min(failures)[1])
        return sorted(_Found(*each) for theirs, _ in heard for each in theirs)

    def _stream(self, files: Sequence[int] | Ints, window_rows: int) -> RowStream:
        units = [unit for file in files for unit in self._units[file]]
        least = -(-window_rows // self._network.size)
        most = max(_AHEAD_VALUES // self._row_values, least)
        return RowStream(units, self._decode, self._network, least, most)

    def _decode(self, unit: Unit) -> Iterator[pa.RecordBatch | Ending]:
        """Text is cut at a line, which may be in a quoted cell. Then the part before it fails.

        So after any fault there, this rank reads the rest of the file, and later parts are void.
        That also gives a real fault its right line.
        """
        part, has_rest = unit.part, False
        if unit.is_text and part.stop is not None:
            try:
                whole = list(self._converted(unit.file, part))
            except DataError:
                part, has_rest = part._replace(stop=None), True
            else:
                yield from (*whole, Ending())
                return
        try:
            yield from self._converted(unit.file, part)
        except DataError as error:
            yield Ending(error=str(error))
        else:
            yield Ending(has_rest)

    def _converted(self, file: int, part: Part) -> Iterator[pa.RecordBatch]:
        for chunk in filter(len, joined(self._opened[file].chunks(part))):
            yield pa.record_batch(self._converter.read(chunk), schema=self._schema)

    def _exchanged_batches(self, epoch: int, start: int) -> Iterator[Batch]:
        random = self._random(epoch)
        stream = self._stream(order_of(len(self._units), random), self.window_rows)
        while len((window := stream.take(self.window_rows)).owners):
            order = order_of(len(window.owners), random)
            wanted = order[start * self._share.batch :]
            start = max(start - self.window_rows // self._share.batch, 0)
            if len(wanted):
                shares = self._share_sizes(len(wanted))
                readers = np.repeat(np.indices(shares.shape)[1].ravel(), shares.ravel())
                own = pa.Table.from_batches(window.own, self._schema)
                rows = self._exchange(own, window.owners, wanted, readers)
                columns = [column.combine_chunks() for column in rows.columns]
                yield from self._as_batches(columns, shares[:, self._share.rank].tolist())

    def _share_sizes(self, rows: int) -> Ints:
        """How many of these rows each rank has in each global batch, as [batches, ranks]."""
        shares = [replace(self._share, rank=rank) for rank in range(self._network.size)]
        full, rest = divmod(rows, self._share.batch)
        sizes = [[len(share.of(count)) for share in shares] for count in (self._share.batch, rest)]
        return np.repeat(sizes, [full, bool(rest)], axis=0)

    def _exchange(self, own: pa.Table, owners: Ints, wanted: Ints, readers: Ints) -> pa.Table:
        """Row `wanted[i]` of the window goes from its owner to `readers[i]`, in that order."""
        network, senders = self._network, owners[wanted]
        places = (np.cumsum(owners == network.rank) - 1)[wanted]  # in `own`
        going = np.flatnonzero(senders == network.rank)
        going = going[np.argsort(readers[going], kind="stable")]
        outgoing = own.take(places[going]).combine_chunks()
        bounds = starts_of(np.bincount(readers[going], minlength=network.size))
        messages = [_serialized(outgoing[first:stop]) for first, stop in pairwise(bounds)]
        sizes, ones = np.array(list(map(len, messages))), np.ones(network.size, np.int64)
        incoming = network.exchanged(sizes, ones, ones)
        received = network.exchanged(np.concatenate(messages), sizes, incoming)
        pieces = [piece for piece in np.split(received, starts_of(incoming)[1:-1]) if len(piece)]
        batches = [pa.ipc.read_record_batch(pa.py_buffer(each), self._schema) for each in pieces]
        arrival = np.argsort(senders[readers == network.rank], kind="stable")
        return pa.Table.from_batches(batches, self._schema).take(np.argsort(arrival))


def _units(
    found: Sequence[_Found], sizes: Sequence[int], openers: dict[int, int], ranks: int
) -> list[list[Unit]]:
    """The parts of each file. Those of the files that are cut even out the ranks' work."""
    whole = np.zeros(ranks, np.int64)
    for each in found:
        whole[openers[each.file]] += sizes[each.file] * (len(each.starts) == 1)
    loads = sorted(zip(whole.tolist(), range(ranks), strict=True))

    def parts_of(file: _Found) -> Iterator[Unit]:
        count = len(file.starts)
        end = sizes[file.file] if file.is_text and count > 1 else None
        for start, stop in zip(file.starts, [*file.starts[1:], end], strict=True):
            owner = _assign(loads, sizes[file.file] // count) if count > 1 else openers[file.file]
            yield Unit(file.file, Part(start, stop), file.is_text, owner)

    return [list(parts_of(each)) for each in found]


def _assign(loads: list[tuple[int, int]], work: int) -> int:
    """Gives the work to the rank that has least. `loads` is a heap of each one's work and rank."""
    load, rank = loads[0]
    heapq.heapreplace(loads, (load + work, rank))
    return rank


def _arrow_type(declared: Input) -> pa.DataType:
    kind = pa.int64() if declared.kind in ("id", "ids") else pa.float32()
    return kind if declared.kind in ("id", "float") else pa.large_list(kind)


def _serialized(rows: pa.Table) -> np.typing.NDArray[np.uint8]:
    if not len(rows):
        return np.empty(0, np.uint8)
    (batch,) = rows.to_batches()
    return np.frombuffer(batch.serialize(), np.uint8)
