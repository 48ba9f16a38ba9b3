"""The parts of a plan. Iteration t issues every operation once, in order, on batch t + lead."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from nestc_runtime.plan.kinds import ROW_COPIES, Buffer, Kind

HOST = "host"
"""The caller's thread. It issues all work, so nothing is issued while one of its own runs."""


class Tables(StrEnum):
    """The tables that a plan can train. Those with `store = device` are resident."""

    CACHED = "cached"
    RESIDENT = "resident"
    BOTH = "both"

    @property
    def cached(self) -> bool:
        return self is not Tables.RESIDENT

    @property
    def resident(self) -> bool:
        return self is not Tables.CACHED


@dataclass(frozen=True)
class Keys:
    """The keys that are in all of the `used` batches and in none of the `unused`."""

    used: frozenset[int] = frozenset()
    unused: frozenset[int] = frozenset()

    def __and__(self, other: Self) -> Self:
        return type(self)(self.used | other.used, self.unused | other.unused)

    def shifted(self, by: int) -> Self:
        return type(self)(
            frozenset(batch + by for batch in self.used),
            frozenset(batch + by for batch in self.unused),
        )

    @property
    def batches(self) -> frozenset[int]:
        return self.used | self.unused

    @property
    def possible(self) -> bool:
        return self.used.isdisjoint(self.unused)


@dataclass(frozen=True)
class Operation:
    """One line of work in the loop body."""

    kind: Kind
    number: int | None = None  # the micro-batch; for a sync, how many batches back its source is
    lead: int = 0
    stream: str = HOST
    condition: Keys = Keys()  # on other batches, counted from the operation's own
    primes: int = 0  # tells apart operations that would otherwise share a name
    line: int | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        number = "" if self.number is None else f".{self.number}"
        return f"{self.kind}{number}" + "'" * self.primes

    @property
    def source(self) -> int:
        """The batch that a sync copies from, counted from its own."""
        assert self.kind is Kind.SYNC and self.number is not None
        return -self.number

    @property
    def keys(self) -> Keys:
        """The keys that it works on, with batches counted from its own."""
        needed = {0, self.source} if self.kind is Kind.SYNC else {0}
        return self.condition & Keys(frozenset(needed))

    def at(self, batch: int) -> str:
        return f"{self.name}[{batch_name(batch)}]"

    def __str__(self) -> str:
        return self.at(self.lead)


@dataclass(frozen=True)
class Wait:
    """`waiter` starts only once `target`, as issued `distance` iterations earlier, is done."""

    waiter: Operation
    target: Operation
    distance: int
    line: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Plan:
    """A schedule, complete enough to prove and to run."""

    name: str
    micro_batches: int
    operations: tuple[Operation, ...]
    slots: Mapping[Buffer, int] = field(default_factory=dict)  # a ring that is left out has one
    waits: tuple[Wait, ...] = ()
    cluster: bool = False
    staleness: int = 0
    tables: Tables = Tables.CACHED

    @property
    def streams(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(operation.stream for operation in self.operations))

    @property
    def balances(self) -> bool:
        """Whether samples are dealt to ranks and micro-batches by cost."""
        return bool(self.of_kind(Kind.BALANCE))

    @property
    def reorders_samples(self) -> bool:
        """Balancing and clustering need a batch's ids on the host, before they are routed."""
        return self.balances or self.cluster

    @property
    def late_part(self) -> int:
        """The part of a batch's gradients that `late` sends. Part i is micro-batch i's."""
        return self.micro_batches

    @property
    def renewals_seen(self) -> int:
        """How many of the batches just before its own a copy of stale rows knows the keys of."""
        known = self.consulted_by(*ROW_COPIES)
        return next((n for n in range(self.staleness) if -n - 1 not in known), self.staleness)

    @property
    def is_whole_at_yield(self) -> bool:
        """Whether all that a batch changes is issued before its yield."""
        turn = {x: (-x.lead, place) for place, x in enumerate(self.operations)}
        changes = self.of_kind(Kind.STEP, Kind.UPDATE, Kind.WRITEBACK)
        return all(turn[x] < turn[result] for x in changes for result in self.of_kind(Kind.YIELD))

    def exchange_of(self, operation: Operation) -> tuple[Kind, int | None]:
        """An `early` does some of the first `rows`, and a `late` some of the last `gradients`."""
        shared = {Kind.EARLY: (Kind.ROWS, 0), Kind.LATE: (Kind.GRADIENTS, self.micro_batches - 1)}
        return shared.get(operation.kind, (operation.kind, operation.number))

    def of_kind(self, *kinds: Kind) -> tuple[Operation, ...]:
        return tuple(operation for operation in self.operations if operation.kind in kinds)

    def consulted_by(self, *kinds: Kind) -> list[int]:
        """The other batches by which those operations select keys, counted from their own."""
        return sorted({batch for o in self.of_kind(*kinds) for batch in o.keys.batches} - {0})

    def waits_of(self, waiter: Operation) -> tuple[Wait, ...]:
        return tuple(wait for wait in self.waits if wait.waiter == waiter)

    def ring_size(self, buffer: Buffer) -> int:
        return self.slots.get(buffer, 1)


def batch_name(offset: int) -> str:
    return f"t{offset:+d}" if offset else "t"
