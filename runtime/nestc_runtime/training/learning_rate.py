"""Learning-rate schedules: one factor on every optimizer's rate."""

import math
import warnings

from nestc_runtime.errors import NestWarning
from nestc_runtime.spec import Call


def lr_factor(schedule: Call | None, step: int) -> float:
    """`step` counts from 1."""
    if schedule is None:
        return 1.0
    steps: int = schedule.options["steps"]
    if schedule.name == "warmup":
        return min(1.0, step / steps)
    warmup: int = schedule.options["warmup"]
    floor: float = schedule.options["floor"]
    if step <= warmup:
        return step / warmup
    progress = min(1.0, (step - warmup) / max(1, steps - warmup))
    left = 1 - progress if schedule.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return floor + (1 - floor) * left


def warn_if_rate_is_zero(schedule: Call | None, step: int, first: int) -> None:
    """At the first step past a schedule's end, in a run that began with the step `first`."""
    end = schedule.options["steps"] if schedule else 0
    if schedule and step == max(end + 1, first) and not lr_factor(schedule, step):
        warnings.warn(
            f"the learning rate is 0, so training changes no weight: `lr_schedule = "
            f"{schedule.name}(...)` ended at step {end:,}; give it more `steps`, or a `floor`",
            NestWarning,
            stacklevel=3,
        )
