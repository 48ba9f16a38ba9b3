"""One HTML page with all there is to say of a drawing. It loads nothing."""

from collections import defaultdict

from nestc.drawing import words
from nestc.drawing.graph_svg import graph_svg
from nestc.drawing.graphs import model_graph, stage_graph
from nestc.drawing.markup import template
from nestc.drawing.model import Drawing
from nestc.drawing.timeline_svg import timeline_svg
from nestc_runtime.plan import format_plan
from nestc_runtime.plan.timeline import Share


def page(drawing: Drawing) -> str:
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
        shares=list(Share),
        words=words,
    )
    return f"{html}\n"
