"""The bookkeeping of users' prefixes: which are held, in which tier, and which may be evicted.

An entry is live while it is reserved for a ranking to come, or while a ranking waits for it. Live
entries belong on the device and are never evicted. The others are kept for returning users: they
spill to host memory, and the least recently used gives way when room is needed. On a CPU the two
tiers are one memory, so nothing is copied.

Only the event loop's thread calls this. It copies no tensor: the scheduler does as it says.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nestc_runtime.sequences.past import Past
from nestc_runtime.serving.samples import History

Pasts = Mapping[str, Past]
"""By block."""


@dataclass(eq=False)
class Entry:
    key: str
    history: History
    pasts: Pasts = field(default_factory=dict)  # as far as they have been computed
    spilled: bool = False
    rankings: int = 0  # that are waiting for it, or using it

    @property
    def computed(self) -> int:
        """How many of the history's tokens have keys and values."""
        return sum(past.length for past in self.pasts.values())

    @property
    def is_ready(self) -> bool:
        return bool(self.pasts) and not self.spilled and self.computed == self.history.length


class PrefixCache:
    def __init__(self, capacity: int, device_capacity: int, spills: bool) -> None:
        self._capacity, self._device_capacity = capacity, min(device_capacity, capacity)
        self._spills = spills
        self._by_key: dict[str, Entry] = {}
        # Each entry is live or idle. These dicts keep the order in which entries came.
        self._live: set[Entry] = set()
        self._idle: dict[Entry, None] = {}
        self._reserved: dict[Entry, float] = {}  # until when
        self._unspilled: dict[Entry, None] = {}  # idle, but still on the device
        self.live_bytes = self.idle_bytes = self.evictions = 0

    def __len__(self) -> int:
        return len(self._live) + len(self._idle)

    def find(self, key: str, history: History) -> Entry | None:
        """The key's entry, in either tier, if the history is that entry's or continues it."""
        entry = self._by_key.get(key)
        return entry if entry and history.continues(entry.history) else None

    def is_live(self, entry: Entry) -> bool:
        return entry in self._live

    def reserve(self, key: str, history: History, until: float) -> Entry | None:
        """Holds room for a signal's prefix, unless the live entries leave none."""
        if entry := self._open(key, history, self.find(key, history)):
            self._reserved.pop(entry, None)
            self._reserved[entry] = until
        return entry

    def acquire(self, key: str, history: History, found: Entry | None) -> Entry | None:
        """The entry for a ranking, which must later `release` it. `found` is `find`'s answer."""
        if not found and self._by_key.get(key) in self._reserved:
            return None  # that prefix was admitted for another history, whose ranking is to come
        if entry := self._open(key, history, found):
            entry.rankings += 1
            self._reserved.pop(entry, None)
        return entry

    def release(self, entry: Entry) -> None:
        entry.rankings -= 1
        self._retire(entry)

    def expire(self, now: float) -> None:
        """Ends the reservations whose rankings never came."""
        while self._reserved and next(iter(self._reserved.values())) <= now:
            self.unreserve(next(iter(self._reserved)))

    def unreserve(self, entry: Entry) -> None:
        self._reserved.pop(entry, None)
        self._retire(entry)

    @property
    def next_expiry(self) -> float | None:
        return next(iter(self._reserved.values()), None)

    @property
    def reserved(self) -> list[Entry]:
        return list(self._reserved)

    def is_reserved(self, entry: Entry) -> bool:
        return entry in self._reserved

    @property
    def to_spill(self) -> Entry | None:
        return next(iter(self._unspilled), None)

    @property
    def must_spill(self) -> bool:
        """Whether the device has no room for the live entries until an idle one has left it."""
        waiting = sum(entry.history.bytes for entry in self._unspilled)
        return self.live_bytes + waiting > self._device_capacity

    def note_spilled(self, entry: Entry, pasts: Pasts) -> None:
        entry.pasts, entry.spilled = pasts, True
        self._unspilled.pop(entry, None)

    def forget(self) -> None:
        """For new weights. Live entries keep their room, and are computed again."""
        for entry in list(self._idle):
            self._remove(entry)
        for entry in self._live:
            entry.pasts, entry.spilled = {}, False

    def _open(self, key: str, history: History, found: Entry | None) -> Entry | None:
        """A live entry for that history, which starts from what was found."""
        old = self._by_key.get(key)
        is_same = found is not None and found.history.bytes == history.bytes
        reused = old.history.bytes if old in self._live and (is_same or not old.rankings) else 0
        if self.live_bytes - reused + history.bytes > self._device_capacity:
            return None
        if found and is_same:
            entry = found
        else:
            entry = Entry(key, history, *((found.pasts, found.spilled) if found else ()))
            if old:
                self._reserved.pop(old, None)
                del self._by_key[key]
                if not old.rankings:
                    self._remove(old)
        self._remove(entry)
        self._by_key[key] = entry
        self._live.add(entry)
        self.live_bytes += history.bytes
        while self.live_bytes + self.idle_bytes > self._capacity:
            self._remove(next(iter(self._idle)))
            self.evictions += 1
        return entry

    def _retire(self, entry: Entry) -> None:
        """Makes it idle if nothing needs it, or drops it if nothing can find or use it."""
        if entry.rankings or entry in self._reserved or entry not in self._live:
            return
        is_kept = self._by_key.get(entry.key) is entry and entry.pasts
        self._remove(entry)
        if is_kept:
            self._by_key[entry.key], self._idle[entry] = entry, None
            self.idle_bytes += entry.history.bytes
            if self._spills and not entry.spilled:
                self._unspilled[entry] = None

    def _remove(self, entry: Entry) -> None:
        if entry in self._live:
            self._live.remove(entry)
            self.live_bytes -= entry.history.bytes
        elif entry in self._idle:
            del self._idle[entry]
            self._unspilled.pop(entry, None)
            self.idle_bytes -= entry.history.bytes
        if self._by_key.get(entry.key) is entry:
            del self._by_key[entry.key]
