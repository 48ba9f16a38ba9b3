import json
import threading
import time
from types import SimpleNamespace

import pytest

from nestc_runtime.errors import NestError
from nestc_runtime.plan import Kind, parse_plan
from nestc_runtime.plan.timeline.breakdown import Category, breakdown
from nestc_runtime.plan.timeline.chrome import read_trace
from nestc_runtime.plan.timeline.model import Span, Timeline
from nestc_runtime.training import tracing
from tests.support import reference
from tests.support.ranks import build, on_ranks

STEPS = 8


@pytest.fixture(scope="module")
def package():
    return build(reference.program(), micro_batches=2)


def traced(package, path=None):
    shares = reference.shares(reference.global_batches(STEPS), 2)

    def body(trainer):
        with trainer.trace(path) as trace:
            for step in trainer.train(shares[trainer.rank]):
                if step.index == 3:
                    trainer.evaluate(shares[trainer.rank][:2])
        return trace

    return on_ranks(package, 2, body)


def test_every_rank_gets_every_operation_of_every_step_in_the_plans_order(package, tmp_path):
    first, second = traced(package, tmp_path / "new" / "trace.json")
    timeline = first.timeline
    assert timeline == second.timeline and timeline.measured
    assert len(timeline.spans) == 2 * STEPS * len(timeline.plan.operations)
    assert len(waits := list(timeline.waits())) > STEPS * len(timeline.plan.waits)
    # The evaluation makes batches after 3 start again, later than anything that waited for them.
    assert all(a.end <= b.start for a, b in waits if not b.batch <= 3 < a.batch)
    assert first.summary.shares[Category.DENSE] > 0

    again = read_trace(tmp_path / "new" / "trace.json")
    assert again.plan == timeline.plan
    assert breakdown(again).shares == pytest.approx(first.summary.shares)
    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M", "X", "s", "f"}


def test_only_the_last_steps_are_kept(package, monkeypatch):
    monkeypatch.setattr(tracing, "KEPT_STEPS", 2)
    timeline = traced(package)[0].timeline
    assert timeline.batches == [STEPS - 2, STEPS - 1]
    assert len(timeline.spans) == 2 * 2 * len(timeline.plan.operations)


def test_ranks_clocks_are_brought_together(package, monkeypatch):
    """One rank's clock is an hour ahead, as another host's may be."""
    offsets = iter([0, 3600])
    gather = tracing.Recorder.gather

    def gather_on_own_clock(recorder, network, steps):
        own.offset = offset = next(offsets)
        for place, (operation, step, start, end, cpu) in enumerate(list(recorder._records)):
            late = [lambda mark=mark: mark() + offset for mark in (start, end)]
            recorder._records[place] = (operation, step, *late, cpu)
        return gather(recorder, network, steps)

    own = threading.local()
    clock = SimpleNamespace(
        perf_counter=lambda: time.perf_counter() + own.offset, thread_time=time.thread_time
    )
    monkeypatch.setattr(tracing, "time", clock)
    monkeypatch.setattr(tracing.Recorder, "gather", gather_on_own_clock)
    assert max(span.end for span in traced(package)[0].timeline.spans) < 600_000


def test_an_empty_block_has_an_empty_summary(package):
    def body(trainer):
        with trainer.trace() as trace:
            pass
        return trace.summary

    assert on_ranks(package, 1, body)[0].step_ms == 0


def test_time_before_the_last_rank_arrives_is_waiting():
    plan = parse_plan("dense.0[t] on compute\ngradients.0[t] on compute")
    dense, gradients = plan.of_kind(Kind.DENSE, Kind.GRADIENTS)
    spans = [
        span
        for batch, start in enumerate((0, 11))
        for rank, computing in enumerate((4, 8))
        for span in (
            Span(rank, dense, batch, start, start + computing),
            Span(rank, gradients, batch, start + computing, start + 10),
        )
    ]
    found = breakdown(Timeline(plan, tuple(spans))).shares
    expected = {Category.DENSE: 6, Category.WAITING: 2, Category.EXCHANGE: 2, Category.OTHER: 1}
    assert found == dict.fromkeys(Category, 0) | expected


@pytest.mark.parametrize("text", ["", "[]", '{"traceEvents": []}', '{"otherData": {"plan": 3}}'])
def test_another_file_is_not_taken_for_a_trace(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(NestError, match="not a trace that nestc wrote"):
        read_trace(tmp_path / "other.json")


def test_time_spent_on_the_next_batch_is_the_loaders():
    plan = parse_plan("read[t] on host\ndense.0[t] on compute")
    read, dense = plan.of_kind(Kind.READ, Kind.DENSE)
    spans = [
        span
        for batch, start in enumerate((0, 10))
        for span in (
            Span(0, read, batch, start, start + 10),
            Span(0, dense, batch, start + 10, start + 13),
        )
    ]
    found = breakdown(Timeline(plan, tuple(spans))).to_json()
    assert (found["loader_ms"], found["dense_ms"], found["other_ms"]) == (7, 3, 0)
