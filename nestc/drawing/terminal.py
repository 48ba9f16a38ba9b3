"""The timeline in characters. Colour only adds to them, so they read the same in a file."""

import textwrap
from collections.abc import Iterable, Iterator

from rich.text import Text

from nestc.drawing.chart import Bar, Chart, Extent, charts
from nestc.drawing.markup import printable, ticks
from nestc.drawing.model import Drawing
from nestc.drawing.words import fractions, milliseconds, share_name, story
from nestc.prover import Counterexample
from nestc_runtime.plan.timeline.breakdown import Category

NARROWEST = 40
ASCII = str.maketrans("│▼▲░µ…", "|v^:u.")

_BATCHES = [f"color(16) on color({number})" for number in (111, 115, 222, 183, 117, 218, 250)]
_EXPOSED = {
    Category.EXCHANGE: ("X", "bold red"),
    Category.LOOKUP: ("L", "yellow"),
    Category.UPDATE: ("U", "cyan"),
    Category.WAITING: ("W", "magenta"),
    Category.LOADER: ("D", "green"),
}
_EVENT = "bold color(231) on color(160)"
_GUTTER = 11


def terminal_text(drawing: Drawing, columns: int) -> Text:
    width = max(columns, NARROWEST) - _GUTTER
    title = printable(f"{drawing.plan.name}: {drawing.source}")
    lines = [Text(line) for line in textwrap.wrap(title, width + _GUTTER)]
    lines[0].stylize("bold", 0, len(drawing.plan.name))
    for chart in (drawn := charts(drawing)):
        lines += [Text(), *_chart(chart, width, drawing.ms)]
    lines += [Text(), *_legend(drawn[-1], width)]
    if drawing.counterexample:
        lines += [Text(), *_story(drawing.counterexample, width + _GUTTER)]
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines)


class _Row:
    def __init__(self, name: str, width: int) -> None:
        self._name, self._cells = name, [(" ", "")] * width

    def put(self, column: int, characters: str, style: str) -> None:
        for place, character in enumerate(characters[: len(self._cells) - column], column):
            self._cells[place] = character, style

    def is_free(self, start: int = 0, stop: int | None = None) -> bool:
        return all(cell == (" ", "") for cell in self._cells[start:stop])

    def text(self) -> Text:
        name = Text(printable(self._name), "dim")
        name.truncate(_GUTTER - 1)
        name.align("right", _GUTTER - 1)
        return Text.assemble(name, " ", *self._cells)


def _chart(chart: Chart, width: int, ms: float) -> Iterator[Text]:
    breakdown = chart.panel.breakdown
    step = f": {milliseconds(breakdown.step_ms)} a step" if breakdown else ""
    yield Text.assemble((chart.panel.title, "bold"), step)
    for rank in chart.ranks:
        if len(chart.ranks) > 1:
            yield Text(f"rank {rank}", "bold")
        yield from (row.text() for row in _rank(chart, rank, width))
    if breakdown:
        yield _axis(ms, width).text()
        shares = (
            f"{share_name(share)} {milliseconds(breakdown.shares[share])} ({fraction:.0%})"
            for share, fraction in fractions(breakdown).items()
        )
        yield from _listed(shares, width, "none")


def _rank(chart: Chart, rank: int, width: int) -> Iterator[_Row]:
    frozen, exposed = _Row("frozen", width), _Row("exposed", width)
    for window in chart.windows(rank):
        start, stop = _columns(window.extent, width)
        name = f" {chart.batch_name(window.batch)} "
        shade = (name if len(name) < stop - start - 2 else "").center(max(stop - start - 1, 1), "░")
        frozen.put(start, shade, _BATCHES[chart.colour(window.batch)].partition(" on ")[2])
    lanes = [_Row(stream, width) for stream in chart.streams]
    # Where several are too short for a column each, the longest is the one that is seen.
    for bar in sorted(chart.bars(rank), key=lambda bar: bar.extent.right - bar.extent.left):
        start, stop = _columns(bar.extent, width)
        style = _EVENT if bar.event else _BATCHES[bar.colour]
        lanes[bar.lane].put(start, _bar(bar, stop - start), style)
        for share, extent in bar.exposed:
            start, stop = _columns(extent, width)
            if share in _EXPOSED:
                letter, style = _EXPOSED[share]
                exposed.put(start, letter * (stop - start), style)
    gaps = _arrows(chart, rank, lanes, width)
    rows = [row for lane, gap in zip(lanes, gaps, strict=True) for row in (lane, gap)]
    yield from (row for row in (frozen, *rows, exposed) if row in lanes or not row.is_free())


def _bar(bar: Bar, length: int) -> str:
    number = str(bar.event or "")
    if length < 3:
        return (number or ("[]" if length == 2 else "|")).ljust(length)
    label = f"{number} {bar.label(length - 3 - len(number))}" if number else bar.label(length - 2)
    return f"[{label.strip():{length - 2}}]"


def _arrows(chart: Chart, rank: int, lanes: list[_Row], width: int) -> list[_Row]:
    """Draws the waits that delayed an operation, and returns the rows between the lanes."""
    gaps = [_Row("", width) for _ in lanes]
    for arrow in chart.arrows(rank):
        source, goal = arrow.target.lane, arrow.waiter.lane
        if arrow.binds and source != goal:
            column, _ = _columns(arrow.waiter.extent, width)
            upper, lower = sorted((source, goal))
            for row in (*gaps[upper:lower], *lanes[upper + 1 : lower]):
                if row.is_free(column, column + 1):
                    row.put(column, "│", "dim")
            last, head = (goal - 1, "▼") if source < goal else (goal, "▲")
            gaps[last].put(column, head, "none")
    return gaps


def _columns(extent: Extent, width: int) -> tuple[int, int]:
    start = min(round(extent.left * width), width - 1)
    return start, max(round(extent.right * width), start + 1)


def _axis(ms: float, width: int) -> _Row:
    row = _Row("ms", width)
    for tick in ticks(ms, max(2, width // 10)):
        if (column := round(tick / ms * width)) + len(name := f"{tick:,.10g}") <= width:
            row.put(column, name, "dim")
    return row


def _legend(chart: Chart, width: int) -> Iterator[Text]:
    batches, column = _Row("batch", width), 0
    for batch in chart.batches:
        if column + len(name := f" {chart.batch_name(batch)} ") <= width:
            batches.put(column, name, _BATCHES[chart.colour(batch)])
        column += len(name)
    yield batches.text()
    keys = ["▼▲ a wait that held"]
    if chart.panel.breakdown:
        keys += [f"{letter} {share_name(share)}" for share, (letter, _) in _EXPOSED.items()]
    yield from _listed(keys, width, "dim")


def _listed(items: Iterable[str], width: int, style: str) -> Iterator[Text]:
    unbroken = ", ".join(item.replace(" ", "\N{NO-BREAK SPACE}") for item in items)
    for line in textwrap.wrap(unbroken, width):
        yield Text(" " * _GUTTER + " ".join(line.split()), style)


def _story(counterexample: Counterexample, columns: int) -> Iterator[Text]:
    yield Text(f"{counterexample.summary} [{counterexample.obligation}]", "bold red")
    lines = [f"  {counterexample.key}:"] if counterexample.key else []
    lines += [f"  {n}. {name} {does}" for n, (name, does) in enumerate(story(counterexample), 1)]
    for line in (*lines, f"help: {counterexample.help}"):
        yield from map(Text, textwrap.wrap(printable(line), columns, subsequent_indent=" " * 5))
