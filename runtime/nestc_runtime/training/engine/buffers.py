"""The plan's buffers, and the leases through which an operation reaches those that it declares."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

from nestc_runtime.devices import Device
from nestc_runtime.errors import PlanError
from nestc_runtime.plan import Buffer, Operation, Plan, accesses, batch_name
from nestc_runtime.training.engine.memory import Memory

Value = TypeVar("Value")


class SlotError(PlanError):
    """An operation reached for a slot that it did not declare, or that holds another batch."""


class _Slot:
    def __init__(self, device: Device) -> None:
        self.device, self.memory = device, Memory(device)
        self.lock = threading.Lock()
        self.batch = -1
        self.value: object = None


class _Declared(NamedTuple):
    """What one operation may do with one buffer."""

    buffer: Buffer
    batches: frozenset[int]
    is_written: bool  # in the operation's own batch


def _declared_by(operation: Operation, plan: Plan) -> list[_Declared]:
    found = list(accesses(operation, plan))
    return [
        _Declared(
            buffer,
            frozenset(x.batch for x in found if x.buffer is buffer),
            any(x.buffer is buffer and x.batch == 0 and x.changes for x in found),
        )
        for buffer in dict.fromkeys(x.buffer for x in found)
    ]


class Lease(Generic[Value]):
    """One operation's hold on one ring. Batches are counted from the operation's own."""

    def __init__(self, ring: Sequence[_Slot], declared: _Declared, batch: int) -> None:
        self._ring, self._declared, self._batch = ring, declared, batch

    def exists(self, batch: int) -> bool:
        """False for a batch before the first, and for a later one that the run never reaches."""
        wanted = self._batch + batch
        return self._slot(batch).batch >= wanted if batch > 0 else wanted >= 0

    def get(self, batch: int = 0) -> Value:
        if batch not in self._declared.batches:
            raise SlotError(f"{self._name(batch)} is not declared")
        slot = self._slot(batch)
        if slot.batch != self._batch + batch or not self.exists(batch):
            raise SlotError(f"{self._name(batch)} is not in its slot")
        return cast(Value, slot.value)

    def open(self, make: Callable[[Memory], Value]) -> Value:
        """The value for this batch, which the first of its writers to arrive makes."""
        memory, slot = self.memory, self._slot(0)
        with slot.lock:
            if slot.batch < self._batch:
                slot.device.retire(slot.value)  # this stream has waited for all its readers
                slot.value, slot.batch = make(memory), self._batch
        return self.get()

    @property
    def memory(self) -> Memory:
        """That of this batch's slot, for its writers."""
        if not self._declared.is_written:
            raise SlotError(f"{self._name(0)} is not declared as written")
        return self._slot(0).memory

    def put(self, value: Value) -> None:
        self.open(lambda _: value)

    def _slot(self, batch: int) -> _Slot:
        return self._ring[(self._batch + batch) % len(self._ring)]

    def _name(self, batch: int) -> str:
        return f"{self._declared.buffer}[{batch_name(batch)}]"


class Buffers:
    def __init__(self, plan: Plan, device: Device) -> None:
        self._rings = {
            buffer: [_Slot(device) for _ in range(plan.ring_size(buffer))]
            for buffer in Buffer
            if buffer.is_ring
        }
        self._declared = {operation: _declared_by(operation, plan) for operation in plan.operations}

    def vacate(self) -> None:
        """Readies the rings for a run that counts its batches from 0 again."""
        for ring in self._rings.values():
            for slot in ring:
                slot.batch, slot.value = -1, None

    def lend(
        self, operation: Operation, batch: int, lasting: Mapping[Buffer, object]
    ) -> dict[str, object]:
        """The buffers that the operation declares, by name, and no others."""
        return {
            each.buffer: Lease(self._rings[each.buffer], each, batch)
            if each.buffer in self._rings
            else lasting[each.buffer]
            for each in self._declared[operation]
        }
