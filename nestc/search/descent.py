"""Finds the fastest schedule of a `Space`, by improving a few settings at a time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from nestc.scheduler import Settings, plan_of, unordered_plan
from nestc.scheduler.sharding import Choice, Way
from nestc.search.space import Candidate, Space
from nestc.simulator.estimate import Estimate, busy_ms, predict
from nestc.simulator.memory import memory_of
from nestc.simulator.stages import Stages
from nestc_runtime.plan import Kind

WORTHWHILE = 0.005  # a smaller gain than this does not justify a more elaborate schedule


class Trial(NamedTuple):
    step_ms: float  # with no estimate, a lower bound that was enough to rule it out
    estimate: Estimate | None = None


class Search:
    """It depends only on the program and the cost model, so every rank comes to the same plan."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.trials: dict[Candidate, Trial] = {}
        self._must_fit = True

    @cached_property
    def best(self) -> Candidate:
        """If no schedule fits in memory, the fastest of all: the real machines may be larger."""
        found = self._descend()
        if found not in self.simulated:
            self._must_fit, self.trials = False, {}
            found = self._descend()
        return found

    @cached_property
    def estimate(self) -> Estimate:
        """Of the best schedule."""
        best = self.best
        return self.simulated[best]

    @cached_property
    def settings(self) -> Settings:
        """Of the best schedule."""
        return replace(self.space.settings(self.best), sharding=self._choices())

    def unpipelined_ms(self) -> float:
        """The step of a plain loop over tables that lie as in the best schedule."""
        plain = replace(self.settings, lookahead=0, micro_batches=1, staleness=0, early_rows=False)
        plan = plan_of(plain)
        if plan == self.estimate.timeline.plan:
            return self.estimate.step_ms
        stages = Stages(plan, self.space.workload(self.best), self.space.dense)
        return predict(plan, self.space.model.work(stages)).step_ms

    def _descend(self) -> Candidate:
        space, last, best = self.space, None, self.space.start
        self._try(best)
        while best != last:
            last = best
            best = self._each(best, "sharding", range(len(space.shardings)))
            if space.plan is not None:
                continue
            best = self._each(best, "groups", space.groups)
            # The best number of micro-batches depends on what else hides the exchange.
            for lookahead in (best.lookahead or space.start.lookahead, space.lookaheads[0]):
                for early_rows in space.early_rows:
                    form = best._replace(lookahead=lookahead, early_rows=early_rows)
                    self._climb(form._replace(micro_batches=n) for n in space.micro_batches)
            best = self._leader or best
            self._climb(best._replace(lookahead=n) for n in space.lookaheads if n >= best.lookahead)
            best = self._each(self._leader or best, "cluster", space.clusters)
        return best

    def _each(self, start: Candidate, setting: str, values: Iterable[int]) -> Candidate:
        for value in values:
            self._try(start._replace(**{setting: value}))  # type: ignore[arg-type]
        return self._leader or start

    def _climb(self, candidates: Iterable[Candidate]) -> None:
        """Each has more overlap and more overhead than the last. Stops once that no longer pays."""
        before = math.inf
        for trial in map(self._try, candidates):
            if trial.step_ms == math.inf:  # more micro-batches may yet fit
                continue
            if trial.estimate is None or trial.step_ms >= before:
                return
            before = trial.step_ms

    @property
    def simulated(self) -> dict[Candidate, Estimate]:
        """The candidates so far that were not ruled out."""
        return {each: trial.estimate for each, trial in self.trials.items() if trial.estimate}

    @property
    def _fastest_ms(self) -> float:
        return min((each.step_ms for each in self.simulated.values()), default=math.inf)

    @property
    def _leader(self) -> Candidate | None:
        """Of those so far that no other beats by enough, the one that is preferred."""
        enough = (1 + WORTHWHILE) * self._fastest_ms
        close = (each for each, its in self.simulated.items() if its.step_ms <= enough)
        return min(close, key=lambda each: each.preference, default=None)

    def _try(self, candidate: Candidate) -> Trial:
        candidate = self.space.possible(candidate)
        if candidate not in self.trials:
            self.trials[candidate] = self._trial(candidate)
        return self.trials[candidate]

    def _trial(self, candidate: Candidate) -> Trial:
        """Most candidates are ruled out by their busiest resource, before they are scheduled."""
        space, leader = self.space, self._leader
        settings = space.settings(candidate)
        if space.plan and settings.merges and not space.plan.of_kind(Kind.MERGE):
            return Trial(math.inf)
        stages = Stages(
            space.plan or unordered_plan(settings), space.workload(candidate), space.dense
        )
        work = space.model.work(stages)
        bound = max(busy_ms(work).values(), default=0)
        wins_ties = leader is None or candidate.preference < leader.preference
        margin = WORTHWHILE if wins_ties else -WORTHWHILE
        if bound > (1 + margin) * self._fastest_ms:
            return Trial(bound)
        if self._must_fit and not memory_of(stages).fits(space.model.cluster):  # with one slot each
            return Trial(math.inf)
        plan = space.plan or plan_of(settings)
        memory = memory_of(Stages(plan, stages.workload, stages.dense))
        if self._must_fit and not memory.fits(space.model.cluster):
            return Trial(math.inf)
        estimate = replace(predict(plan, work), memory=memory)
        return Trial(estimate.step_ms, estimate)

    def _choices(self) -> Mapping[str, Choice]:
        """Each table's way, and the best step in which it has another."""
        space, best = self.space, self.best
        trials = [self.trials[best._replace(sharding=n)] for n in range(len(space.shardings))]
        ranked = sorted(zip(trials, space.shardings, strict=True), key=lambda pair: pair[0].step_ms)
        rivals = [(trial, ways) for trial, ways in ranked if trial.step_ms < math.inf]
        step, choices = f"{self.estimate.step_ms:,.2f} ms a step", {}
        for name, way in space.shardings[best.sharding].items():
            others = ((trial, ways[name]) for trial, ways in rivals if ways[name] != way)
            reason = step + next((self._against(*other) for other in others), "")
            choices[name] = Choice(way, "; ".join([reason, *space.allowed[name].remarks]))
        return choices

    def _against(self, trial: Trial, way: Way) -> str:
        text = (
            f", against {'' if trial.estimate else 'at least '}{trial.step_ms:,.2f} ms with {way}"
        )
        is_tie = trial.step_ms < self.estimate.step_ms
        return f"{text}, which gains too little to be worth it" if is_tie else text
