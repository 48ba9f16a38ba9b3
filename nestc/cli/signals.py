"""Turns a signal to stop into an exception, so that a command cleans up and says so."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Signalled(BaseException):
    """A signal asked the command to stop."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        super().__init__(f"stopped by {self.signal.name}")


@contextmanager
def stopping_on(*signals: signal.Signals) -> Iterator[None]:
    def stop(number: int, _frame: object) -> None:
        raise Signalled(number)

    # Under `nohup`, SIGHUP is to stay ignored.
    heard = [s for s in signals if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN]
    before = {each: signal.signal(each, stop) for each in heard}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
