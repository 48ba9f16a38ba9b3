"""Tables with `store = device`: used in place, so their plan has no cache."""

import itertools
import threading
from dataclasses import replace

import pytest

from nestc.compiler import compile_program, plan_for
from nestc.prover import Refuted, prove
from nestc_dsl import parse
from nestc_runtime.devices import VirtualDevice
from nestc_runtime.errors import PlanError
from nestc_runtime.plan import Buffer, Kind, Tables, format_plan, parse_plan
from nestc_runtime.tables import memory
from tests.support import reference
from tests.support.ranks import build, on_ranks

UNSAID = reference.program()
CACHED = UNSAID + "schedule { store = memory }\n"
BOTH = CACHED.replace("dim = 6,", "dim = 6, store = device,")
RESIDENT = BOTH.replace("dim = 4,", "dim = 4, store = device,")


def planned(text, **settings):
    return plan_for(parse(text, overrides={key: str(value) for key, value in settings.items()}))


def test_a_plan_of_resident_tables_copies_no_rows():
    plan = planned(RESIDENT, lookahead=2)
    assert plan.tables is Tables.RESIDENT
    assert not plan.of_kind(Kind.RETRIEVE, Kind.SYNC, Kind.WRITEBACK)
    assert Buffer.CACHE not in plan.slots
    assert parse_plan(format_plan(plan)) == plan
    assert "resident" in str(prove(plan))


@pytest.mark.parametrize("text", [RESIDENT, BOTH], ids=["resident", "both"])
@pytest.mark.parametrize("staleness", [0, 1])
def test_every_wait_is_needed(text, staleness):
    plan = planned(text, micro_batches=2, staleness=staleness)
    for wait in plan.waits:
        with pytest.raises(Refuted):
            prove(replace(plan, waits=tuple(other for other in plan.waits if other != wait)))


def test_reading_resident_rows_before_their_update_is_refuted():
    with pytest.raises(Refuted, match="can read a stale row"):
        prove(replace(planned(RESIDENT, staleness=1), staleness=0))


def test_a_resident_plan_cannot_retrieve():
    with pytest.raises(PlanError, match="used in place, so they have no `retrieve`"):
        parse_plan(format_plan(planned(BOTH)).replace("tables both", "tables resident"))


@pytest.mark.parametrize(("made_for", "text"), [(CACHED, BOTH), (RESIDENT, CACHED)], ids=["a", "b"])
def test_a_given_plan_must_suit_the_stores(tmp_path, made_for, text):
    (path := tmp_path / "given.plan").write_text(format_plan(planned(made_for)))
    with pytest.raises(PlanError, match="but the program needs `tables"):
        compile_program(parse(text), path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "lookahead", "staleness"),
    [(RESIDENT, 0, 0), (RESIDENT, 2, 2), (BOTH, 1, 0), (BOTH, 0, 1)],
    ids=["resident", "resident-stale", "both", "both-stale"],
)
def test_resident_tables_train_as_the_plain_loop(text, lookahead, staleness):
    package = build(text, lookahead=lookahead, staleness=staleness, micro_batches=2)
    batches = reference.global_batches(8)
    shares = reference.shares(batches, 2)

    def train(trainer):
        first = trainer.state_dict()
        list(trainer.train(shares[trainer.rank]))
        return first, reference.state_of(trainer)

    (first, last), _ = on_ranks(package, 2, train, device=lambda: VirtualDevice(3, "host"))
    plain = reference.Reference(first, staleness=staleness)
    plain.train(batches)
    reference.assert_same_state(last, plain.state())


def stores(package):
    return {name: each.store for name, each in package.storage.items()}


def test_the_compiler_gives_the_device_the_smallest_tables_that_fit_and_says_why():
    roomy = compile_program(parse(UNSAID))
    assert roomy.plan.tables is Tables.BOTH and set(stores(roomy).values()) == {"auto"}
    text = UNSAID + "table huge (rows = 4_000_000_000, dim = 64)\n"
    tight = compile_program(parse(text))
    assert stores(tight) == stores(roomy) | {"huge": "memory"}
    assert "128.0 GB a worker does not fit in the 40.0 GB" in tight.storage["huge"].reason


@pytest.mark.parametrize(
    ("made_for", "store"), [(CACHED, "memory"), (RESIDENT, "device")], ids=["c", "r"]
)
def test_a_given_plan_decides_for_tables_that_leave_store_open(tmp_path, made_for, store):
    (path := tmp_path / "given.plan").write_text(format_plan(planned(made_for)))
    assert set(stores(compile_program(parse(UNSAID), path)).values()) == {store}


@pytest.mark.parametrize(("free", "store"), [(10**9, "device"), (100, "memory")])
def test_tables_fall_back_to_host_memory_when_a_device_lacks_room(monkeypatch, free, store):
    batches = reference.global_batches(4)
    shares, rank = reference.shares(batches, 2), threading.local()
    monkeypatch.setattr(memory, "_free_on_device", lambda _: free if rank.is_short else 10**9)

    def device(numbers=itertools.count()):  # noqa: B008
        rank.is_short = next(numbers) == 1
        return VirtualDevice(0, "host")

    def train(trainer):
        assert {group.store for group in trainer._model.spec.groups} == {store}
        first = trainer.state_dict()
        list(trainer.train(shares[trainer.rank]))
        return first, reference.state_of(trainer)

    (first, last), _ = on_ranks(build(UNSAID, micro_batches=2), 2, train, device=device)
    plain = reference.Reference(first)
    plain.train(batches)
    reference.assert_same_state(last, plain.state())
