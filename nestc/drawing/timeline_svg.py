"""The timeline as SVG: a lane for each stream, under one axis of time."""

import textwrap
from collections.abc import Iterator

from markupsafe import Markup

from nestc.drawing.chart import Arrow, Bar, Chart, Extent, charts
from nestc.drawing.markup import CHARACTER, arrowhead, box, details, path, picture, tag, text, ticks
from nestc.drawing.model import Drawing
from nestc.drawing.words import fractions, milliseconds, share_name, story
from nestc.prover import Counterexample
from nestc_runtime.plan.timeline.breakdown import Category

_WIDTH, _PAD, _LEFT, _RIGHT = 1100, 20, 92, 1080
_LANE, _BAR, _WINDOW_TITLE = 32, 19, 14
_LETTER = 10.5 * CHARACTER
_LINE, _UNDERLINE = 19, 3.5

_STRIPES = tag(
    "pattern",
    "",
    path("stripe", "M", 1, 0, "V", 5),
    id="stripes",
    width=5,
    height=5,
    patternUnits="userSpaceOnUse",
    patternTransform="rotate(45)",
)


def timeline_svg(drawing: Drawing, alone: bool = True) -> Markup:
    """Draws the timeline. Unless it stands `alone`, the page gives the title and the story."""
    sheet = _Sheet(drawing)
    parts = [_STRIPES, *sheet.parts(alone)]
    label = f"the timeline of {drawing.plan.name}, {drawing.source}"
    return picture(label, _WIDTH, sheet.y + _PAD / 2, parts, alone)


