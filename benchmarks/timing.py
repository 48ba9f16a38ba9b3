"""How every system's step is timed."""

import json
import os
import time
from collections.abc import Iterable

WARM_UP_STEPS = 5
TIMED_STEPS = 25
# A pipeline that runs dry does less work in its last steps, so those are not timed.
STEPS = WARM_UP_STEPS + TIMED_STEPS + 6


def report(steps: Iterable[object]) -> None:
    """Runs all the steps. Rank 0 prints the mean of the timed ones."""
    ends = [time.perf_counter() for _ in steps]
    seconds = ends[WARM_UP_STEPS + TIMED_STEPS - 1] - ends[WARM_UP_STEPS - 1]
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"step_ms": 1000 * seconds / TIMED_STEPS}))
