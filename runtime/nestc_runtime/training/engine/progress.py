"""Lets one operation use the finished parts of another's result while that one still runs."""

import threading
from collections.abc import Hashable
from functools import partial

from nestc_runtime.devices.base import Work
from nestc_runtime.plan import Operation, Wait


class Progress:
    """Loosens one of a plan's waits, between two operations on one batch in one iteration.

    The waiter starts once its target has announced a part. By then all that the target follows is
    done, so the two operations are the only ones whose order changes, and the waiter must ask
    before it reads anything that the target writes. What follows the waiter still follows both.
    """

    def __init__(self, wait: Wait) -> None:
        self.wait = wait
        self._changed = threading.Condition()
        self._finished: int | None = None  # the target's latest batch to be done, or skipped
        self._parts: set[Hashable] = set()  # of the batch after that one

    def around(self, operation: Operation, batch: int, job: Work) -> list[Work]:
        """What a stream runs for an operation. The order holds even if the job skips its batch."""
        if operation == self.wait.waiter:
            return [partial(self._await_any, batch), job, partial(self.await_all, batch)]
        return [job, partial(self._finish, batch)] if operation == self.wait.target else [job]

    def announce(self, part: Hashable) -> None:
        """The target, which is running, will not change this part again."""
        with self._changed:
            self._parts.add(part)
            self._changed.notify_all()

    def await_part(self, batch: int, part: Hashable) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_done(batch) or part in self._announced(batch))

    def await_all(self, batch: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_done(batch))

    def _finish(self, batch: int) -> None:
        with self._changed:
            self._finished, self._parts = batch, set()
            self._changed.notify_all()

    def _await_any(self, batch: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_done(batch) or self._announced(batch))

    def _is_done(self, batch: int) -> bool:
        return self._finished is not None and self._finished >= batch

    def _announced(self, batch: int) -> set[Hashable]:
        return self._parts if self._finished in (None, batch - 1) else set()
