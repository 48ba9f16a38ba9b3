"""The page, in headless Chromium. Skipped where there is none on the PATH."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from nestc.cluster import DEFAULT_CLUSTER
from nestc.drawing.files import write_drawing
from nestc.drawing.subjects import NOMINAL_COSTS, of_program
from nestc_dsl import load, parse
from tests.support import drawings

NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a drawing. Afterwards, the page must have had no error and asked for nothing else."""
    path, errors, requests = tmp_path / "page.html", [], set()
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.add(request.url))

    def open_(drawing):
        write_drawing(drawing, path)
        page.goto(path.as_uri())
        return page

    yield open_
    page.close()
    assert (errors, requests) == ([], {path.as_uri()})


@pytest.fixture(scope="module")
def clicks():
    program = load(drawings.EXAMPLES / "clicks.nest", {"micro_batches": "2"})
    return of_program(program, None, DEFAULT_CLUSTER, NOMINAL_COSTS, None)


def test_the_page_has_both_schedules_the_graph_the_sharding_and_the_proof(opened, clicks):
    page = opened(clicks)
    expect(page.locator("#timeline .heading")).to_have_text(["unpipelined", "nested"])
    expect(page.locator("#step b")).to_have_count(2)
    expect(page.locator("#graph svg")).to_have_count(2)
    for table in clicks.sharding:
        expect(page.locator("#sharding tr", has_text=table)).to_contain_text("a step")
    expect(page.locator("#proof th")).to_have_text(list(clicks.verdict.obligations))


def test_pointing_at_a_bar_gives_its_details_and_lights_its_waits(opened, clicks):
    page = opened(clicks)
    tip = page.locator("#tip")
    expect(tip).to_be_hidden()
    page.locator('.bar[aria-label^="dense.1[t] "]').hover()
    expect(tip).to_be_visible()
    assert tip.inner_text().splitlines()[:3] == [
        "dense.1[t] on compute",
        "takes 20.0 ms",
        "waits for rows.1[t]",
    ]
    assert page.locator(".wait.lit").count() >= 2
    page.locator('.node[aria-label^="writeback"]').hover()
    expect(tip).to_contain_text("writes table")
    expect(page.locator(".wait.lit")).to_have_count(0)
    page.locator("h1").hover()
    expect(tip).to_be_hidden()


def test_a_label_stays_within_its_box(opened, clicks):
    spare = opened(clicks).evaluate(
        """[...document.querySelectorAll(".bar text, .node text")].map((text) =>
            text.parentElement.querySelector("rect").getBBox().width - text.getBBox().width)"""
    )
    assert len(spare) > 50 and min(spare) >= 0


def test_the_page_follows_the_theme_and_fits_a_phone(opened, clicks):
    page, colours = opened(clicks), []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.locator(".work").first.evaluate("e => getComputedStyle(e).fill"))
        colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(set(colours)) == 4
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_a_refuted_plan_shows_its_counterexample(opened):
    drawing = drawings.example("late_writeback")
    page = opened(drawing)
    expect(page.locator(".verdict")).to_have_text("refuted")
    expect(page.locator("#proof li")).to_have_count(len(drawing.counterexample.events))
    expect(page.locator("#proof")).to_contain_text("wait retrieve[t+1] for writeback[t-1]")
    page.locator('.event[aria-label^="retrieve[t]"]').hover()
    expect(page.locator("#tip")).to_contain_text("2. copies the old value")


def test_names_stay_text(opened, clicks):
    program = parse(
        "pipeline p\ninput x : floats(2)\ninput y : float\n"
        'graph { z = module("own:Net", x, out = 1, note = "<img src=x><script>") }\nloss mse(z, y)'
    )
    drawing = drawings.named_in_markup("dual_buffer")
    sharding = {drawings.MARKUP: next(iter(clicks.sharding.values()))}
    proof = replace(drawing.verdict, assumptions=(f"`{drawings.MARKUP}`", drawings.MARKUP))
    page = opened(replace(drawing, program=program, sharding=sharding, verdict=proof))
    assert page.title().startswith(drawings.MARKUP)
    for place in ("h1", "#sharding", "#proof", "#plan"):
        expect(page.locator(place)).to_contain_text(drawings.MARKUP)
    page.locator('.bar[aria-label^="route"]').last.hover()
    expect(page.locator("#tip")).to_contain_text(drawings.MARKUP)
    page.locator('.node[aria-label^="module"]').hover()
    expect(page.locator("#tip")).to_contain_text("<img src=x><script>")
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [
        None,
        1,
        0,
    ]
