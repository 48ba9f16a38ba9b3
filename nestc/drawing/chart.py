"""A panel as lanes, bars and arrows, for the terminal and SVG alike. x runs from 0 to 1."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nestc.drawing.model import Drawing, Panel
from nestc.drawing.words import effects, milliseconds, share_name
from nestc_runtime.plan import Operation, Plan, batch_name
from nestc_runtime.plan.timeline.breakdown import Category, Exposure, exposures
from nestc_runtime.plan.timeline.model import Span

COLOURS = 7  # for batches, in turn


class Extent(NamedTuple):
    left: float
    right: float


@dataclass(frozen=True)
class Bar:
    span: Span
    lane: int
    extent: Extent
    colour: int
    name: str
    exposed: tuple[tuple[Category, Extent], ...]
    event: int | None  # its number in the counterexample

    def label(self, letters: float) -> str:
        """The bar's name, shortened to that many letters. A micro-batch's number is kept."""
        operation = self.span.operation
        short = f"{operation.kind[0]}{operation.number}"
        if operation.number is None:
            short = f"{operation.kind[: max(int(letters) - 1, 3)]}…"
        return next(
            (each for each in (self.name, operation.name, short) if len(each) <= letters), ""
        )


@dataclass(frozen=True)
class Arrow:
    """A wait, drawn from the end of its target to the start of the waiter."""

    target: Bar
    waiter: Bar
    binds: bool  # whether this was the last thing that the waiter needed


@dataclass(frozen=True)
class Window:
    batch: int
    extent: Extent


class Chart:
    def __init__(self, drawing: Drawing, panel: Panel) -> None:
        self.panel, self.timeline = panel, panel.timeline
        self.ranks = self.timeline.ranks or [0]
        # In the order in which a batch comes to them.
        self.streams = list(dict.fromkeys(o.stream for o in in_turn(self.timeline.plan)))
        self._ms, self._counterexample = drawing.ms, drawing.counterexample

    def bars(self, rank: int) -> list[Bar]:
        return [bar for span, bar in self._bars.items() if span.rank == rank]

    def arrows(self, rank: int) -> list[Arrow]:
        return [arrow for arrow in self._arrows if arrow.waiter.span.rank == rank]

    def windows(self, rank: int) -> Iterator[Window]:
        for batch in self.timeline.batches if self.panel.breakdown else ():
            times = self.timeline.frozen_window(rank, batch)
            if times and (extent := self._extent(*times)) and extent.left < extent.right:
                yield Window(batch, extent)

    @cached_property
    def batches(self) -> list[int]:
        return sorted({span.batch for span in self._bars})

    @cached_property
    def missing_wait(self) -> Arrow | None:
        if not (wait := self._counterexample and self._counterexample.missing_wait):
            return None
        events = [bar for bar in self._bars.values() if bar.event]
        for waiter in (bar for bar in events if bar.span.operation == wait.waiter):
            batch = waiter.span.batch - wait.waiter.lead - wait.distance + wait.target.lead
            for target in events:
                if (target.span.operation, target.span.batch) == (wait.target, batch):
                    return Arrow(target, waiter, binds=False)
        return None

    def colour(self, batch: int) -> int:
        return (batch - self.panel.first) % COLOURS

    def batch_name(self, batch: int) -> str:
        return str(batch) if self.timeline.measured else batch_name(batch - self.panel.first)

    def name(self, span: Span) -> str:
        return f"{span.operation.name}[{self.batch_name(span.batch)}]"

    def details(self, bar: Bar) -> Iterator[str]:
        span = bar.span
        yield f"{bar.name} on {span.stream}"
        if bar.event and self._counterexample:
            yield f"{bar.event}. {self._counterexample.events[bar.event - 1].does}"
        if self.panel.breakdown:
            running = "" if span.cpu is None else f", {milliseconds(span.cpu)} on the CPU"
            yield f"takes {milliseconds(span.ms)}{running}"
        for exposure in self._exposures[span]:
            yield f"{share_name(exposure.share)}: {milliseconds(exposure.end - exposure.start)}"
        if targets := self._waits[span]:
            yield f"waits for {', '.join(map(self.name, targets))}"
        yield from effects([span.operation], self.timeline.plan)

    @cached_property
    def _bars(self) -> dict[Span, Bar]:
        extents = ((span, self._extent(span.start, span.end)) for span in self.timeline.spans)
        return {span: self._bar(span, extent) for span, extent in extents if extent}

    def _bar(self, span: Span, extent: Extent) -> Bar:
        parts = ((e.share, self._extent(e.start, e.end)) for e in self._exposures[span])
        return Bar(
            span,
            self.streams.index(span.stream),
            extent,
            self.colour(span.batch),
            self.name(span),
            tuple((share, part) for share, part in parts if part and part.left < part.right),
            self._event_number(span),
        )

    def _event_number(self, span: Span) -> int | None:
        events = self._counterexample.events if self._counterexample else ()
        for number, event in enumerate(events, 1):
            if (event.operation, event.batch) == (span.operation, span.batch):
                return number
        return None

    @cached_property
    def _arrows(self) -> list[Arrow]:
        return [
            Arrow(self._bars[target], bar, self._binds(target, waiter))
            for waiter, bar in self._bars.items()
            for target in self._waits[waiter]
            if target in self._bars
        ]

    def _binds(self, target: Span, waiter: Span) -> bool:
        blocker = self.timeline.blocker(waiter)
        return blocker is not None and target.end == blocker.end

    @cached_property
    def _waits(self) -> dict[Span, list[Span]]:
        targets = defaultdict(list)
        for target, waiter in self.timeline.waits():
            targets[waiter].append(target)
        return targets

    @cached_property
    def _exposures(self) -> dict[Span, list[Exposure]]:
        found = defaultdict(list)
        for exposure in exposures(self.timeline) if self.panel.breakdown else ():
            if exposure.share is not Category.DENSE:
                found[exposure.span].append(exposure)
        return found

    def _extent(self, start: float, end: float) -> Extent | None:
        """The visible part of a time range, rounded so that float error moves nothing."""
        left, right = (round((time - self.panel.start) / self._ms, 9) for time in (start, end))
        return Extent(max(left, 0), min(right, 1)) if right > 0 and left < 1 else None


def in_turn(plan: Plan) -> list[Operation]:
    """The operations, in the order in which they are issued for one batch."""
    return sorted(plan.operations, key=lambda operation: -operation.lead)


def charts(drawing: Drawing) -> list[Chart]:
    return [Chart(drawing, panel) for panel in drawing.panels]
