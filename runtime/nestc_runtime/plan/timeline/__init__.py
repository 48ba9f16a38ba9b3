"""When each operation of a plan ran, whether measured or simulated. Imports no torch."""

from nestc_runtime.plan.timeline.breakdown import (
    Breakdown,
    Category,
    Exposure,
    breakdown,
    exposures,
)
from nestc_runtime.plan.timeline.chrome import chrome_trace, read_trace, trace_text
from nestc_runtime.plan.timeline.model import (
    Span,
    Timeline,
    is_collective,
    issued_predecessors,
    predecessors,
)

__all__ = [
    "Breakdown",
    "Category",
    "Exposure",
    "Span",
    "Timeline",
    "breakdown",
    "chrome_trace",
    "exposures",
    "is_collective",
    "issued_predecessors",
    "predecessors",
    "read_trace",
    "trace_text",
]
