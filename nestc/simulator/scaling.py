"""How throughput grows with the workers, when each keeps its number of samples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path

from nestc.simulator.memory import DoesNotFit
from nestc.simulator.prediction import Simulator
from nestc_dsl.program import Program

_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 690, 70, 365
_COLOURS = ("#0b6bcb", "#c2410c")


@dataclass(frozen=True)
class Point:
    workers: int
    step_ms: float
    samples_per_second: float


def scaling(simulator: Simulator, program: Program, plan: Path | None = None) -> list[Point]:
    """At the cluster's size and each power of two below it, where the program fits."""
    most = simulator.cluster.workers
    samples, points = -(-program.train.batch // most), []
    for workers in sorted({most, *(1 << power for power in range(most.bit_length()))}):
        resized = replace(simulator, cluster=replace(simulator.cluster, workers=workers))
        train = replace(program.train, batch=samples * workers)
        with suppress(DoesNotFit):
            step_ms = resized.predict(replace(program, train=train), plan).step_ms
            points.append(Point(workers, step_ms, 1000 * train.batch / step_ms))
    return points


def unpipelined(program: Program) -> Program:
    plain = replace(program.schedule, lookahead=0, micro_batches=1, staleness=0)
    return replace(program, schedule=plain)


def plot(title: str, curves: Mapping[str, Sequence[Point]]) -> str:
    """An SVG of each worker's throughput, which perfect scaling would keep level."""
    points = [point for curve in curves.values() for point in curve]
    axes = _Axes(sorted({p.workers for p in points}), _round_up(max(map(_each, points))))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="12" fill="#1f2937">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 26, f"{title}: samples a second on each worker (simulated)", "start", 15),
        *axes.grid(),
    ]
    for place, (name, curve) in enumerate(curves.items()):
        parts += axes.curve(name, curve, place)
    return "\n".join([*parts, "</svg>\n"])


@dataclass(frozen=True)
class _Axes:
    workers: Sequence[int]
    top: float

    def x(self, workers: int) -> float:
        octaves = math.log2(self.workers[-1] / self.workers[0]) or 1
        return _LEFT + (_RIGHT - _LEFT) * math.log2(workers / self.workers[0]) / octaves

    def y(self, rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * rate / self.top

    def grid(self) -> Iterator[str]:
        for rate in (self.top * fifth / 5 for fifth in range(6)):
            yield f'<path d="M{_LEFT} {self.y(rate):.1f}H{_RIGHT}" stroke="#e5e7eb"/>'
            yield _text(_LEFT - 8, self.y(rate) + 4, f"{rate:,.10g}", "end")
        labelled = math.inf
        for workers in reversed(self.workers):
            if labelled - self.x(workers) > 8 * len(f"{workers:,}"):
                labelled = self.x(workers)
                yield _text(labelled, _BOTTOM + 20, f"{workers:,}", "middle")
        yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 42, "workers", "middle")

    def curve(self, name: str, points: Sequence[Point], place: int) -> Iterator[str]:
        colour, left = _COLOURS[place % len(_COLOURS)], _LEFT + 150 * place
        corners = [(self.x(point.workers), self.y(_each(point))) for point in points]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for (x, y), point in zip(corners, points, strict=True):
            tip = f"<title>{point.workers:,} workers: {point.step_ms:,.1f} ms a step</title>"
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}">{tip}</circle>'
        yield f'<path d="M{left} 46h20" stroke="{colour}" stroke-width="3"/>'
        yield _text(left + 26, 50, name, "start")


def _each(point: Point) -> float:
    return point.samples_per_second / point.workers


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value)) / 2
    return unit * math.ceil(value / unit)


def _text(x: float, y: float, text: str, anchor: str, size: int = 12) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}"'
    return f"<text {place}>{escape(text)}</text>"
