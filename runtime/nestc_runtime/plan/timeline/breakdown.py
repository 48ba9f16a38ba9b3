"""Where a step goes. Time between dense passes is charged to the work that held the next one up."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import Self

from nestc_runtime.plan import Kind, Operation, Work
from nestc_runtime.plan.timeline.model import Span, Timeline


class Category(StrEnum):
    """What a part of a step's time is spent on."""

    DENSE = "dense"
    LOOKUP = "exposed_lookup"
    EXCHANGE = "exposed_exchange"
    WAITING = "waiting_for_ranks"
    UPDATE = "exposed_update"
    LOADER = "loader"
    OTHER = "other"  # the user's loop, and handing work from stream to stream


_WARM_UP_STEPS = 5
_CATEGORIES = {
    Work.USER: Category.OTHER,
    Work.LOOKUP: Category.LOOKUP,
    Work.EXCHANGE: Category.EXCHANGE,
    Work.DENSE: Category.DENSE,
    Work.UPDATE: Category.UPDATE,
}


@dataclass(frozen=True)
class Exposure:
    """A part of a span during which its rank's next dense pass was waiting for it."""

    span: Span
    start: float
    end: float
    share: Category


@dataclass(frozen=True)
class Breakdown:
    """Milliseconds of a mean step on a mean rank."""

    shares: Mapping[Category, float]

    @property
    def step_ms(self) -> float:
        return sum(self.shares.values())

    @classmethod
    def from_json(cls, fields: Mapping[str, float]) -> Self:
        return cls({share: fields[f"{share}_ms"] for share in Category})

    def to_json(self) -> dict[str, float]:
        return {"step_ms": self.step_ms} | {f"{key}_ms": ms for key, ms in self.shares.items()}

    def __str__(self) -> str:
        whole = self.step_ms or 1
        return "\n".join(
            f"  {share.replace('_', ' '):18}{ms:12,.2f} ms {ms / whole:6.1%}"
            for share, ms in self.shares.items()
        )


def breakdown(timeline: Timeline, steps: range | None = None) -> Breakdown:
    """Splits a mean step into categories. A step ends when its dense work does."""
    steps = _steady(timeline.batches) if steps is None else steps
    shares = dict.fromkeys(Category, 0.0)
    for rank in timeline.ranks:
        dense = timeline.dense_spans(rank)
        for previous, span in zip([None, *dense], dense, strict=False):
            if span.batch in steps:
                for share, ms in _up_to_end_of(timeline, span, previous):
                    shares[share] += ms / len(steps) / len(timeline.ranks)
    return Breakdown(shares)


def exposures(timeline: Timeline) -> Iterator[Exposure]:
    for rank in timeline.ranks:
        for previous, span in pairwise(timeline.dense_spans(rank)):
            yield from _holding_up(timeline, span, previous.end)


def category_of(operation: Operation) -> Category:
    if operation.kind is Kind.READ:
        return Category.LOADER
    return _CATEGORIES[operation.kind.record.work]


def _steady(batches: list[int]) -> range:
    """The steps to measure: all but the first few, which load kernels and fill the pipeline."""
    if not batches:
        return range(0)
    return range(batches[min(_WARM_UP_STEPS, len(batches) // 2)], batches[-1] + 1)


def _up_to_end_of(
    timeline: Timeline, dense: Span, previous: Span | None
) -> Iterator[tuple[Category, float]]:
    since = previous.end if previous else min(span.start for span in timeline.spans)
    yield Category.DENSE, dense.end - max(since, dense.start)
    unexplained = dense.start - since
    for exposure in _holding_up(timeline, dense, since):
        unexplained -= exposure.end - exposure.start
        yield exposure.share, exposure.end - exposure.start
    yield Category.OTHER, max(unexplained, 0.0)


def _holding_up(timeline: Timeline, dense: Span, since: float) -> Iterator[Exposure]:
    """Follows the critical path back from a dense pass, as far as `since`."""
    until, span = dense.start, timeline.blocker(dense)
    while span is not None and min(until, span.end) > since:
        start, end = max(span.start, since), min(until, span.end)
        joined = min(max(start, _last_arrival(timeline, span)), end)
        if joined < end:
            yield Exposure(span, joined, end, category_of(span.operation))
        if start < joined:
            yield Exposure(span, start, joined, Category.WAITING)
        until, span = min(start, end), timeline.blocker(span)


def _last_arrival(timeline: Timeline, span: Span) -> float:
    if span.operation not in timeline.collectives:
        return span.start
    everywhere = (timeline.find(rank, span.operation, span.batch) for rank in timeline.ranks)
    return max(other.start for other in everywhere if other)
