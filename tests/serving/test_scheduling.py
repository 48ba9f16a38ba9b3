"""What goes first, what is admitted, and what happens when there is no room."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from nestc_runtime.serving import backlog, scheduler
from nestc_runtime.serving.cache import PrefixCache
from nestc_runtime.serving.protocol import Refusal
from nestc_runtime.serving.samples import History
from tests.support.rankers import LONGEST, sample
from tests.support.servers import Gate, as_json, eventually, served

ENTRY = 4096 + 128 * 2 * 2 * 8 * 4 + 100 * 2 * 8  # for 100 events: room for 128, and the ids


def queued(client, count):
    eventually(lambda: client.metric("nestc_queue_requests") == count)


def test_a_ranking_overtakes_pre_inference_between_two_slices(ranker):
    with served(ranker, admit_all=True, budget=1e-6) as client, ThreadPoolExecutor() as pool:
        client.infer(sample(50), "ann")
        gate = Gate(client.scheduler)
        for seed in range(3):
            assert client.signal(sample(LONGEST, seed=seed), f"user {seed}")
        answer = pool.submit(client.infer, sample(50), "ann")
        queued(client, 1)
        gate.open()
        assert ranker.check(answer.result(), sample(50)).cache == ("hit", 50)
        eventually(lambda: client.metric("nestc_prefix_tokens_total") == 50 + 3 * LONGEST)
    assert gate.names[:3] == ["extend", "rank", "extend"]
    assert gate.pieces[0][3]["state"] < LONGEST


def test_a_ranking_overtakes_spills(ranker):
    with served(ranker, budget=10) as client, ThreadPoolExecutor() as pool:
        client.scheduler._cache._spills = True  # as on a device
        gate, answers = Gate(client.scheduler), []
        for number in range(3):
            answers.append(pool.submit(client.infer, sample(9), f"user {number}"))
            queued(client, number + 1)
        gate.open()
        eventually(lambda: client.metric("nestc_spills_total") == 3)
    assert gate.names == ["extend", "rank"] * 3 + ["spill"] * 3


def test_a_ranking_that_comes_early_finishes_its_signals_work(ranker):
    with served(ranker, admit_all=True, budget=1e-6) as client, ThreadPoolExecutor() as pool:
        gate = Gate(client.scheduler)
        assert client.signal(sample(200), "ann") and client.signal(sample(200), "ann")
        answer = pool.submit(client.infer, sample(200), "ann")
        queued(client, 1)
        gate.open()
        assert ranker.check(answer.result(), sample(200)).cache == ("hit", 200)
        assert answer.result().parameters["late_tokens"] == 200
        assert client.metric("nestc_prefix_tokens_total") == 200


def test_a_history_extended_in_place_leaves_a_shorter_ones_ranking_alone(ranker):
    requests = [sample(40), sample(43), sample(40) | {"candidates": np.array([1])}, sample(41)]
    with served(ranker, admit_all=True) as client, ThreadPoolExecutor() as pool:
        client.infer(sample(40), "ann")
        gate, answers = Gate(client.scheduler), [pool.submit(client.infer, sample(1))]
        queued(client, 1)
        for inputs in requests:
            answers.append(pool.submit(client.infer, inputs, "ann"))
            queued(client, len(answers))
        gate.open()
        found = [
            ranker.check(x.result(), y).cache for x, y in zip(answers[1:], requests, strict=True)
        ]
    assert found == [("hit", 40), ("hit", 40), ("miss", 0), ("hit", 40)]


@pytest.mark.parametrize("users", [1, 8])
def test_a_burst_at_a_full_cache(ranker, users):
    requests = [sample(90 + number % 3 * 5, seed=number % 2) for number in range(8)]
    with served(ranker, cache=3 * ENTRY, budget=10) as client, ThreadPoolExecutor(8) as pool:
        gate, answers = Gate(client.scheduler), []
        for number, inputs in enumerate(requests):
            answers.append(pool.submit(client.infer, inputs, f"user {number % users}"))
            queued(client, number + 1)
        assert 2 * ENTRY < client.metric("nestc_cache_reserved_bytes") <= 3 * ENTRY
        gate.open()
        for answer, inputs in zip(answers, requests, strict=True):
            ranker.check(answer.result(), inputs)
        assert client.metric("nestc_cache_reserved_bytes") == 0


def test_only_a_prefix_that_puts_the_budget_at_risk_is_admitted(ranker):
    for budget, admitted in [(100.0, False), (1e-6, True)]:
        with served(ranker, budget=budget) as client:
            assert client.signal(sample(100), "ann") is admitted
            assert not client.signal(sample(0), "bob")


def test_an_admitted_prefix_is_kept_until_it_is_used(ranker):
    with served(ranker, admit_all=True, cache=2 * ENTRY, lifetime=600) as client:
        verdicts = [client.signal(sample(100, seed=n), f"user {n}") for n in range(3)]
        assert verdicts == [True, True, False]
        assert client.metric("nestc_cache_reserved_bytes") == 2 * ENTRY
        for key in ("user 0", "other", "another"):
            assert client.infer(sample(100, seed=9), key).cache == ("miss", 0)
        assert client.infer(sample(100, seed=0), "user 0").cache == ("hit", 100)
        assert client.signal(sample(100, seed=2), "user 2")
        assert client.infer(sample(100, seed=1), "user 1").cache == ("hit", 100)


def test_a_reservation_ends_with_its_lifetime(ranker):
    with served(ranker, admit_all=True, cache=ENTRY, lifetime=0.05) as client:
        assert client.signal(sample(100), "ann")
        eventually(lambda: client.metric("nestc_cache_reserved_bytes") == 0)
        assert client.signal(sample(100), "bob")


def test_signals_are_refused_when_admitted_work_could_not_be_done_in_time(ranker, monkeypatch):
    with served(ranker, admit_all=True, lifetime=600) as client:
        monkeypatch.setattr(client.scheduler._timings, "extension", lambda *_: 200.0)
        gate = Gate(client.scheduler)
        assert [client.signal(sample(9), f"user {n}") for n in range(3)] == [True, True, False]
        assert client.metric("nestc_signals_total", verdict="no_time") == 1
        gate.open()


@pytest.mark.parametrize("bound", ["requests", "seconds"])
def test_past_its_bound_the_queue_refuses_at_once_and_then_recovers(ranker, monkeypatch, bound):
    with served(ranker, queue=250) as client, ThreadPoolExecutor() as pool:
        if bound == "requests":
            monkeypatch.setattr(backlog, "QUEUE_REQUESTS", 3)
        else:
            monkeypatch.setattr(client.scheduler._timings, "samples", lambda *_: 100.0)
        gate = Gate(client.scheduler)
        waiting = [pool.submit(client.post, as_json(sample(9))) for _ in range(3)]
        queued(client, 3)
        status, answer = client.post(as_json(sample(9)))
        assert status == 503 and "overloaded" in answer["error"]
        assert client.post(None, path="/v2/health/ready")[0] == 200
        gate.open()
        assert [each.result()[0] for each in waiting] == [200] * 3
        ranker.check(client.infer(sample(9)), sample(9))


@pytest.mark.parametrize("slowdown", [0.5, 1, 2, 4])
def test_at_ten_times_its_rate_no_wait_passes_the_limit_however_wrong_the_estimates(slowdown):
    """In simulated time: ten requests arrive for each that is answered, for 20 seconds."""
    estimate, limit = 0.02, 2.0
    took, waiting, queue = estimate * slowdown, backlog.Backlog(limit), deque()
    waits, overdue = [], []
    for tick in range(round(20 / took) * 10):
        now = tick * took / 10
        if tick % 10 == 0 and queue:
            waiting.remove(estimate, now, was_computed=True)
            waits.append(now - queue.popleft())
            while queue and waiting.is_overdue(queue[0], now):
                waiting.remove(estimate, now, was_computed=False)
                overdue.append(queue.popleft())
        with suppress(Refusal):
            waiting.require_room(now)
            waiting.add(estimate, now)
            queue.append(now)
    assert max(waits) < limit + 1.01 * took
    assert 0.2 * limit < max(waits[len(waits) // 2 :]) < 0.35 * limit
    assert len(waits) == round(20 / took) - 1  # the model was never idle
    assert all(arrived < limit / 2 for arrived in overdue)  # before the pace was known


@pytest.mark.parametrize(("sent", "statuses"), [(2, [200, 200]), (4, [200, 503, 503, 503])])
def test_a_long_wait_ends_in_a_refusal_only_under_overload(ranker, monkeypatch, sent, statuses):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(scheduler, "time", clock)
    with served(ranker, queue=250) as client, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(client.scheduler._timings, "samples", lambda *_: 100.0)
        gate, answers = Gate(client.scheduler), []
        for number in range(sent):
            answers.append(pool.submit(client.post, as_json(sample(9))))
            queued(client, min(number + 1, 3))
        eventually(lambda: gate.pieces and (sent < 4 or answers[3].done()))
        clock.monotonic = lambda: 300.0
        gate.open()
        assert [each.result()[0] for each in answers] == statuses
        ranker.check(client.infer(sample(9)), sample(9))


def test_the_cache_keeps_its_bounds_through_any_series_of_calls():
    random, cache, held = np.random.default_rng(0), PrefixCache(100, 60, spills=True), []
    for now in range(3000):
        events = np.full(random.integers(1, 30), random.integers(2))
        history = History(None, {"x": events}, frozenset("x"), {"b": len(events)}, len(events))
        key, action = str(random.integers(12)), random.integers(5)
        if action == 0:
            cache.reserve(key, history, now + 20)
        elif action == 1 and (entry := cache.acquire(key, history, cache.find(key, history))):
            assert np.array_equal(entry.history.values["x"], events)
            entry.pasts = {"b": None}
            held.append(entry)
        elif action == 2 and cache.to_spill:
            cache.note_spilled(cache.to_spill, {"b": None})
        elif held and action == 3:
            cache.release(held.pop(random.integers(len(held))))
        cache.expire(now)
        assert cache.live_bytes == sum(x.history.bytes for x in {*held, *cache.reserved}) <= 60
        assert 0 <= cache.idle_bytes <= 100 - cache.live_bytes
    assert cache.evictions > 50
