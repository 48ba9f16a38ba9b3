"""The batches that have been read ahead and not yet trained. None is lost or used twice."""

import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from torch.utils.data import DataLoader

from nestc_runtime.batches.snapshots import Snapshot
from nestc_runtime.errors import BatchError, NestWarning

Copy = Callable[[object], Snapshot]
Item = Snapshot | BaseException | None
"""A batch, what the iterator raised in its place, or None once there are no more."""


class Feed:
    def __init__(self, iterator: Iterator[object], copy: Copy) -> None:
        self.iterator = iterator
        self.ahead: deque[Snapshot | BaseException] = deque()
        self.exhausted = False
        self.taken = 0  # of the current run's batches
        self.is_single = False  # whether the current run gets only one
        self._copy = copy

    def item(self, batch: int) -> Item:
        """The current run's batch of that number. They are asked for in order."""
        if self.is_single and batch:
            return None
        place = batch - self.taken
        failed = bool(self.ahead) and isinstance(self.ahead[-1], BaseException)
        if place == len(self.ahead) and not (self.exhausted or failed):
            self._read()
        return self.ahead[place] if place < len(self.ahead) else None

    def take(self) -> None:
        """The oldest batch has had its step. A rank that has run out has none to give up."""
        self.taken += 1
        if self.ahead:
            self.ahead.popleft()

    def _read(self) -> None:
        try:
            self.ahead.append(self._copy(next(self.iterator)))
        except StopIteration:
            self.exhausted = True
        except BaseException as error:  # it surfaces at this batch's step, after the earlier ones
            self.ahead.append(error)


class Feeds:
    """Finds the batches that were read ahead, when an iterator is given again."""

    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._feeds: list[Feed] = []

    def of(self, batches: Iterable[object], restart: bool | None = None) -> Feed:
        """`restart` says whether `iter` has rewound the batches, or is None if nobody has said."""
        try:
            iterator = iter(batches)
        except TypeError as error:
            raise BatchError(f"expected an iterable of batches: {error}") from error
        self._feeds = [feed for feed in self._feeds if _can_return(feed)]
        feed = next((feed for feed in self._feeds if feed.iterator is iterator), None)
        if feed is None:
            feed = Feed(iterator, self._copy)
            self._feeds.append(feed)
        # With persistent workers, a DataLoader has one iterator, which it rewinds.
        if restart or isinstance(batches, DataLoader):
            feed.ahead.clear()
        elif restart is None and feed.ahead and _may_rewind(batches, iterator):
            warnings.warn(
                f"this `{type(batches).__name__}` gave the same iterator as before, so the batches "
                "that were read ahead from it come first; if its `__iter__` rewinds it, pass "
                "`restart=True`, and if it goes on where it was, `restart=False`",
                NestWarning,
                stacklevel=4,
            )
        feed.exhausted = False  # a loader may rewind one iterator for each epoch
        return feed


def _may_rewind(batches: object, iterator: object) -> bool:
    """Python's own iterators never do, and torch's only when their loader is asked again."""
    library = type(iterator).__module__.partition(".")[0]
    if library == "torch":
        return batches is not iterator
    return library not in {*sys.stdlib_module_names, "nestc_runtime"}


def _can_return(feed: Feed) -> bool:
    """Whether anyone else still holds the iterator. Many kinds allow no weak reference."""
    references_from_the_feed_and_this_call = 2
    return sys.getrefcount(feed.iterator) > references_from_the_feed_and_this_call
