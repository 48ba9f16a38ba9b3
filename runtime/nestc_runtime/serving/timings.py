"""How long a request will take, from the compiler's counts of work and times taken at start-up.

These estimates order the queue, size batches and admit signals. No result depends on them.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nestc_runtime.batches.checking import checked
from nestc_runtime.batches.columns import Columns
from nestc_runtime.serving.cache import Pasts
from nestc_runtime.serving.protocol import Array
from nestc_runtime.serving.runner import Runner
from nestc_runtime.serving.samples import Histories, History, joined, lengths_of
from nestc_runtime.spec import RANK, Cost, Spec

_LONG_ENOUGH = 0.01  # seconds: a probe this slow shows the cost of work, so none larger is run
_MOST_SAMPLES = 4096
_FEWEST_TOKENS = 64  # in a slice of a prefix; fewer would spend the time on launching


@dataclass(frozen=True)
class _Line:
    fixed: float  # seconds for a pass, however little it does
    rate: float  # seconds for each unit of work


class Timings:
    def __init__(self, runner: Runner, cached: bool) -> None:
        """Runs each pass on made-up samples, which also warms up its kernels."""
        self._spec = spec = runner.spec
        points: dict[str, list[tuple[float, float]]] = {"predict": [], RANK: [], "extend": []}
        # A CPU is timed by its own work, so that a busy moment does not distort every estimate.
        timed = partial(_time, time.perf_counter if runner.spills else time.thread_time)
        histories = Histories(spec)
        for sample in _probes(spec):
            seconds = timed(partial(runner.predict, [sample]))
            points["predict"].append((_work(spec.predict.costs, sample), seconds))
            if cached and sample.samples == 1:
                history = histories.of(sample)
                extend = partial(runner.extend, history, {}, history.tokens)
                points["extend"].append((self._work_left(history, {}), timed(extend)))
                rank = partial(runner.rank, [sample], [extend()])
                points[RANK].append((_work(spec.passes[RANK].costs, sample), timed(rank)))
            if seconds > max(_LONG_ENOUGH, 2 * points["predict"][0][1]):
                break
        self._lines = {name: _fit(found) for name, found in points.items() if found}

    def fixed(self, name: str) -> float:
        """The seconds that a batch of `predict` or `rank` takes besides its samples'."""
        return self._lines[name].fixed

    def samples(self, name: str, columns: Columns) -> float:
        """The seconds that these samples add to such a batch."""
        return self._lines[name].rate * _work(self._spec.passes[name].costs, columns)

    def extension(self, history: History, pasts: Pasts) -> float:
        """The seconds that it takes to compute what the pasts lack of the history."""
        line, work = self._lines["extend"], self._work_left(history, pasts)
        return line.fixed + line.rate * work if work else 0.0

    def stops(self, history: History, pasts: Pasts, seconds: float) -> Mapping[str, int]:
        """How far each block's prefix can get in the first of equal slices of about that long."""
        left = self._work_left(history, pasts)
        share = 1 / max(1, round(left * self._lines["extend"].rate / seconds))
        stops = {}
        for prefix in self._spec.prefixes:
            start, end = _length(pasts, prefix.block), history.tokens[prefix.block]
            work = partial(_prefix_work, self._spec.passes[prefix.extend].costs)
            goal = work(start) + share * (work(end) - work(start))
            steps = range(start + _FEWEST_TOKENS, end - _FEWEST_TOKENS // 2, _FEWEST_TOKENS)
            stops[prefix.block] = next((stop for stop in steps if work(stop) >= goal), end)
        return stops

    def _work_left(self, history: History, pasts: Pasts) -> float:
        total = 0.0
        for prefix in self._spec.prefixes:
            work = partial(_prefix_work, self._spec.passes[prefix.extend].costs)
            total += work(history.tokens[prefix.block]) - work(_length(pasts, prefix.block))
        return total


def _length(pasts: Pasts, block: str) -> int:
    return pasts[block].length if block in pasts else 0


def _prefix_work(costs: Sequence[Cost], tokens: int) -> float:
    return sum(tokens * (cost.each + tokens * cost.squared) for cost in costs if cost.tokens)


def _work(costs: Sequence[Cost], columns: Columns) -> float:
    total = float(columns.samples)
    for cost in costs:
        if cost.tokens is None:
            total += cost.each * columns.samples
        else:
            tokens = lengths_of(columns, cost.tokens)
            met = tokens if cost.against is None else lengths_of(columns, cost.against)
            total += float(tokens @ (cost.each + cost.squared * met.astype(float)))
    return total


def _fit(points: Sequence[tuple[float, float]]) -> _Line:
    """Through the smallest probe and the largest, or if they are alike, half fixed."""
    (small, quick), (large, slow) = points[0], points[-1]
    if large > small and slow > quick:
        rate = (slow - quick) / (large - small)
        return _Line(max(quick - rate * small, 0.0), rate)
    return _Line(quick / 2, quick / 2 / max(large, 1.0))


def _time(clock: Callable[[], float], work: Callable[[], object]) -> float:
    """The least of a few runs, since the first compiles and any may be interrupted."""
    least = math.inf
    for _ in range(3):
        start = clock()
        work()
        least = min(least, clock() - start)
    return least


def _probes(spec: Spec) -> Iterator[Columns]:
    """One sample with ever longer lists, and then ever more samples."""
    longest = max((x.size for x in spec.inputs_of(spec.predict) if x.is_list), default=1)
    for power in range(math.ceil(math.log(longest, 4)) + 1):
        yield (sample := _probe(spec, 4**power))
    while sample.samples < _MOST_SAMPLES:
        yield (sample := joined([sample] * 8))


def _probe(spec: Spec, length: int) -> Columns:
    needs = spec.predict
    lengths = {x.name: min(length, x.size) for x in spec.inputs_of(needs) if x.is_list}
    for pair in needs.aligned * len(needs.aligned):  # until every pair is equally long
        dropped = {ids.input: ids.drop_first + ids.drop_last for ids in pair}
        tokens = max(0, min(lengths[name] - less for name, less in dropped.items()))
        lengths |= {name: min(lengths[name], tokens + less) for name, less in dropped.items()}
    batch: dict[str, Array | tuple[Array, ...]] = {}
    for declared in spec.inputs_of(needs):
        name, dtype = declared.name, np.int64 if declared.kind in ("id", "ids") else np.float32
        if declared.is_list:
            batch[name] = np.zeros(lengths[name], dtype), np.array([lengths[name]])
        else:
            batch[name] = np.zeros((1, declared.size), dtype)
    return checked(batch, spec, needs)
