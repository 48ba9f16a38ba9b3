"""Runs a plan, proved or not, on two ranks through the real executor, and says how it went."""

import functools
import re
import threading
from contextlib import ExitStack
from enum import StrEnum
from importlib import import_module
from unittest import mock

import torch

from nestc.prover import Obligation
from nestc_runtime.devices import VirtualDevice
from nestc_runtime.errors import PlanError, StepError
from nestc_runtime.plan import Buffer
from nestc_runtime.training.engine.buffers import SlotError
from nestc_runtime.training.stages import STAGES
from tests.prover.mutation import oracle
from tests.prover.mutation.steering import Deadlock, HostileHost, Rendezvous, SteeredDevice
from tests.support.plans import DIM, INPUTS, STUDIED, evicts, probe_text
from tests.support.ranks import build, outcomes_on_ranks
from tests.support.reference import shares

RANKS = 2
HOSTILE_STEPS, HOSTILE_PAUSE = 10, 7
ON_WHOLE_DEVICE = 16  # one order in so many also has the accelerator's copies and pinned memory


class Outcome(StrEnum):
    EXACT = "the reference weights"
    WRONG = "wrong weights or losses"
    POISONED = "a poisoned read"
    RACE = "a race in the actual accesses"
    DEADLOCK = "a deadlock"


