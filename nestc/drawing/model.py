"""The content of a drawing, independent of its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nestc.prover import Counterexample, Proof
from nestc.scheduler.sharding import Choice
from nestc_dsl.program import Program
from nestc_runtime.plan import Plan
from nestc_runtime.plan.timeline.breakdown import Breakdown
from nestc_runtime.plan.timeline.model import Timeline


@dataclass(frozen=True)
class Panel:
    """The part of a timeline from one moment on."""

    title: str
    timeline: Timeline
    start: float
    first: int  # the step that begins there; unless it was measured, its batch is called t
    breakdown: Breakdown | None  # None if the spans have an order, but their lengths are no times


@dataclass(frozen=True)
class Drawing:
    panel: Panel
    ms: float  # from the left edge to the right, in every panel
    source: str  # of the times
    verdict: Proof | Counterexample
    unpipelined: Panel | None = None
    program: Program | None = None
    sharding: Mapping[str, Choice] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return self.panel.timeline.plan

    @property
    def panels(self) -> tuple[Panel, ...]:
        return tuple(filter(None, (self.unpipelined, self.panel)))

    @property
    def counterexample(self) -> Counterexample | None:
        return self.verdict if isinstance(self.verdict, Counterexample) else None

    def to_json(self) -> dict[str, object]:
        fields: dict[str, object] = {"name": self.plan.name, "proved": not self.counterexample}
        if self.counterexample:
            fields["counterexample"] = self.counterexample.to_json()
        if self.panel.breakdown:
            fields |= self.panel.breakdown.to_json()
        if self.unpipelined and self.unpipelined.breakdown:
            fields["unpipelined"] = self.unpipelined.breakdown.to_json()
        return fields
