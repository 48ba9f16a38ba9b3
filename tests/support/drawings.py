"""Drawings of the example plans, and of a trace whose times are known."""

from dataclasses import replace
from pathlib import Path

from nestc.drawing.subjects import NOMINAL_COSTS, from_trace, of_plan
from nestc.simulator.costs import work_from
from nestc.simulator.estimate import predict
from nestc_runtime.plan import Kind, read_plan
from nestc_runtime.plan.timeline.model import Timeline

EXAMPLES = Path(__file__).parents[2] / "examples"
PLANS = sorted(path.stem for path in (EXAMPLES / "plans").glob("*.plan"))
MARKUP = """</title></text></style><script>window.ran=1</script><img src=x> & "it's" ]]>"""


def example_plan(name):
    return read_plan(EXAMPLES / "plans" / f"{name}.plan")


def example(name, costs=None):
    return of_plan(example_plan(name), costs, None)


def two_ranks():
    """As if measured. Rank 1 enters each exchange of gradients halfway through rank 0's."""
    plan = example_plan("dual_buffer")
    spans = predict(plan, work_from(NOMINAL_COSTS, plan)).timeline.between(0, 9).spans
    late = (
        replace(s, rank=1, start=s.start + (s.ms / 2 if s.operation.kind is Kind.GRADIENTS else 0))
        for s in spans
    )
    return Timeline(plan, (*spans, *late), measured=True)


def subject(name):
    return from_trace(two_ranks(), None) if name == "two_ranks" else example(name)


def named_in_markup(name):
    """No parser lets such names through, so nothing but the drawing's own care is tested."""
    plan = example_plan(name)
    renamed = {
        o: replace(o, stream=f"{MARKUP}\x1b[2J") if o.stream == "comm" else o
        for o in plan.operations
    }
    waits = (replace(w, waiter=renamed[w.waiter], target=renamed[w.target]) for w in plan.waits)
    plan = replace(plan, name=MARKUP, operations=tuple(renamed.values()), waits=tuple(waits))
    return of_plan(plan, None, None)
