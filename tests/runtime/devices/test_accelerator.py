"""The rules of a real accelerator, checked on its own code with a driver that keeps clocks."""

import signal
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nestc_runtime.devices import CpuDevice, VirtualDevice, open_device
from nestc_runtime.devices.virtual.driver import ClockedStream, VirtualDriver
from nestc_runtime.errors import DeviceError
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.plan import HOST, Kind
from tests.support import production, reference
from tests.support.devices import Threaded, watch_stages
from tests.support.ranks import build, hostile, on_ranks

COLLECTIVES = (Kind.COUNT, Kind.ROUTE, Kind.ROWS, Kind.GRADIENTS, Kind.ALLREDUCE)
EVERYTHING = Path(__file__).parents[2] / "codegen" / "everything.nest"


@pytest.fixture
def package():
    return build(reference.program(), micro_batches=3)


@pytest.mark.parametrize(("store", "on_one_thread"), [("device", True), ("memory", False)])
def test_on_real_threads_it_equals_the_plain_loop(store, on_one_thread, monkeypatch):
    package = build(reference.program(), micro_batches=3, lookahead=2, shard="rows", store=store)
    threads = set()

    @contextmanager
    def note_thread(task):
        if task.operation.stream != HOST and task.setup.placement.rank == 0:
            threads.add(threading.get_ident())
        yield

    watch_stages(monkeypatch, note_thread)
    batches = reference.global_batches(7)
    shares = reference.shares(batches, 2, seed=1)

    def train(trainer):
        with trainer._model.device.blocking():  # so that these copies are checked too
            first = trainer.state_dict()
            trainer.load_state_dict(first)
        list(trainer.train(shares[trainer.rank]))
        with trainer._model.device.blocking():
            return first, reference.state_of(trainer)

    (first, last), _ = on_ranks(package, 2, train, device=Threaded)
    plain = reference.Reference(first)
    plain.train(batches)
    reference.assert_same_state(last, plain.state())
    assert (len(threads) == 1) == on_one_thread


def test_a_caller_that_launches_keeps_its_modes_and_ctrl_c_out_of_the_stages(monkeypatch):
    package, batches = build(reference.program(), store="device"), reference.global_batches(8)
    modes = [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")] * 2
    with package.Trainer(device=Threaded()) as trainer:
        expected = [float(step.loss) for step in trainer.train(batches)]
    with package.Trainer(device=Threaded()) as trainer:
        steps, found = trainer.train(batches), []
        for mode in modes:
            with mode():
                found.append(float(next(steps).loss))
    assert found == expected
    sent = threading.Event()

    @contextmanager
    def interrupt(task):
        if (task.operation.kind, task.step) == (Kind.DENSE, 2) and not sent.is_set():
            sent.set()
            assert threading.current_thread() is threading.main_thread()
            signal.raise_signal(signal.SIGINT)
        yield

    watch_stages(monkeypatch, interrupt)
    handler, remaining, found = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        iter(batches),
        [],
    )
    with package.Trainer(device=Threaded()) as trainer:
        try:
            with pytest.raises(KeyboardInterrupt):
                found.extend(float(step.loss) for step in trainer.train(remaining))
        finally:
            signal.signal(signal.SIGINT, handler)
        assert 0 < len(found) == trainer.steps < len(batches)
        found.extend(float(step.loss) for step in trainer.train(remaining))
    assert found == expected


def test_every_wait_of_the_plan_reaches_the_devices_streams(package, monkeypatch):
    device, starts, ends = Threaded(), {}, {}

    @contextmanager
    def note_clocks(task):
        starts[task.operation, task.batch] = device.current.clock.copy()
        yield
        ends[task.operation, task.batch] = device.current.record_event().clock

    watch_stages(monkeypatch, note_clocks)
    with package.Trainer(device=device) as trainer:
        list(trainer.train(reference.global_batches(8)))
        plan = trainer._model.package.plan
    waits = [wait for wait in plan.waits if "host" not in (wait.waiter.stream, wait.target.stream)]
    assert len(waits) > 10
    for wait in waits:
        earlier = 4 - wait.waiter.lead - wait.distance + wait.target.lead
        assert ends[wait.target, earlier] <= starts[wait.waiter, 4], wait


def test_one_thread_launches_the_collectives_and_before_the_users_loop(package, monkeypatch):
    launches = []

    @contextmanager
    def launch_slowly(task):
        yield
        if task.operation.kind in COLLECTIVES and task.setup.placement.rank == 0:
            time.sleep(0.002)
            clock = task.setup.device.current.record_event().clock
            launches.append((threading.get_ident(), task.operation, task.batch, clock))

    def train(trainer):
        device, users = trainer._model.device, None
        for _ in zip(range(3), trainer.train(reference.global_batches(9)), strict=False):
            if trainer.rank == 0:
                launched, (*_, last) = len(launches), launches[-1]
                assert last <= device.current.clock, "the user's stream follows nestc's"
                assert users is None or users <= last, "and nestc's follows the user's"
                users = device.current.record_event().clock
                time.sleep(0.02)
                assert len(launches) == launched

    watch_stages(monkeypatch, launch_slowly)
    on_ranks(package, 2, train, device=Threaded)
    assert len({thread for thread, *_ in launches}) == 1


def test_a_rank_that_is_alone_does_not_wait_for_its_collectives_at_a_yield(package, monkeypatch):
    monkeypatch.setattr(Threaded, "lead_caller", lambda *_: pytest.fail("it waited"))
    with package.Trainer(device=Threaded()) as trainer:
        assert len(list(trainer.train(reference.global_batches(3)))) == 3


