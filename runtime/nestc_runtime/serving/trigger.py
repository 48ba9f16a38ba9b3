"""Decides which signals get their prefix inferred ahead of the ranking request."""

from enum import StrEnum

from nestc_runtime.serving.cache import Entry, PrefixCache
from nestc_runtime.serving.samples import History
from nestc_runtime.serving.settings import Settings
from nestc_runtime.serving.timings import Timings

_AT_RISK = 0.1  # of the budget: a prefix that takes longer puts its ranking at risk
_BACKLOG = 0.5  # of the lifetime: the most admitted work that may be waiting


class Verdict(StrEnum):
    ADMITTED = "admitted"
    NOT_AT_RISK = "not_at_risk"
    NO_MEMORY = "no_memory"
    NO_TIME = "no_time"
    OFF = "off"


class Trigger:
    def __init__(self, cache: PrefixCache, timings: Timings, settings: Settings) -> None:
        self._cache, self._timings, self._settings = cache, timings, settings
        self._pending: dict[Entry, float] = {}  # in order of admission, with their seconds

    def admit(self, key: str, history: History, now: float, queued: float) -> Verdict:
        """`queued` is the seconds of rankings that are waiting, all of which will go first."""
        settings, timings = self._settings, self._timings
        if not settings.admit_all and timings.extension(history, {}) <= _AT_RISK * settings.budget:
            return Verdict.NOT_AT_RISK
        self._prune()
        if queued + sum(self._pending.values()) > _BACKLOG * settings.lifetime:
            return Verdict.NO_TIME
        entry = self._cache.reserve(key, history, now + settings.lifetime)
        if entry is None:
            return Verdict.NO_MEMORY
        self._pending[entry] = timings.extension(history, entry.pasts)
        return Verdict.ADMITTED

    def next(self) -> Entry | None:
        """The earliest admitted prefix that is still to be computed or reloaded."""
        self._prune()
        return next(iter(self._pending), None)

    def restart(self) -> None:
        """After the cache has forgotten what was computed."""
        extension = self._timings.extension
        self._pending = {entry: extension(entry.history, {}) for entry in self._cache.reserved}

    def _prune(self) -> None:
        self._pending = {
            entry: seconds
            for entry, seconds in self._pending.items()
            if self._cache.is_reserved(entry) and not entry.is_ready
        }
