import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from nestc.drawing.chart import charts
from nestc.drawing.files import write_drawing
from nestc.drawing.markup import ticks
from nestc.drawing.subjects import from_trace, of_plan, refuted
from nestc.drawing.terminal import terminal_text
from nestc.drawing.timeline_svg import timeline_svg
from nestc_runtime.plan import Kind, parse_plan
from nestc_runtime.plan.timeline.breakdown import Category
from nestc_runtime.plan.timeline.model import Timeline
from tests.support import drawings
from tests.support.plans import FORMS, golden_plan, refutation, without_wait

GOLDEN = ["dual_buffer", "late_writeback", "two_ranks"]


def width(extent):
    return extent.right - extent.left


def draw_every_way(drawing, folder):
    for ending in ("svg", "html", "json"):
        write_drawing(drawing, folder / f"out.{ending}")
    json.loads((folder / "out.json").read_text(), parse_constant=pytest.fail)
    assert drawing.plan.name in terminal_text(drawing, 80).plain
    return ElementTree.parse(folder / "out.svg")


@pytest.mark.parametrize("name", GOLDEN)
def test_the_terminal_drawing(name, golden):
    golden(f"drawings/{name}.txt", terminal_text(drawings.subject(name), 100).plain + "\n")


@pytest.mark.parametrize("name", GOLDEN)
def test_the_svg_drawing(name, golden):
    golden(f"drawings/{name}.svg", f"{timeline_svg(drawings.subject(name))}\n")


@pytest.mark.parametrize("columns", [40, 63, 200])
@pytest.mark.parametrize("name", GOLDEN)
def test_no_line_is_wider_than_the_terminal(name, columns):
    lines = terminal_text(drawings.subject(name), columns).plain.splitlines()
    assert columns - 10 < max(map(len, lines)) <= columns


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_plan_has_all_its_streams_and_operations_drawn(form, tmp_path):
    plan = golden_plan(form)
    svg = draw_every_way(of_plan(plan, None, None), tmp_path)
    named = {title.text.partition("[")[0] for title in svg.findall(".//{*}title")}
    assert named >= {operation.name for operation in plan.operations}
    assert {text.text for text in svg.findall("{*}text")} >= set(plan.streams)


def test_what_is_marked_as_exposed_is_a_micro_batchs_share_of_the_exchange():
    costs = {Kind.ROWS: 8, Kind.DENSE: 40, Kind.GRADIENTS: 8}
    drawing = of_plan(golden_plan("ahead1_micro4"), costs, steps=3)
    for chart, exposed_ms in zip(charts(drawing), (16, 4), strict=True):
        bars = [bar for bar in chart.bars(0) if bar.span.batch == chart.panel.first]
        marks = [mark for bar in bars for mark in bar.exposed]
        assert {share for share, _ in marks} == {Category.EXCHANGE}
        assert drawing.ms * sum(width(extent) for _, extent in marks) == pytest.approx(exposed_ms)
        window = next(chart.windows(0))
        assert window.batch == chart.panel.first
        assert drawing.ms * width(window.extent) == pytest.approx(40 + exposed_ms)


def test_an_arrow_is_a_wait_of_the_plan_and_holds_only_if_it_is_the_last():
    drawing = drawings.example("dual_buffer")
    arrows = charts(drawing)[-1].arrows(0)
    ends = {(arrow.waiter.span.operation, arrow.target.span.operation) for arrow in arrows}
    assert ends == {(wait.waiter, wait.target) for wait in drawing.plan.waits}
    assert {arrow.binds for arrow in arrows} == {True, False}
    assert all(a.binds == (a.target.span.end == a.waiter.span.start) for a in arrows)


def test_a_rank_that_waits_for_another_is_marked_so():
    (chart,) = charts(drawings.subject("two_ranks"))
    shares = [{share for bar in chart.bars(rank) for share, _ in bar.exposed} for rank in (0, 1)]
    assert [Category.WAITING in each for each in shares] == [True, False]


def refuted_plans():
    plans = map(drawings.example_plan, drawings.PLANS)
    whole = golden_plan("ahead2_micro2")
    for plan in (*plans, *(without_wait(whole, wait) for wait in whole.waits)):
        if counterexample := refutation(plan):
            yield plan, counterexample


def test_a_refuted_plan_is_drawn_in_a_legal_order_in_which_its_counterexample_happens():
    cases = list(refuted_plans())
    assert len(cases) > 10
    for plan, counterexample in cases:
        (chart,) = charts(refuted(plan, counterexample))
        bars = sorted((bar for bar in chart.bars(0) if bar.event), key=lambda bar: bar.span.start)
        assert [bar.name for bar in bars] == list(map(str, counterexample.events))
        timeline = chart.timeline
        assert all(b.end <= s.start for s in timeline.spans if (b := timeline.blocker(s)))
        assert bool(chart.missing_wait) == bool(counterexample.missing_wait)
        if arrow := chart.missing_wait:
            assert arrow.waiter.span.end <= arrow.target.span.start


@pytest.mark.parametrize("name", drawings.PLANS)
def test_every_example_plan_can_be_drawn(name, tmp_path):
    drawing = drawings.example(name)
    badges = draw_every_way(drawing, tmp_path).findall("{*}g[@class='badge']")
    events = drawing.counterexample.events if drawing.counterexample else ()
    assert len(badges) == 2 * len(events)  # on its bar, and beside its words
    trace = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "i" for event in trace) == len(events)


def test_a_plan_that_would_never_finish_is_drawn(tmp_path):
    plan = drawings.example_plan("dual_buffer")
    first, last = plan.of_kind(Kind.DENSE)
    plan = replace(plan, waits=(*plan.waits, replace(plan.waits[0], waiter=first, target=last)))
    drawing = of_plan(plan, None, None)
    assert drawing.counterexample.obligation == "deadlock"
    assert len(draw_every_way(drawing, tmp_path).findall("{*}g[@class='badge']")) == 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: of_plan(parse_plan("read[t] on host"), None, None),
        lambda: drawings.example("dual_buffer", costs={}),
        lambda: drawings.example("dual_buffer", costs={Kind.DENSE: 1e-12, Kind.H2D: 1e12}),
        lambda: from_trace(Timeline(drawings.example_plan("dual_buffer"), (), True), None),
        lambda: from_trace(drawings.two_ranks().between(3, 3), None),
    ],
    ids=["one line", "no costs", "extreme costs", "no steps", "one step"],
)
def test_next_to_nothing_is_still_drawn(make, tmp_path):
    assert draw_every_way(make(), tmp_path).findall("{*}text")


@pytest.mark.parametrize("name", ["dual_buffer", "collectives_in_two_orders"])
def test_names_stay_text_in_svg_and_the_terminal(name):
    drawing = drawings.named_in_markup(name)
    svg = ElementTree.fromstring(timeline_svg(drawing))
    assert not svg.findall(".//{*}script") and not svg.findall(".//{*}img")
    assert drawings.MARKUP in svg.get("aria-label")
    assert svg.find("{*}text").text == drawings.MARKUP
    assert any(drawings.MARKUP in title.text for title in svg.findall(".//{*}title"))
    assert "\x1b" not in terminal_text(drawing, 100).plain


@pytest.mark.parametrize(
    ("top", "most", "expected"),
    [(10, 5, [0, 2, 4, 6, 8, 10]), (11, 5, [0, 5, 10, 15]), (0.03, 2, [0, 0.02, 0.04])],
)
def test_ticks_are_round_and_reach_the_top(top, most, expected):
    assert ticks(top, most) == pytest.approx(expected)