class _Sheet:
    """Each method draws at `y`, and moves it down."""

    def __init__(self, drawing: Drawing) -> None:
        self._drawing, self._charts = drawing, charts(drawing)
        timed = drawing.panel.breakdown is not None
        self._ticks = [ms for ms in ticks(drawing.ms, 12) if timed and ms <= drawing.ms]
        self._names: dict[Bar, str] = {}
        self.y = 0.0

    def parts(self, alone: bool) -> Iterator[Markup]:
        drawing = self._drawing
        if alone:
            source = tag("tspan", "muted plain", drawing.source, dx=10)
            yield text("title", _PAD, self._down(32), drawing.plan.name, source)
        for chart in self._charts:
            yield self._heading(chart)
            for rank in chart.ranks:
                yield from self._rank(chart, rank)
        yield from self._axis()
        yield from self._legend(self._charts[-1])
        if alone and drawing.counterexample:
            yield from self._story(drawing.counterexample)

    def _down(self, distance: float) -> float:
        self.y += distance
        return self.y

    def _heading(self, chart: Chart) -> Markup:
        words = [tag("tspan", "heading", chart.panel.title)]
        if breakdown := chart.panel.breakdown:
            step = f"{milliseconds(breakdown.step_ms)} a step"
            words.append(tag("tspan", "step", step, dx=10))
            for share, fraction in fractions(breakdown).items():
                if fraction >= 0.005:
                    words.append(tag("tspan", f"share {share}", "■", dx=16))
                    words.append(tag("tspan", "muted", f"{share_name(share)} {fraction:.0%}", dx=4))
        return text("", _PAD, self._down(30), words)

    def _rank(self, chart: Chart, rank: int) -> Iterator[Markup]:
        top, streams = self._down(10), chart.streams
        lanes, bottom = top + _WINDOW_TITLE, self._down(_WINDOW_TITLE + _LANE * len(streams))
        if len(chart.ranks) > 1:
            yield text("strong", _PAD, top + 11, f"rank {rank}")
        for window in chart.windows(rank):
            x, width = _place(window.extent)
            yield box(f"window c{chart.colour(window.batch)}", x, top, width, bottom - top, 3)
            name = f"frozen window of {chart.batch_name(window.batch)}"
            if len(name) * _LETTER < width:
                yield text("small muted", x + 5, top + 11, name)
        for ms in self._ticks:
            yield path("grid", "M", _x(ms / self._drawing.ms), lanes, "V", bottom)
        for lane, stream in enumerate(streams):
            y = lanes + _LANE * (lane + 0.5)
            yield path("grid", "M", _LEFT, y, "H", _RIGHT)
            yield text("muted end", _LEFT - 9, y + 4, _shortened(stream, 11))
        for arrow in chart.arrows(rank):
            yield self._arrow("wait" if arrow.binds else "wait slack", arrow, lanes)
        yield from (self._bar(chart, bar, lanes) for bar in chart.bars(rank))
        if chart.missing_wait:
            yield self._arrow("wait missing", chart.missing_wait, lanes)
        for bar in chart.bars(rank):
            if bar.event:
                yield _badge(bar.event, _x(bar.extent.left) + 2, _top(bar, lanes) - 1)

    def _bar(self, chart: Chart, bar: Bar, lanes: float) -> Markup:
        (x, width), y = _place(bar.extent), _top(bar, lanes)
        parts = [details(chart.details(bar)), box("work", x, y, width, _BAR, min(3, width / 3))]
        for share, extent in bar.exposed:
            left, length = _place(extent)
            if share is Category.EXCHANGE:
                parts.append(box("striped", left, y, length, _BAR))
            parts.append(box(f"share {share}", left, y + _BAR, length, _UNDERLINE))
        if label := bar.label((width - 3) / _LETTER):
            parts.append(text("label", x + width / 2, y + 13, label))
        role = " event" if bar.event else " aside" if self._drawing.counterexample else ""
        return tag("g", f"bar c{bar.colour}{role}", parts, id=self._name(bar))

    def _arrow(self, kind: str, arrow: Arrow, lanes: float) -> Markup:
        target, waiter = arrow.target, arrow.waiter
        # 1 is downwards. Within a lane, an arrow dips underneath.
        leaves = 1 if waiter.lane >= target.lane else -1
        arrives = 1 if waiter.lane > target.lane else -1
        x0, x1 = _x(target.extent.right), _x(waiter.extent.left)
        y0 = _top(target, lanes) + _BAR * (1 + leaves) / 2
        y1 = _top(waiter, lanes) + _BAR * (1 - arrives) / 2
        if arrives < 0 and waiter.exposed:
            y1 += _UNDERLINE
        bend = max(abs(y1 - y0) / 2, 6)
        curve = ("C", x0, y0 + leaves * bend, x1, y1 - arrives * bend, x1, y1 - 3 * arrives)
        shape = [path("shaft", "M", x0, y0, *curve), arrowhead(x1, y1, 0, arrives)]
        return tag("g", kind, shape, data_from=self._name(target), data_to=self._name(waiter))

    def _name(self, bar: Bar) -> str:
        return self._names.setdefault(bar, f"b{len(self._names)}")

    def _axis(self) -> Iterator[Markup]:
        y = self._down(16 if self._ticks else 0)
        for ms in self._ticks:
            unit = "" if ms else " ms"
            yield text("small muted middle", _x(ms / self._drawing.ms), y, f"{ms:,.10g}{unit}")

    def _legend(self, chart: Chart) -> Iterator[Markup]:
        x, y = float(_LEFT), self._down(26)
        yield text("muted end", x - 9, y, "batch")
        for batch in chart.batches[:12]:
            width = max(30, len(name := chart.batch_name(batch)) * _LETTER + 8)
            swatch = [box("work", x, y - 12, width, 16, 3), text("label", x + width / 2, y, name)]
            yield tag("g", f"c{chart.colour(batch)}", swatch)
            x += width + 3
        keys = [("wait", "a wait that held"), ("wait slack", "a wait with slack")]
        if chart.missing_wait:
            keys.append(("wait missing", "the missing wait"))
        x += 24
        for kind, meaning in keys:
            shape = [path("shaft", "M", x, y - 4, "h", 19), arrowhead(x + 22, y - 4, 1, 0)]
            yield from (tag("g", f"key {kind}", shape), text("muted", x + 28, y, meaning))
            x += 145
        if chart.panel.breakdown:
            yield box("striped", x, y - 12, 22, 12)
            yield box(f"share {Category.EXCHANGE}", x, y, 22, _UNDERLINE)
            yield text("muted", x + 28, y, "exposed communication")
        self._down(8)

    def _story(self, counterexample: Counterexample) -> Iterator[Markup]:
        obligation = tag("tspan", "muted plain", f"[{counterexample.obligation}]", dx=8)
        yield text("heading bad", _PAD, self._down(34), counterexample.summary, obligation)
        if counterexample.key:
            yield text("muted", _PAD, self._down(_LINE + 2), f"{counterexample.key}:")
        for number, (name, does) in enumerate(story(counterexample), 1):
            y = self._down(_LINE + 4)
            yield _badge(number, _PAD + 8, y - 4)
            yield text("", _PAD + 24, y, tag("tspan", "strong", name), tag("tspan", "", does, dx=8))
        self._down(6)
        for line in textwrap.wrap(f"help: {counterexample.help}", 150):
            yield text("", _PAD, self._down(_LINE), line)
        self._down(10)


def _x(fraction: float) -> float:
    return _LEFT + (_RIGHT - _LEFT) * fraction


def _place(extent: Extent) -> tuple[float, float]:
    """The left edge and the width. Work that takes no time is still seen."""
    return _x(extent.left), max(_x(extent.right) - _x(extent.left), 2.5)


def _top(bar: Bar, lanes: float) -> float:
    return lanes + _LANE * bar.lane + (_LANE - _BAR) / 2


def _badge(number: int, x: float, y: float) -> Markup:
    return tag("g", "badge", tag("circle", "", cx=x, cy=y, r=8), text("", x, y + 3.7, str(number)))


def _shortened(name: str, letters: int) -> str:
    return name if len(name) <= letters else f"{name[: letters - 1]}…"
