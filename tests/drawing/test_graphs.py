from itertools import combinations
from xml.etree import ElementTree

import networkx as nx
import pytest

from nestc.drawing.graphs import graph_svg, model_graph, stage_graph
from nestc_dsl import load
from tests.support.drawings import EXAMPLES
from tests.support.plans import FORMS, golden_plan

PROGRAMS = sorted(EXAMPLES.glob("*.nest"))


def named_edges(graph, carried):
    names = [vertex.name.split()[0] for vertex in graph.vertices]
    return {(names[e.source], names[e.target]) for e in graph.edges if e.carried == carried}


def assert_legible(graph):
    """No two vertices overlap, all are in the picture, and every edge runs from left to right."""
    svg = ElementTree.fromstring(graph_svg(graph, "a graph"))
    boxes = [
        [float(rect.get(key)) for key in ("x", "y", "width", "height")]
        for rect in svg.findall("{*}g/{*}rect")
    ]
    assert len(boxes) == len(graph.vertices)
    right, bottom = float(svg.get("width")), float(svg.get("height"))
    assert all(0 <= x <= right - w and 0 <= y <= bottom - h for x, y, w, h in boxes)
    for (x, y, w, h), (u, v, m, n) in combinations(boxes, 2):
        assert x + w < u or u + m < x or y + h < v or v + n < y
    assert all(boxes[e.source][0] < boxes[e.target][0] for e in graph.edges if not e.carried)


def test_a_batch_depends_on_earlier_ones_through_its_rows_and_the_dense_weights():
    graph = stage_graph(golden_plan("ahead1_micro4"))
    expected = {("update", "sync"), ("writeback", "retrieve"), ("step", "dense")}
    assert named_edges(graph, carried=True) == expected
    within = nx.DiGraph(named_edges(graph, carried=False))
    assert nx.is_path(within, ["retrieve", "sync", "rows", "dense", "gradients", "update"])
    assert not within.has_edge("retrieve", "rows")  # a path implies it
    assert not nx.has_path(within, "h2d", "rows")


@pytest.mark.parametrize("form", FORMS)
def test_every_stage_follows_from_the_read(form):
    graph = stage_graph(golden_plan(form))
    within = nx.DiGraph((edge.source, edge.target) for edge in graph.edges if not edge.carried)
    assert graph.vertices[0].name == "read"
    assert len(nx.descendants(within, 0)) == len(graph.vertices) - 1
    assert_legible(graph)


def test_what_a_range_repeats_is_one_vertex():
    vertices = model_graph(load(EXAMPLES / "criteo.nest")).vertices
    lookups = [(v.name, v.remark) for v in vertices if v.name.startswith("lookup")]
    assert lookups == [("lookup \N{MULTIPLICATION SIGN}26", "t1 … t26")]


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_every_example_model_is_laid_out(path):
    assert_legible(model_graph(load(path)))