def waits_in_a_steady_step(package, batch, monkeypatch, ranks=1):
    """Rank 0's, by kind of operation, once the slots have stopped growing."""
    waits = {}

    @contextmanager
    def count(task):
        yield
        causes = task.setup.device.driver.take_waits()  # with the executor's, just before the stage
        if (task.batch, task.setup.placement.rank) == (8, 0) and causes:
            waits.setdefault(task.operation.kind, []).extend(causes)

    watch_stages(monkeypatch, count)
    on_ranks(package, ranks, lambda trainer: list(trainer.train([batch] * 18)), device=hostile())
    return waits


@pytest.mark.slow
def test_the_host_waits_only_for_the_verdict(monkeypatch):
    lists = torch.arange(12) % 5, torch.tensor([3, 0, 2, 1, 4, 0, 1, 1])
    ids = torch.arange(8) % 4
    batch = {"user": ids, "genre": ids, "history": lists, "actions": lists}
    batch |= {"counts": torch.rand(8, 3), "label": (ids % 2).float()}
    package = build(EVERYTHING.read_text(), micro_batches=2, shard="rows")
    waits = waits_in_a_steady_step(package, batch, monkeypatch)
    assert waits.pop(Kind.DENSE) == ["tolist"] * 2  # in the program's own module, `Tower`
    assert waits == {Kind.YIELD: ["an event"]}


def test_a_sequence_model_makes_the_host_wait_no_more(monkeypatch):
    lengths = torch.tensor([3, 0, 2, 1, 4, 0, 6, 2])
    lists = torch.arange(18) % 5, lengths
    batch = {"user": torch.arange(8), "history": lists, "times": (torch.arange(18), lengths)}
    package = build(
        EVERYTHING.with_name("sequences.nest").read_text(), micro_batches=2, shard="rows"
    )
    waits = waits_in_a_steady_step(package, batch, monkeypatch)
    assert waits == {Kind.YIELD: ["an event"]}


@pytest.mark.slow
def test_among_ranks_too_it_waits_only_for_the_verdict(monkeypatch):
    package = build(reference.program(clip_norm=1), micro_batches=3, shard="rows")
    waits = waits_in_a_steady_step(package, reference.global_batches(1)[0], monkeypatch, ranks=3)
    assert waits == {Kind.YIELD: ["an event"]}


@pytest.mark.slow
def test_masks_derived_ids_and_stochastic_rounding_add_no_wait(monkeypatch):
    model = production.MODEL.replace("dim = 6,", "dim = 6, dtype = bf16, rounding = stochastic,")
    package = build(reference.program(model=model), micro_batches=2, shard="rows")
    waits = waits_in_a_steady_step(package, reference.global_batches(1)[0], monkeypatch)
    assert waits == {Kind.YIELD: ["an event"]}


def test_other_waits_are_for_later_batches_or_for_rows_written_back(monkeypatch):
    settings = {"micro_batches": 3, "early_rows": "true", "groups": 2, "store": "memory"}
    package = build(reference.program(clip_norm=1), **settings)
    waits = waits_in_a_steady_step(package, reference.global_batches(1)[0], monkeypatch, ranks=4)
    leads = {o.kind: o.lead for o in LoadedPackage.of(package, "host").plan.operations}
    assert {Kind.ROUTE, Kind.INDEX, Kind.WRITEBACK} <= waits.keys()
    assert {kind for kind in waits if leads[kind] < 1} <= {Kind.YIELD, Kind.WRITEBACK}


def test_marks_stay_exact_in_a_long_run(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    device, marks = VirtualDevice(kernels="host"), []
    for now in (86_400, 86_400.000_1):  # noqa: B007
        marks.append(device.mark())
    assert marks[1]() - marks[0]() == pytest.approx(0.000_1, rel=1e-3)


def test_a_fault_of_the_device_is_an_error_and_not_a_hang(package, monkeypatch):
    def fail(*_):
        raise RuntimeError("an illegal memory access was encountered")

    with package.Trainer(device=Threaded()) as trainer:
        monkeypatch.setattr(ClockedStream, "wait_event", fail)
        with pytest.raises(DeviceError, match="the device has failed: an illegal memory access"):
            list(trainer.train(reference.global_batches(3)))


@pytest.mark.parametrize("name", ["cuda", "cuda:1", "npu"])
def test_a_device_that_is_absent_is_an_error(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(DeviceError, match=r"is not available: .*`nestc doctor`"):
        open_device(name, seed=0)
    assert isinstance(open_device("auto", seed=0), CpuDevice)


@pytest.fixture(params=[("cuda", "nccl"), ("npu", "hccl")])
def machine(request, monkeypatch):
    """Two devices of a vendor. torch knows the name `npu` only from torch-npu."""
    kind, backend = request.param
    driver = VirtualDriver()
    vars(driver).update(is_available=lambda: True, device_count=lambda: 2, current_device=lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, kind, driver, raising=False)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace())
    monkeypatch.setattr(
        "nestc_runtime.devices.vendors.torch",
        SimpleNamespace(**{kind: driver}, device=lambda *x: x),
    )
    monkeypatch.delenv("TRITON_INTERPRET")
    return kind, backend


def test_each_rank_of_a_machine_takes_its_own_device(machine, monkeypatch):
    kind, backend = machine
    monkeypatch.setenv("LOCAL_RANK", "1")
    for name, index in (("auto", 1), (kind, 1), (f"{kind}:0", 0)):
        device = open_device(name, seed=0)
        assert (device.location, device.backend) == ((kind, index), backend)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(DeviceError, match=f"needs {kind}:2, but the machine has only 2"):
        open_device("auto" if kind == "npu" else "cuda:2", seed=0)  # only GPUs can be shared


def test_an_accelerator_never_runs_the_interpreter(machine, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(DeviceError, match="needs compiled kernels"):
        open_device(machine[0], seed=0)
