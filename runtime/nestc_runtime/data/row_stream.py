"""The rows of parts that different ranks decode, in the parts' order.

No rank knows how many rows a part has until it is decoded. So they work in rounds: each decodes
its next parts, keeps the rows, and tells the others how many there were.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nestc_runtime.core.arrays import Ints
from nestc_runtime.data.chunk import Part
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import DataError


class Unit(NamedTuple):
    """A part of a file, and the rank that decodes it."""

    file: int
    part: Part
    is_text: bool
    owner: int


class Ending(NamedTuple):
    """What follows a unit's last rows."""

    has_rest: bool = False  # it went on to the end of its file, whose later units are void
    error: str | None = None


class Window(NamedTuple):
    owners: Ints  # the rank that holds each row
    own: list[pa.RecordBatch]  # this rank's, in order


class RowStream:
    """In a round a rank decodes until it holds `least` rows and a unit ends, or holds `most`."""

    def __init__(
        self,
        units: Sequence[Unit],
        decode: Callable[[Unit], Iterator[pa.RecordBatch | Ending]],
        network: Network,
        least: int,
        most: int,
    ) -> None:
        self._units, self._decode, self._network = units, decode, network
        self._least, self._most = least, most
        # Every rank knows these.
        self._current = 0
        self._rows: Counter[int] = Counter()  # of each unit, decoded and not yet taken
        self._endings: dict[int, Ending] = {}
        # These are its own.
        self._to_decode = deque(n for n, unit in enumerate(units) if unit.owner == network.rank)
        self._decoding: Iterator[pa.RecordBatch | Ending] | None = None
        self._held: dict[int, deque[pa.RecordBatch]] = defaultdict(deque)

    def take(self, rows: int) -> Window:
        """A collective: the next so many rows, or all that are left. Every rank raises a fault."""
        owners, counts = [], []
        own: list[pa.RecordBatch] = []
        while rows and (unit := self._current) < len(self._units):
            if count := min(self._rows[unit], rows):
                owners.append(self._units[unit].owner)
                counts.append(count)
                own += self._take_held(unit, count)
                self._rows[unit] -= count
                rows -= count
            elif unit in self._endings:
                self._end_unit()
            else:
                self._decode_round()
        return Window(np.repeat(np.array(owners, np.int64), counts), own)

    def _take_held(self, unit: int, rows: int) -> Iterator[pa.RecordBatch]:
        held = self._held.get(unit)
        while held and rows:
            batch = held.popleft()
            if len(batch) > rows:
                held.appendleft(batch[rows:])
            yield (taken := batch[:rows])
            rows -= len(taken)

    def _end_unit(self) -> None:
        ending, file = self._endings[self._current], self._units[self._current].file
        if ending.error is not None:
            raise DataError(ending.error)
        while True:
            for state in (self._rows, self._endings, self._held):
                state.pop(self._current, None)
            if self._to_decode and self._to_decode[0] == self._current:
                self._finish_decoding()
            self._current += 1
            later = self._units[self._current : self._current + 1]
            if not (ending.has_rest and later and later[0].file == file):
                return

    def _decode_round(self) -> None:
        """The current unit's owner holds no rows, so it always makes progress."""
        held = sum(len(batch) for batches in self._held.values() for batch in batches)
        news: list[tuple[int, int | Ending]] = []
        while self._to_decode and held < (self._most if self._decoding else self._least):
            unit = self._to_decode[0]
            self._decoding = self._decoding or self._decode(self._units[unit])
            if isinstance(found := next(self._decoding), Ending):
                news.append((unit, found))
                self._finish_decoding()
            else:
                news.append((unit, len(found)))
                self._held[unit].append(found)
                held += len(found)
        for theirs in self._network.all_gather_text(json.dumps(news)):
            for unit, found in json.loads(theirs):
                if isinstance(found, int):
                    self._rows[unit] += found
                else:
                    self._endings[unit] = Ending(*found)

    def _finish_decoding(self) -> None:
        self._to_decode.popleft()
        self._decoding = None
