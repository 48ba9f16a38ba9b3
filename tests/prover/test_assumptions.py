"""What the proof assumes of the runtime: declared buffers only, in the order of the plan."""

import gc
import itertools
import random
import time
import types
from contextlib import contextmanager

import pytest
import torch

from nestc.prover.order import RunOrder
from nestc_runtime.devices import CpuDevice, VirtualDevice
from nestc_runtime.errors import PlanError
from nestc_runtime.plan import Buffer, Kind, accesses
from nestc_runtime.training.engine.buffers import Buffers, SlotError
from nestc_runtime.training.engine.executor import Executor
from nestc_runtime.training.stages import STAGES
from tests.prover.mutation.oracle import batches_with_all_patterns
from tests.prover.mutation.steering import SteeredDevice
from tests.support.devices import watch_stages
from tests.support.plans import FORMS, edited, golden_plan, probe_text
from tests.support.ranks import build

STEPS = 6
BATCHES = batches_with_all_patterns(STEPS, seed=0)
PLAN = golden_plan("ahead2_micro2")
LASTING = {buffer: object() for buffer in Buffer if not buffer.is_ring}


@contextmanager
def trainer_of(form, device):
    with build(probe_text(**FORMS[form])).Trainer(0, device) as trainer:
        yield trainer


def lent(buffers, kind, batch):
    return buffers.lend(PLAN.of_kind(kind)[-1], batch, LASTING)


def test_a_stage_that_asks_for_an_undeclared_buffer_gets_none(monkeypatch):
    monkeypatch.setitem(STAGES, Kind.INDEX, lambda task, table, **declared: None)
    with trainer_of("ahead1", "cpu") as trainer, pytest.raises(TypeError, match="'table'"):
        next(trainer.train(BATCHES))


def test_a_lease_reaches_only_the_declared_slots_and_only_while_they_hold_that_batch():
    buffers = Buffers(PLAN, CpuDevice())
    for batch in range(PLAN.ring_size(Buffer.OWNED) + 1):
        lent(buffers, Kind.INDEX, batch)["owned"].put(f"keys of {batch}")
    lease = lent(buffers, Kind.UPDATE, 2)["owned"]
    assert lease.get() == "keys of 2"
    with pytest.raises(SlotError, match=r"owned\[t-1\] is not declared"):
        lease.get(-1)
    with pytest.raises(SlotError, match="not declared as written"):
        lease.put("other keys")
    with pytest.raises(SlotError, match="not in its slot"):
        lent(buffers, Kind.UPDATE, 0)["owned"].get()


def reachable(root):
    """Everything that attributes and containers lead to, short of code and its globals."""
    code = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
    found, pending = {id(root)}, [root]
    while pending:
        for other in gc.get_referents(pending.pop()):
            if id(other) not in found and not isinstance(other, code):
                found.add(id(other))
                pending.append(other)
    return found


def test_a_task_leads_to_no_buffer(monkeypatch):
    tasks = {}

    @contextmanager
    def keep(task):
        tasks[task.operation] = task
        yield

    watch_stages(monkeypatch, keep)
    with trainer_of("both", "cpu") as trainer:
        list(trainer.train(BATCHES))
        pipeline, model = trainer._pipeline, trainer._model
        slots = [slot for ring in pipeline._buffers._rings.values() for slot in ring]
        shared = {*map(id, (model.shard, model.dense, model.network, *slots))}
        assert shared <= reachable(pipeline)
        assert not shared & reachable(tasks)


def contents(pipeline):
    """The bits of every slot, table and dense weight."""
    tensors = {
        (buffer, place, name): tensor
        for buffer, ring in pipeline._buffers._rings.items()
        for place, slot in enumerate(ring)
        for name, tensor in slot.memory._tensors.items()
    }
    for number, group in enumerate(pipeline.model.spec.groups):
        buffer = Buffer.RESIDENT if group.is_resident else Buffer.TABLE
        tensors[buffer, 0, number] = torch.cat(tuple(pipeline.model.shard.rows[number]), 1)
    tensors |= {(Buffer.WEIGHTS, 0, n): p for n, p in enumerate(pipeline.model.dense.parameters)}
    return {key: tensor.detach().numpy().tobytes() for key, tensor in tensors.items()}


@pytest.mark.parametrize("form", ["early_both", "groups_clip"])
def test_an_operation_changes_nothing_but_what_it_declares_as_changed(form, monkeypatch):
    plan, changes = golden_plan(form), set()

    @contextmanager
    def compare(task):
        before = contents(trainer._pipeline)
        yield
        for (buffer, place, name), bits in contents(trainer._pipeline).items():
            if bits != before.get((buffer, place, name)):
                changes.add((task.operation, buffer, (place - task.batch) % plan.ring_size(buffer)))

    watch_stages(monkeypatch, compare)
    with trainer_of(form, SteeredDevice(order=())) as trainer:
        list(trainer.train(BATCHES))
    declared = {(o, a.buffer, 0) for o in plan.operations for a in accesses(o, plan) if a.changes}
    assert changes <= declared
    assert {Buffer.CACHE, Buffer.TABLE, Buffer.WEIGHTS} <= {buffer for _, buffer, _ in changes}


def test_real_threads_keep_every_order_that_the_proof_relies_on(monkeypatch):
    clock, spans, delays = itertools.count(), [], random.Random(0)

    @contextmanager
    def record(task):
        start = next(clock)
        time.sleep(delays.choice([0, 0, 0, 0.01]))
        yield
        spans.append((task.operation, task.batch, start, next(clock)))

    watch_stages(monkeypatch, record)
    with trainer_of("ahead2_micro2", "cpu") as trainer:
        list(trainer.train(BATCHES))
    trained = [span for span in spans if span[1] < STEPS]
    jobs = sorted((operation.name, batch) for operation, batch, *_ in trained)
    assert jobs == sorted((o.name, batch) for o in PLAN.operations for batch in range(STEPS))
    order, overlaps = RunOrder(PLAN), 0
    for (a, a_batch, a_start, a_end), (b, b_batch, b_start, _) in itertools.permutations(
        trained, 2
    ):
        if order.precedes(a, b, (b_batch - b.lead) - (a_batch - a.lead)):
            assert a_end < b_start, f"{b.at(b_batch)} began before {a.at(a_batch)} was done"
        overlaps += a_start < b_start < a_end
    assert overlaps


def test_a_slot_is_poisoned_when_it_passes_to_another_batch():
    buffers = Buffers(PLAN, VirtualDevice(kernels="host"))

    def opened(batch):
        lease = lent(buffers, Kind.RETRIEVE, batch)["cache"]
        return lease.open(lambda memory: memory.floats(8))

    first = opened(0).fill_(1)
    assert opened(0).eq(1).all()
    assert opened(PLAN.ring_size(Buffer.CACHE)).isnan().all()
    assert first.isnan().all()


def test_a_wait_issued_before_its_record_is_an_error():
    plan = edited(PLAN, ("staleness", "wait dense.0[t] for update[t]\nstaleness"))
    run = Executor(plan, VirtualDevice(kernels="host"), lambda operation, batch: None).run()
    with pytest.raises(PlanError, match=r"`wait dense.0\[t\] for update\[t\]` is issued before"):
        next(run)
