"""Each worker's throughput as the workers grow in number. Perfect scaling would keep it level."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from nestc.drawing.markup import box, details, path, picture, tag, text, ticks
from nestc.drawing.words import milliseconds
from nestc.simulator.scaling import Point

_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 690, 76, 365


def scaling_svg(name: str, curves: Mapping[str, Sequence[Point]]) -> Markup:
    points = [point for curve in curves.values() for point in curve]
    axes = _Axes(sorted({point.workers for point in points}), ticks(max(map(_each, points)), 7))
    quantity = "samples a second on each worker, simulated"
    parts = [
        text("title", 20, 32, name, tag("tspan", "muted plain", quantity, dx=10)),
        *axes.grid(),
    ]
    for number, (label, curve) in enumerate(curves.items()):
        parts += axes.curve(label, curve, number)
    return picture(f"{name}: {quantity}", _WIDTH, _HEIGHT, parts, alone=True)


@dataclass(frozen=True)
class _Axes:
    workers: Sequence[int]
    rates: Sequence[float]

    def x(self, workers: int) -> float:
        octaves = math.log2(self.workers[-1] / self.workers[0]) or 1
        return _LEFT + (_RIGHT - _LEFT) * math.log2(workers / self.workers[0]) / octaves

    def y(self, rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * rate / self.rates[-1]

    def grid(self) -> Iterator[Markup]:
        for rate in self.rates:
            yield path("grid", "M", _LEFT, self.y(rate), "H", _RIGHT)
            yield text("muted end", _LEFT - 10, self.y(rate) + 4, f"{rate:,.10g}")
        labelled = math.inf
        for workers in reversed(self.workers):
            if labelled - self.x(workers) > 8 * len(f"{workers:,}"):
                labelled = self.x(workers)
                yield text("muted middle", labelled, _BOTTOM + 20, f"{workers:,}")
        yield text("muted middle", (_LEFT + _RIGHT) / 2, _BOTTOM + 42, "workers")

    def curve(self, label: str, points: Sequence[Point], number: int) -> Iterator[Markup]:
        kind, left = f"curve{number}", _LEFT + 150 * number
        corners = [(self.x(point.workers), self.y(_each(point))) for point in points]
        yield tag("polyline", kind, points=" ".join(f"{x:.1f},{y:.1f}" for x, y in corners))
        for (x, y), point in zip(corners, points, strict=True):
            tip = details([f"{point.workers:,} workers: {milliseconds(point.step_ms)} a step"])
            yield tag("circle", kind, tip, cx=x, cy=y, r=3.5)
        yield from (box(kind, left, 53, 20, 2), text("", left + 26, 58, label))


def _each(point: Point) -> float:
    return point.samples_per_second / point.workers
