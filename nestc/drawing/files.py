"""A drawing as a file, of the kind that its name ends in."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from nestc.drawing.model import Drawing
from nestc.drawing.page import page
from nestc.drawing.timeline_svg import timeline_svg
from nestc_runtime.core.whole_files import write_text
from nestc_runtime.plan.timeline import chrome_trace


def _chrome(drawing: Drawing) -> str:
    """All of the timeline, since Perfetto can zoom."""
    timeline, wrong = drawing.panel.timeline, drawing.counterexample
    events = wrong.events if wrong else ()
    found = ((timeline.find(0, event.operation, event.batch), event.does) for event in events)
    notes = {span: f"{number}. {does}" for number, (span, does) in enumerate(found, 1) if span}
    return json.dumps(chrome_trace(timeline, notes)) + "\n"


_FORMATS: Mapping[str, Callable[[Drawing], str]] = {
    ".html": page,
    ".svg": lambda drawing: f"{timeline_svg(drawing)}\n",
    ".json": _chrome,
}


def write_drawing(drawing: Drawing, path: Path) -> None:
    write_text(_FORMATS[path.suffix.lower()](drawing), path)
