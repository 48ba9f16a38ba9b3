"""Each worker's throughput as the workers grow in number. Perfect scaling would keep it level."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from nestc.drawing.curves import Spot, curves_svg
from nestc.drawing.words import milliseconds
from nestc.simulator.scaling import Point


def scaling_svg(name: str, curves: Mapping[str, Sequence[Point]]) -> Markup:
    spots = {label: list(map(_spot, points)) for label, points in curves.items()}
    return curves_svg(name, "samples a second on each worker, simulated", "workers", spots)


def _spot(point: Point) -> Spot:
    note = f"{point.workers:,} workers: {milliseconds(point.step_ms)} a step"
    return Spot(point.workers, point.samples_per_second / point.workers, note)
