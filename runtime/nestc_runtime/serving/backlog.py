"""How long a request that arrives now would wait, and whether that is too long.

Each request's time is estimated from an idle server. A busy one is slower, most of all because
reading requests takes time from the model. So the estimates are scaled by the pace at which the
queue has really been served since it was last empty.
"""

import math
from http import HTTPStatus

from nestc_runtime.serving.protocol import Refusal
from nestc_runtime.serving.settings import QUEUE_REQUESTS

_PRIOR = 0.05  # of the limit: estimates count as right for that long, so one stall sets no pace
_OVERLOADED = 0.25  # of the limit: the longest wait that is let in while others are being refused


class Backlog:
    """`limit` is the longest wait. It and all other times are in seconds."""

    def __init__(self, limit: float) -> None:
        self._limit, self._requests = limit, 0
        self._waiting = 0.0  # estimated
        self._done = self._taken = 0.0  # recent work: its estimate, and the time that it took
        self._counted_at = self._refused_at = -math.inf

    @property
    def seconds(self) -> float:
        prior = _PRIOR * self._limit
        return self._waiting * (self._taken + prior) / (self._done + prior)

    def require_room(self, now: float) -> None:
        """A long queue absorbs a burst. Under lasting overload it only makes every answer late."""
        is_overloaded = now - self._refused_at < self._limit
        longest = self._limit * (_OVERLOADED if is_overloaded else 1)
        if self._requests >= QUEUE_REQUESTS or self.seconds > longest:
            self._refused_at = now
            raise overloaded(
                f"its queue holds {self._requests} requests and {self.seconds:.1f} s of work"
            )

    def is_overdue(self, arrived: float, now: float) -> bool:
        """Whether a request that was let in has waited too long, while others were refused.

        The pace is not yet known when an overload begins, so too many may be let in then.
        """
        return now - arrived > self._limit and self._refused_at >= arrived

    def add(self, estimate: float, now: float) -> None:
        if not self._requests:
            self._counted_at = now
        self._requests += 1
        self._waiting += estimate

    def remove(self, estimate: float, now: float, *, was_computed: bool) -> None:
        self._requests -= 1
        self._waiting -= estimate
        if not self._requests:
            self._waiting = self._done = self._taken = 0.0
        elif was_computed:
            elapsed, self._counted_at = now - self._counted_at, now
            kept = math.exp(-elapsed / self._limit)
            self._done, self._taken = kept * self._done + estimate, kept * self._taken + elapsed


def overloaded(cause: str) -> Refusal:
    return Refusal(f"the server is overloaded: {cause}", HTTPStatus.SERVICE_UNAVAILABLE)
