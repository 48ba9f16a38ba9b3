"""A timeline as Chrome's Trace Event JSON, which Perfetto opens, and back again."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nestc_runtime.errors import NestError, reporting_os_errors
from nestc_runtime.plan import format_plan, parse_plan
from nestc_runtime.plan.timeline.breakdown import breakdown, category_of, exposures
from nestc_runtime.plan.timeline.model import Span, Timeline

_US = 1000  # the format counts microseconds
_MALFORMED = ValueError, OverflowError, LookupError, TypeError, AttributeError, RecursionError


def chrome_trace(timeline: Timeline, notes: Mapping[Span, str] | None = None) -> dict[str, object]:
    """A process for each rank, a thread for each stream, and an arrow for each wait."""
    marks = (
        _at(timeline, span, span.start) | {"ph": "i", "name": note}
        for span, note in (notes or {}).items()
    )
    return {
        "traceEvents": [*_names(timeline), *_slices(timeline), *_arrows(timeline), *marks],
        "displayTimeUnit": "ms",
        "otherData": {
            "plan": format_plan(timeline.plan),
            "measured": timeline.measured,
            "summary": breakdown(timeline).to_json(),
        },
    }


def trace_text(timeline: Timeline) -> str:
    """What a trace file holds."""
    return json.dumps(chrome_trace(timeline)) + "\n"


def read_trace(path: str | os.PathLike[str]) -> Timeline:
    with reporting_os_errors(f"cannot read {path}"):
        content = Path(path).read_bytes()
    try:
        return _timeline(json.loads(content), os.fspath(path))
    except _MALFORMED as error:
        raise NestError(f"{path} is not a trace that nestc wrote") from error


def _timeline(trace: Any, file: str) -> Timeline:
    plan = parse_plan(trace["otherData"]["plan"], file)
    named = {operation.name: operation for operation in plan.operations}

    def span(event: Any) -> Span:
        args, start = event["args"], event["ts"] / _US
        end, operation = start + event["dur"] / _US, named[event["name"]]
        if not -math.inf < start <= end < math.inf:
            raise ValueError(f"a span from {start} to {end}")
        cpu = float(args["cpu_ms"]) if "cpu_ms" in args else None
        return Span(int(event["pid"]), operation, int(args["batch"]), start, end, cpu)

    spans = tuple(span(event) for event in trace["traceEvents"] if event["ph"] == "X")
    return Timeline(plan, spans, bool(trace["otherData"]["measured"]))


def _names(timeline: Timeline) -> Iterator[dict[str, object]]:
    for rank in timeline.ranks:
        process = {"ph": "M", "pid": rank}
        yield process | {"name": "process_name", "args": {"name": f"rank {rank}"}}
        for lane, stream in enumerate(timeline.streams):
            thread = process | {"tid": _thread(timeline, rank, lane)}
            yield thread | {"name": "thread_name", "args": {"name": stream}}
            yield thread | {"name": "thread_sort_index", "args": {"sort_index": lane}}


def _slices(timeline: Timeline) -> Iterator[dict[str, object]]:
    exposed: dict[Span, float] = defaultdict(float)
    for exposure in exposures(timeline):
        exposed[exposure.span] += exposure.end - exposure.start
    for span in timeline.spans:
        args = {"batch": span.batch, "exposed_ms": exposed[span], "cpu_ms": span.cpu}
        yield _at(timeline, span, span.start) | {
            "ph": "X",
            "name": span.operation.name,
            "cat": category_of(span.operation).name.lower(),
            "dur": span.ms * _US,
            "args": {key: value for key, value in args.items() if value is not None},
        }


def _arrows(timeline: Timeline) -> Iterator[dict[str, object]]:
    """Each end of a flow binds to the slice that encloses it."""
    for number, (target, waiter) in enumerate(timeline.waits()):
        flow = {"name": "wait", "cat": "wait", "id": number}
        yield flow | _at(timeline, target, target.start + target.ms / 2) | {"ph": "s"}
        yield flow | _at(timeline, waiter, waiter.start + waiter.ms / 2) | {"ph": "f", "bp": "e"}


def _at(timeline: Timeline, span: Span, time: float) -> dict[str, object]:
    lane = timeline.streams.index(span.stream)
    return {"pid": span.rank, "tid": _thread(timeline, span.rank, lane), "ts": time * _US}


def _thread(timeline: Timeline, rank: int, lane: int) -> int:
    """Perfetto takes a thread's number to be unique over processes, and 0 to be the idle one."""
    return len(timeline.ranks) + rank * len(timeline.streams) + lane
