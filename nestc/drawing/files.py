"""Writes a drawing as an HTML page, an SVG picture or a Chrome trace."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from nestc.drawing import words
from nestc.drawing.graphs import graph_svg, model_graph, stage_graph
from nestc.drawing.markup import template
from nestc.drawing.model import Drawing
from nestc.drawing.timeline_svg import timeline_svg
from nestc_runtime.core.whole_files import write_text
from nestc_runtime.plan import format_plan
from nestc_runtime.plan.timeline.breakdown import Category
from nestc_runtime.plan.timeline.chrome import chrome_trace


def _chrome(drawing: Drawing) -> str:
    """A Chrome trace of the whole timeline, not only the steps shown, since Perfetto can zoom."""
    timeline, wrong = drawing.panel.timeline, drawing.counterexample
    events = wrong.events if wrong else ()
    found = ((timeline.find(0, event.operation, event.batch), event.does) for event in events)
    notes = {span: f"{number}. {does}" for number, (span, does) in enumerate(found, 1) if span}
    return json.dumps(chrome_trace(timeline, notes)) + "\n"


def write_drawing(drawing: Drawing, path: Path) -> None:
    formats: dict[str, Callable[[Drawing], str]]
    formats = {".html": page, ".svg": lambda each: f"{timeline_svg(each)}\n", ".json": _chrome}
    write_text(formats[path.suffix.lower()](drawing), path)


def page(drawing: Drawing) -> str:
    """One HTML page with everything about the drawing. It loads no other file."""
    program, timed = drawing.program, [panel for panel in drawing.panels if panel.breakdown]
    tables = defaultdict(list)
    for name, choice in drawing.sharding.items():
        tables[choice.way, choice.reason].append(name)
    html = template(
        "page.html",
        drawing=drawing,
        timeline=timeline_svg(drawing, alone=False),
        timed=timed,
        longest=max((panel.breakdown.step_ms for panel in timed if panel.breakdown), default=0),
        stages=graph_svg(stage_graph(drawing.plan), "the dependencies among a step's stages"),
        model=program and graph_svg(model_graph(program), "the dense model"),
        tables=tables,
        plan=format_plan(drawing.plan),
        shares=list(Category),
        words=words,
    )
    return f"{html}\n"
