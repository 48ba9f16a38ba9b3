"""How every system's step is timed."""

import json
import os
import time
from collections.abc import Callable, Iterable
from itertools import islice

WARM_UP_STEPS = 5
TIMED_STEPS = 25
# A pipeline that runs dry does less work in its last steps, so it is given more than are timed.
STEPS = WARM_UP_STEPS + TIMED_STEPS + 6
TURNS = "BENCHMARK_TURNS_FD"
"""Names a pipe from which each rank reads a byte before each run, until it closes."""


def step_ms(steps: Iterable[object], warm_up: int, timed: int) -> float:
    """The mean of the timed steps. It takes no more steps than those."""
    ends = [time.perf_counter() for _ in islice(steps, warm_up + timed)]
    return 1000 * (ends[warm_up + timed - 1] - ends[warm_up - 1]) / timed


def report(run: Callable[[], Iterable[object]]) -> None:
    """Times one run, or one for each turn that speed.py gives. Rank 0 prints each result."""

    def say(**fields: object) -> None:
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps(fields), flush=True)

    say(ready=True)
    turns = iter(lambda: os.read(int(os.environ[TURNS]), 1), b"") if TURNS in os.environ else [b""]
    for _ in turns:
        steps = iter(run())
        ms = step_ms(steps, WARM_UP_STEPS, TIMED_STEPS)
        list(steps)
        say(step_ms=ms)
