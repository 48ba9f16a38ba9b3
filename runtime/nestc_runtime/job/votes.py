"""Clocks and signals differ between ranks, yet all must save at one step. So they vote."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nestc_runtime.distributed.network import Network

VOTE_SECONDS = 0.5
_MOST_STEPS_APART = 100


@dataclass(frozen=True)
class Verdict:
    save: bool = False
    stop: signal.Signals | None = None
    evaluate: bool = False


class Votes:
    """A vote makes the ranks wait for one another, so quick steps have one only now and then."""

    def __init__(self, network: Network, clock: Callable[[], float] = time.monotonic) -> None:
        self.signal: signal.Signals | None = None
        self._network, self._clock = network, clock
        self._steps_apart = self._steps_left = 1
        self._voted_at = clock()

    @contextmanager
    def hearing(self, *signals: signal.Signals) -> Iterator[None]:
        def hear(number: int, _frame: object) -> None:
            self.signal = signal.Signals(number)

        before = {each: signal.signal(each, hear) for each in signals}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)

    def after_step(self, save_is_due: bool, evaluation_is_due: bool = False) -> Verdict:
        """A collective. Any one rank's wish carries it."""
        self._steps_left -= 1
        if self._steps_left:
            return Verdict()
        verdict, self._steps_apart = self._vote(save_is_due, evaluation_is_due)
        self._steps_left, self._voted_at = self._steps_apart, self._clock()
        return verdict

    def now(self, save_is_due: bool = False, evaluation_is_due: bool = False) -> Verdict:
        """The same between two epochs, where it never waits for a later step."""
        return self._vote(save_is_due, evaluation_is_due)[0]

    def _vote(self, save: bool, evaluate: bool) -> tuple[Verdict, int]:
        """Also returns after how many steps the ranks will vote again."""
        own = torch.tensor([save, evaluate, self.signal or 0, self._proposed_steps()])
        saves, evaluations, signals, proposals = self._network.all_gather_stacked(own).T.tolist()
        stop = signal.Signals(max(signals)) if any(signals) else None
        return Verdict(any(saves), stop, any(evaluations)), min(proposals)

    def _proposed_steps(self) -> int:
        step_seconds = max(self._clock() - self._voted_at, 1e-9) / self._steps_apart
        fitting = int(VOTE_SECONDS / step_seconds)
        return max(min(fitting, 2 * self._steps_apart, _MOST_STEPS_APART), 1)
