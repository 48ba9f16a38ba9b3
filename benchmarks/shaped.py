"""For benchmarks that time many schedules and link speeds in one run of `two-hosts`."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from nestc_runtime.training.trainer import Batch, Trainer

PROGRAMS = Path(__file__).parent / "programs"
WARM_UP_STEPS, TIMED_STEPS, DRAINING_STEPS = 4, 18, 6
STEPS = WARM_UP_STEPS + TIMED_STEPS + DRAINING_STEPS


def require_two_hosts() -> None:
    if not os.environ.get("TWO_HOSTS_INSIDE"):
        sys.exit("this reshapes its network link, so it runs only under benchmarks/two-hosts")


def shape_link(mbit: int) -> None:
    shaping = f"root tbf rate {mbit}mbit burst 128kb limit 16mb".split()
    wire = os.environ["GLOO_SOCKET_IFNAME"]
    subprocess.run(["tc", "qdisc", "change", "dev", wire, *shaping], check=True)


def step_ms(trainer: Trainer, batches: Sequence[Batch], mbit: int) -> float:
    """The median of three stretches, so that one disturbance does not count."""
    shape_link(mbit)
    ends = [time.perf_counter() for _ in trainer.train(batches)][WARM_UP_STEPS - 1 :]
    third = TIMED_STEPS // 3
    return 1000 * median(ends[n + third] - ends[n] for n in range(0, TIMED_STEPS, third)) / third


def bytes_sent() -> int:
    """By this rank so far, with every header."""
    wire = os.environ["GLOO_SOCKET_IFNAME"]
    return int(Path("/sys/class/net", wire, "statistics", "tx_bytes").read_text())
