"""Learning-rate schedules: one factor on every optimizer's rate."""

import math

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
