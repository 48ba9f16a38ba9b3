"""A short real run, from which the simulator learns what these machines take for each stage."""

import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice

import torch

from nestc_runtime.data.shares import Batch
from nestc_runtime.devices import Device
from nestc_runtime.distributed.network import Network
from nestc_runtime.job.tasks import Probe, Timing
from nestc_runtime.plan import Operation
from nestc_runtime.plan.timeline.model import Timeline
from nestc_runtime.training.trainer import Trainer

# A second, smaller batch tells the cost of starting an operation from that of its size.
SMALLER = 4
WARM_UP_STEPS, TIMED_STEPS, DRAINING_STEPS = 5, 16, 6
_LINK_SECONDS = 0.1  # long enough that a link's burst allowance hardly counts
_MAX_LINK_FLOATS = 1 << 24
_LINK_ROUNDS, _LATENCY_ROUNDS = 5, 100


def probe(trainer: Trainer, batches_of: Callable[[int], Iterable[Batch]], samples: int) -> Probe:
    """`batches_of(n)` gives this rank's batches of n samples. This trains on them."""
    network, device = trainer.model.network, trainer.model.device
    one_core = device.kernels == "host" and _cores_a_rank() < 2
    sizes = dict.fromkeys((samples, -(-samples // SMALLER)))
    timings = [_timing(trainer, batches_of(size), one_core) for size in sizes]
    if network.size == 1:
        return Probe(1, one_core, None, None, timings)
    link = _gb_s(network, device), _latency_us(network, device)
    return Probe(network.size, one_core, *link, timings)


def _cores_a_rank() -> float:
    """Ranks that are each pinned to some cores have those, and others share the machine's."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else cores
    return allowed / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _timing(trainer: Trainer, batches: Iterable[Batch], one_core: bool) -> Timing:
    count = WARM_UP_STEPS + TIMED_STEPS + DRAINING_STEPS
    in_memory = list(islice(cycle(batches), count))
    with trainer.trace() as trace:
        steps = [(s, time.perf_counter(), time.process_time()) for s in trainer.train(in_memory)]
    timed = steps[WARM_UP_STEPS - 1 : WARM_UP_STEPS + TIMED_STEPS]
    (first, began, cpu_began), (last, ended, cpu_ended) = timed[0], timed[-1]
    timeline = trace.timeline.between(first.index + 1, last.index)
    inside = sum(span.cpu or 0 for span in timeline.spans if span.rank == trainer.rank)
    return Timing(
        statistics.mean(step.samples for step, _, _ in timed[1:]) / trainer.world_size,
        step_ms=1000 * (ended - began) / TIMED_STEPS,
        local_ms=_local_ms(timeline, one_core),
        other_ms=max(1000 * (cpu_ended - cpu_began) - inside, 0) / TIMED_STEPS,
    )


def _local_ms(timeline: Timeline, one_core: bool) -> dict[str, float]:
    """A span's length includes waiting: for the link in a collective, and for a shared core."""
    times: dict[Operation, list[float]] = defaultdict(list)
    for span in timeline.spans:
        waits = one_core or span.operation in timeline.collectives
        times[span.operation].append((span.cpu or 0) if waits else span.ms)
    kinds: dict[str, float] = defaultdict(float)
    for operation, each in times.items():
        kinds[operation.kind] += statistics.median(each)
    return dict(kinds)


def _gb_s(network: Network, device: Device) -> float:
    floats = 1 << 14
    while True:
        seconds = float(_exchange_seconds(network, device, floats, _LINK_ROUNDS).median())
        if seconds >= _LINK_SECONDS or floats * network.size >= _MAX_LINK_FLOATS:
            return 4 * floats * (network.size - 1) / seconds / 1e9
        floats *= 4 if seconds < _LINK_SECONDS / 4 else 2


def _latency_us(network: Network, device: Device) -> float:
    """From the quickest two rounds in a row, which hold a trip each way.

    Most rounds take far longer if gloo's thread has to wait for the core. That is CPU time.
    """
    seconds = _exchange_seconds(network, device, 1, _LATENCY_ROUNDS)
    return 1e6 * float((seconds[:, 1:] + seconds[:, :-1]).min()) / 2


def _exchange_seconds(network: Network, device: Device, floats: int, rounds: int) -> torch.Tensor:
    """By rank and round, for an all-to-all with that much for each rank."""
    sizes: Sequence[int] = [floats] * network.size
    send, receive = (device.empty(sum(sizes)).zero_() for _ in range(2))
    marks = [device.mark()]
    for _ in range(rounds):
        network.exchange(send, sizes, receive, sizes)
        marks.append(device.mark())
    own = torch.tensor([mark() for mark in marks], dtype=torch.float64).diff()
    return torch.stack(list(network.all_gather(own)))
