"""A few curves over one axis that doubles as it goes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from nestc.drawing.markup import box, details, path, picture, tag, text, ticks
from nestc.drawing.words import milliseconds
from nestc.simulator.prediction import Point

_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 690, 76, 365


class Spot(NamedTuple):
    x: int
    y: float
    note: str  # shown when it is pointed at


def curves_svg(name: str, quantity: str, unit: str, curves: Mapping[str, Sequence[Spot]]) -> Markup:
    """Plots the curves. `quantity` labels the y axis, and `unit` the x axis."""
    spots = [spot for curve in curves.values() for spot in curve]
    axes = _Axes(sorted({spot.x for spot in spots}), ticks(max(spot.y for spot in spots), 7))
    parts = [
        text("title", 20, 32, name, tag("tspan", "muted plain", quantity, dx=10)),
        *axes.grid(),
        text("muted middle", (_LEFT + _RIGHT) / 2, _BOTTOM + 42, unit),
    ]
    for number, (label, curve) in enumerate(curves.items()):
        parts += axes.curve(label, curve, number)
    return picture(f"{name}: {quantity}", _WIDTH, _HEIGHT, parts, alone=True)


@dataclass(frozen=True)
class _Axes:
    xs: Sequence[int]
    ys: Sequence[float]

    def left(self, x: int) -> float:
        octaves = math.log2(self.xs[-1] / self.xs[0]) or 1
        return _LEFT + (_RIGHT - _LEFT) * math.log2(x / self.xs[0]) / octaves

    def top(self, y: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * y / self.ys[-1]

    def grid(self) -> Iterator[Markup]:
        for y in self.ys:
            yield path("grid", "M", _LEFT, self.top(y), "H", _RIGHT)
            yield text("muted end", _LEFT - 10, self.top(y) + 4, f"{y:,.10g}")
        labelled = math.inf
        for x in reversed(self.xs):
            if labelled - self.left(x) > 8 * len(f"{x:,}"):
                labelled = self.left(x)
                yield text("muted middle", labelled, _BOTTOM + 20, f"{x:,}")

    def curve(self, label: str, spots: Sequence[Spot], number: int) -> Iterator[Markup]:
        kind, left = f"curve{number}", _LEFT + 190 * number
        corners = [(self.left(spot.x), self.top(spot.y)) for spot in spots]
        yield tag("polyline", kind, points=" ".join(f"{x:.1f},{y:.1f}" for x, y in corners))
        for (x, y), spot in zip(corners, spots, strict=True):
            yield tag("circle", kind, details([spot.note]), cx=x, cy=y, r=3.5)
        yield from (box(kind, left, 53, 20, 2), text("", left + 26, 58, label))


def scaling_svg(name: str, curves: Mapping[str, Sequence[Point]]) -> Markup:
    """Each worker's throughput as workers are added. Perfect scaling would keep it level."""
    spots = {label: list(map(_spot, points)) for label, points in curves.items()}
    return curves_svg(name, "samples a second on each worker, simulated", "workers", spots)


def _spot(point: Point) -> Spot:
    note = f"{point.workers:,} workers: {milliseconds(point.step_ms)} a step"
    return Spot(point.workers, point.samples_per_second / point.workers, note)
