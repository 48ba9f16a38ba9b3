"""A checkpoint that the ranks have agreed on and checked, from which each takes its own rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from nestc_runtime.checkpoints import parts
from nestc_runtime.checkpoints.manifest import Part
from nestc_runtime.checkpoints.reading import Checkpoint, reading
from nestc_runtime.distributed.agreement import together
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import RankError
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.spec import Table
from nestc_runtime.tables.shard import LAST_USED

_TRIES = 20  # a run may save between one rank's look at its folder and another's


@contextmanager
def reading_together(network: Network, given: Path) -> Iterator[Checkpoint]:
    """As `reading`, but all ranks get the same checkpoint, or the same error."""
    for _ in range(_TRIES):
        with ExitStack() as stack:
            checkpoint, found = _open(network, given, stack)
            if found.count(found[0]) == network.size:
                yield checkpoint
                return
    rank = next(rank for rank, each in enumerate(found) if each != found[0])
    raise RankError(
        f"every rank must load the same checkpoint, but rank 0 has one of step {found[0][0]} "
        f"and rank {rank} has another, of step {found[rank][0]}"
    )


def _open(network: Network, given: Path, stack: ExitStack) -> tuple[Checkpoint, list[list[object]]]:
    opened: list[Checkpoint] = []

    def open_own() -> object:
        opened.append(stack.enter_context(reading(given)))
        return opened[0].manifest.steps, opened[0].manifest.sha256

    found = together(network, "", open_own)
    return opened[0], found


class Source:
    """Making one is a collective, which checks every part and changes nothing in the model.

    If a table lies as it did when it was saved, a rank opens only the parts that it wrote.
    """

    def __init__(
        self,
        model: ShardedModel,
        checkpoint: Checkpoint,
        tables: Collection[Table],
        after: Checkpoint | None = None,
    ) -> None:
        """If the checkpoint adds to `after`, only the increments since then are read."""
        self._model, self._checkpoint = model, checkpoint
        self._tables = {table.name: table for table in tables}
        self.links: list[Checkpoint] = []
        self.is_whole = True
        self.everywhere(lambda: self._find_links(after))
        moved = self.everywhere(lambda: [self._check(link) for link in self.links])
        self._moved = [set().union(*by_rank) for by_rank in zip(*moved, strict=True)]
        """For each link, the tables whose rows now lie on other ranks."""
        self.everywhere(self._check_visible)

    def everywhere(self, work: Callable[[], object]) -> list[list[list[str]]]:
        return together(self._model.network, f"cannot load {self._checkpoint.folder}", work)

    def dense(self, kind: str) -> parts.Sections:
        folder, saved = self._checkpoint.folder, self._checkpoint.manifest.parts
        read = (parts.read_part(folder, part, kind) for part in saved if part.kind == "dense")
        return {owner: tensors for sections in read for owner, tensors in sections.items()}

    def counters(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """By table, counts of the ids that wait for a row, among which are all of this rank's."""
        writers = set(map(self._model.shard.first_holder, self._tables.values()))
        for part in self._checkpoint.manifest.parts:
            if part.kind == "counters" and (self._moved[-1] or part.writer in writers):
                yield from parts.read_part(self._checkpoint.folder, part, parts.COUNTERS).items()

    def rows(self) -> Iterator[tuple[Table, Tensor, dict[str, Tensor]]]:
        """A table, some ids, and their columns. Later rows replace earlier ones of the same ids."""
        for place, link in enumerate(self.links):
            for part, wanted in self._needed(place):
                sections = parts.read_part(link.folder, part, parts.TABLES)
                for name in wanted:
                    columns = _not_evicted(name, sections[name], self.links[place + 1 :])
                    yield self._tables[name], columns.pop(parts.IDS), columns

    def _find_links(self, after: Checkpoint | None) -> None:
        self.links = self._checkpoint.chain()
        names = [link.manifest.sha256 for link in self.links]
        if after is not None and after.manifest.sha256 in names:
            self.links = self.links[names.index(after.manifest.sha256) + 1 :]
            self.is_whole = False

    def _check(self, link: Checkpoint) -> list[str]:
        """Checks this rank's share of the parts. Returns the tables that it finds have moved."""
        network, manifest = self._model.network, link.manifest
        if manifest.ranks == network.size:
            share = [part for part in manifest.parts if part.writer == network.rank]
        else:
            share = list(manifest.parts[network.rank :: network.size])
        with self._checkpoint.naming(link):
            for part in share:
                part.check_size(link.folder)
                parts.check_content(link.folder, part)
        if manifest.ranks != network.size:
            return list(self._tables)
        return [name for part in share for name in self._moved_from(link, part)]

    def _moved_from(self, link: Checkpoint, part: Part) -> Iterator[str]:
        shard, kind = self._model.shard, parts.TABLES if part.rows else parts.COUNTERS
        for name, columns in parts.read_part(link.folder, part, kind).items():
            if (table := self._tables.get(name)) and not (
                shard.first_holder(table) == shard.rank and shard.holds(table, columns[parts.IDS])
            ):
                yield name

    def _check_visible(self) -> None:
        for place, link in enumerate(self.links):
            with self._checkpoint.naming(link):
                for part, _ in self._needed(place):
                    part.check_size(link.folder)

    def _needed(self, place: int) -> Iterator[tuple[Part, list[str]]]:
        """The parts of a link that may hold rows of this rank, with the tables of those rows."""
        moved, shard = self._moved[place], self._model.shard
        writers = {name: shard.first_holder(table) for name, table in self._tables.items()}
        for part in self.links[place].manifest.parts:
            writer = part.writer
            wanted = [name for name in part.rows if name in moved or writers.get(name) == writer]
            if wanted:
                yield part, wanted


def _not_evicted(
    table: str, columns: dict[str, Tensor], later: Sequence[Checkpoint]
) -> dict[str, Tensor]:
    """Less the rows that a later increment found evicted. If one came back, it is saved anew."""
    limits = ((link.manifest.steps, link.manifest.evict_after.get(table)) for link in later)
    horizons = [steps - limit for steps, limit in limits if limit is not None]
    if not horizons:
        return columns
    alive = torch.nonzero(columns[LAST_USED][:, 0] >= max(horizons))[:, 0]
    return {name: column[alive] for name, column in columns.items()}