class Bench:
    """The probe program's package for one golden plan's settings, ready to run other plans."""

    def __init__(self, form):
        self._settings = STUDIED[form]
        self._initial_rows = _initial_rows() if evicts(form) else None
        self._package = build(probe_text(**self._settings))
        self._rank = threading.local()

    def hostile(self, plan, seed):
        """Trains on the hostile scheduler, looking at the weights from inside the loop too."""
        batches = oracle.batches_with_all_patterns(HOSTILE_STEPS, seed)
        whole = seed % ON_WHOLE_DEVICE == ON_WHOLE_DEVICE - 1
        devices = [
            VirtualDevice(seed, "host") if whole else HostileHost(seed) for _ in range(RANKS)
        ]
        return self._run(plan, batches, devices, pause=HOSTILE_PAUSE)[0]

    def replay(self, plan, counterexample):
        """Trains with the counterexample's keys, in its order. No other key is used twice."""
        events, keys = counterexample.events, counterexample.keys
        named = {0, *keys.batches, *(event.batch for event in events)}
        t = 1 - min(named)
        batches = oracle.batches_with_keys_in({t + b for b in keys.used}, t + max(named) + 3)
        is_miscounted = not events or "runs twice" in counterexample.summary
        if is_miscounted and not keys.batches:  # which names no key
            batches = oracle.batches_with_all_patterns(len(batches), seed=0)
        order = list(dict.fromkeys((event.operation, t + event.batch) for event in events))
        # Collectives do harm only if the ranks differ, so then one of them keeps the plan's order.
        differ = counterexample.obligation is Obligation.DEADLOCK
        devices = [SteeredDevice(order), SteeredDevice(() if differ else order)]
        pause = t + events[-1].batch if counterexample.obligation is Obligation.YIELD else None
        outcome, losses = self._run(plan, batches, devices, pause)
        done, changed = devices[0].done, devices[0].changed
        assert done == [job for job in order if job in done], "the streams forbid that order"
        if outcome is Outcome.EXACT and (wait := counterexample.missing_wait):
            late = t + wait.target.lead - wait.distance - wait.waiter.lead
            if changed[wait.waiter, t] & changed[wait.target, late]:
                return Outcome.RACE
            # A bound on staleness allows both orders of a read and a write, but not both at once.
            as_issued = [SteeredDevice(()) for _ in range(RANKS)]
            if plan.staleness and self._run(plan, batches, as_issued, pause)[1] != losses:
                return Outcome.RACE
        return outcome

    def _run(self, plan, batches, devices, pause):
        """The outcome, and the losses if the run came to an end."""
        seen = torch.zeros(len(batches), oracle.SAMPLES, 2 * len(INPUTS), DIM)
        meeting, data = Rendezvous(), shares(batches, RANKS)
        unused = list(devices)

        def device():
            self._rank.device = unused.pop()
            return self._rank.device

        def body(trainer):
            self._rank.number, losses, states = trainer.rank, [], {-1: trainer.state_dict()}
            try:
                for step in trainer.train(data[trainer.rank]):
                    losses.append(float(step.loss))
                    if len(losses) > 1 and losses[-1] == losses[-2]:
                        break  # a step has been yielded twice, and no later one can put that right
                    if step.index == pause:
                        states[pause] = trainer.state_dict()
                return losses, states | {len(batches) - 1: trainer.state_dict()}
            finally:
                meeting.leave(trainer.rank)

        with self._instrumented(plan, meeting, seen):
            outcomes = outcomes_on_ranks(self._package, RANKS, body, device=device)
        if errors := [outcome.exception() for outcome in outcomes if outcome.exception()]:
            return _outcome_of(min(errors, key=lambda error: isinstance(error, Deadlock))), None
        losses, states = outcomes[0].result()
        return self._judge(batches, seen, losses, states), losses

    def _instrumented(self, plan, meeting, seen):
        dense = import_module(f"{self._package.__name__}.dense").Dense
        losses = dense.losses

        def spy(graph, batch):
            rows = torch.stack(list(batch.lookups), 1).detach()
            seen[batch.step][batch.places.cpu()] = rows.cpu()
            return losses(graph, batch)

        def watched(stage):
            def run(task, **buffers):
                job, device = (task.operation, task.batch), self._rank.device
                if Buffer.NETWORK in buffers:
                    meeting.enter(self._rank.number, task.operation.at(task.batch))
                if isinstance(device, SteeredDevice):
                    return device.watch(job, lambda: stage(task, **buffers))
                return stage(task, **buffers)

            return run

        patches = ExitStack()
        # The runtime would refuse a plan that has no proof.
        patches.enter_context(
            mock.patch("nestc_runtime.model.package._proved_plan", lambda _: plan)
        )
        patches.enter_context(mock.patch.dict(STAGES, {k: watched(s) for k, s in STAGES.items()}))
        if plan.staleness:
            patches.enter_context(mock.patch.object(dense, "losses", spy))
        return patches

    def _judge(self, batches, seen, losses, states):
        if any(value.isnan().any() for state in states.values() for value in state.values()):
            return Outcome.POISONED
        clip_norm, staleness = self._settings.get("clip_norm"), self._settings.get("staleness", 0)
        evict_after = self._settings.get("a.evict_after")
        states = {
            step: _with_every_row(state, self._initial_rows) for step, state in states.items()
        }
        try:
            first = states.pop(-1)
            steps = list(oracle.plain_loop(first, batches, clip_norm, staleness, seen, evict_after))
            expected = [loss for loss, _ in steps], {step: steps[step][1] for step in states}
            torch.testing.assert_close((losses, states), expected, rtol=0, atol=oracle.TOLERANCE)
        except (AssertionError, oracle.TooStale):
            return Outcome.WRONG
        return Outcome.EXACT


@functools.cache
def _initial_rows():
    with build(probe_text()).Trainer(device="cpu") as trainer:
        return trainer.state_dict()["a.weight"]


def _with_every_row(state, initial_rows):
    """An id that a dynamic table has no row for reads as it would at first in a fixed one."""
    if "a.ids" not in state:
        return state
    held = state.pop("a.ids")
    return state | {"a.weight": initial_rows.index_copy(0, held, state["a.weight"])}


def _outcome_of(error):
    is_nan = isinstance(error, StepError) and re.search("is nan|is not finite", str(error))
    if isinstance(error, SlotError) or is_nan:
        return Outcome.POISONED
    if isinstance(error, Deadlock) or (isinstance(error, PlanError) and "before" in str(error)):
        return Outcome.DEADLOCK
    raise error
