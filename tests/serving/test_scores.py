"""However a request is answered, its scores are `predict`'s."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.marks import slow_after
from tests.support.rankers import ITEMS, KINDS, LONGEST, batch_of, sample
from tests.support.servers import Gate, eventually, served

BLOCKS = [(kind, timed) for timed in (True, False) for kind in KINDS]


@pytest.mark.parametrize(("kind", "timed"), slow_after(3, BLOCKS))
def test_a_miss_a_hit_and_an_extension_in_json_and_binary(ranker_of, kind, timed):
    ranker = ranker_of(kind, timed)
    with served(ranker, admit_all=True, budget=1e-3) as client:  # so a prefix takes several slices
        for binary in (True, False):

            def ask(events, key, binary=binary):
                inputs = sample(events, timed=timed)
                return ranker.check(client.infer(inputs, key and f"{key}{binary}", binary), inputs)

            assert ask(200, None).cache == ask(200, "ann").cache == ("miss", 0)
            assert ask(200, "ann").cache == ask(203, "ann").cache == ("hit", 200)
            assert ask(LONGEST, "ann").cache == ("hit", 203)
            assert client.signal(sample(150, timed=timed), f"bob{binary}", binary)
            assert ask(150, "bob").cache == ("hit", 150)
            assert ask(0, "new").cache == ("miss", 0)
            assert ask(1, "new").cache == ("hit", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "timed"), [("hstu", False), ("fuxi", True), ("transformer", False)]
)
def test_a_used_prefix_spills_and_is_reloaded_once(ranker_of, kind, timed):
    ranker = ranker_of(kind, timed, longest=24)
    short, longer = sample(18, timed=timed), sample(21, timed=timed)
    with served(ranker, device="virtual", admit_all=True, queue=600, lifetime=600) as client:

        def ask(inputs, spills, binary=True):
            answer = ranker.check(client.infer(inputs, "ann", binary), inputs)
            eventually(lambda: client.metric("nestc_spills_total") == spills)
            return answer.cache

        assert ask(short, 1) == ("miss", 0)
        assert ask(short, 2, binary=False) == ("reload", 18)
        assert ask(longer, 3) == ("reload", 18)
        assert client.signal(longer, "ann")
        eventually(lambda: client.metric("nestc_reloads_total") == 3)
        assert ask(longer, 4) == ("hit", 21)

        gate = Gate(client.scheduler)
        with ThreadPoolExecutor(3) as pool:
            burst = [pool.submit(client.infer, longer, "ann") for _ in range(3)]
            eventually(lambda: client.metric("nestc_queue_requests") == 3)
            gate.open()
        assert {ranker.check(each.result(), longer).cache for each in burst} == {("reload", 21)}
        assert client.metric("nestc_reloads_total") == 4
        assert client.metric("nestc_prefix_tokens_total") == 21


@pytest.mark.slow
def test_a_prefix_over_derived_ids_is_extended(ranker_of):
    tokens = "items[hash_cross(history, actions, n = 50)] + kinds[bucketize(history, [20])]"
    ranker = ranker_of(tokens=tokens, longest=24)
    with served(ranker, admit_all=True) as client:
        assert client.signal(sample(15), "ann")
        assert ranker.check(client.infer(sample(18), "ann"), sample(18)).cache == ("hit", 15)


def test_without_a_cache_every_request_is_inferred_in_full(ranker):
    with served(ranker, cache=0, admit_all=True) as client:
        assert not client.signal(sample(40), "ann")
        for _ in range(2):
            assert ranker.check(client.infer(sample(40), "ann"), sample(40)).cache == ("off", 0)


@pytest.mark.parametrize("keys", [False, True])
def test_requests_that_wait_together_share_a_pass_and_keep_their_scores(ranker, keys):
    shapes = [(3, 1), (LONGEST, 12), (0, 4), (90, 0), (17, 5)]
    requests = [sample(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    with served(ranker, budget=10) as client, ThreadPoolExecutor(6) as pool:

        def ask(number):
            return client.infer(requests[number], f"user {number}" if keys else None)

        list(map(ask, range(5)))
        gate = Gate(client.scheduler)
        pool.submit(client.infer, sample(1))
        eventually(lambda: gate.pieces)
        answers = [pool.submit(ask, number) for number in range(5)]
        eventually(lambda: client.metric("nestc_queue_requests") == 6)
        gate.open()
        for answer, inputs in zip(answers, requests, strict=True):
            ranker.check(answer.result(), inputs)
    assert [(name, len(batch)) for name, batch, *_ in gate.pieces[1:]] == [
        ("rank" if keys else "predict", 5)
    ]


def test_a_score_does_not_depend_on_the_other_candidates(ranker):
    inputs = sample(60, 9)
    with served(ranker) as client:
        for key in (None, "ann"):
            together = client.infer(inputs, key).outputs["click"]
            alone = client.infer(inputs | {"candidates": inputs["candidates"][7:8]}, key)
            np.testing.assert_allclose(alone.outputs["click"], together[7:8], atol=1e-6)
    assert together.std() > 0.01


def test_several_samples_in_one_request(ranker):
    batch = batch_of([sample(7, 2), sample(0, 3, seed=1), sample(30, 0, seed=2)])
    inputs = {name: values.numpy() for name, (values, _) in batch.items()}
    inputs |= {f"{name}.lengths": lengths.numpy() for name, (_, lengths) in batch.items()}
    with served(ranker) as client:
        answer = client.infer(inputs, "ann", outputs=())
    np.testing.assert_allclose(
        answer.outputs["click"], ranker.predict(batch)["click"][0], atol=1e-5
    )
    assert answer.outputs["click.lengths"].tolist() == [2, 3, 0]


def test_a_prefix_is_used_only_for_the_history_and_the_key_that_it_came_from(ranker):
    first = sample(80)
    edited = {**first, "actions": first["actions"] ^ (np.arange(80) == 79)}
    slid = {
        **sample(81),
        "history": sample(81)["history"][1:],
        "actions": sample(81)["actions"][1:],
    }
    with served(ranker) as client:
        for changed in (edited, sample(79), slid, sample(80, seed=1), sample(LONGEST + 1)):
            client.infer(first, "ann")
            assert ranker.check(client.infer(changed, "ann"), changed).cache == ("miss", 0)
        client.infer(first, "ann")
        assert client.infer(first, "bob").cache == client.infer(first, "Ann").cache == ("miss", 0)
        assert client.infer(first, "ann").cache == ("hit", 80)


def test_a_value_repeated_over_the_tokens_must_match_too(ranker_of):
    ranker = ranker_of(tokens="items[history] + kinds[actions] + items[user]")
    with served(ranker) as client:
        for events, user, expected in [(9, 1, "miss"), (12, 1, "hit"), (12, 2, "miss")]:
            inputs = sample(events) | {"user": np.array([user])}
            assert ranker.check(client.infer(inputs, "ann"), inputs).cache[0] == expected


def test_a_history_less_its_last_event_is_extended_in_slices(ranker_of):
    ranker = ranker_of(tokens="items[drop_last(history)] + kinds[actions]")
    with served(ranker, budget=1e-3) as client:
        for events, expected in [(200, ("miss", 0)), (290, ("hit", 199))]:
            inputs = sample(events) | {"actions": sample(events - 1)["actions"]}
            assert ranker.check(client.infer(inputs, "ann"), inputs).cache == expected


def test_a_stride_keeps_the_cache_of_a_full_history_with_a_list_of_floats(ranker_of):
    ranker = ranker_of(tokens="items[history] * actions", longest="20, stride = 8", floats=True)
    expected = {19: ("miss", 0), 20: ("hit", 19), 21: ("miss", 0), 28: ("hit", 13), 29: ("miss", 0)}
    with served(ranker) as client:
        for events, cache in expected.items():
            inputs = sample(events)
            inputs["actions"] = inputs["actions"].astype(np.float32) - 0.25
            assert ranker.check(client.infer(inputs, "ann"), inputs).cache == cache


def test_a_program_that_defeats_the_cache_is_served_in_full(ranker_of):
    ranker = ranker_of(tokens="items[history] + kinds[actions] + mean(items[history])")
    with served(ranker, admit_all=True) as client:
        assert not client.signal(sample(9), "ann")
        for inputs in (sample(9), sample(12)):
            assert ranker.check(client.infer(inputs, "ann"), inputs).cache == ("off", 0)


@pytest.mark.parametrize("seed", slow_after(1, range(3)))
def test_random_edits_to_histories_in_a_small_cache(ranker_of, seed):
    ranker, random = ranker_of(KINDS[seed], True), np.random.default_rng(seed)
    events = {user: random.integers(ITEMS, size=(20, 3)) for user in range(4)}
    edits = [
        lambda rows: rows,
        lambda rows: np.concatenate([rows, random.integers(ITEMS, size=(random.integers(40), 3))]),
        lambda rows: rows[: random.integers(len(rows) + 1)],
        lambda rows: rows[1:],
        lambda rows: (rows + (random.random(rows.shape) < 0.01)) % ITEMS,
        lambda rows: events[random.integers(4)],
    ]
    seen = set()
    with served(ranker, admit_all=True, cache=40_000) as client:
        for _ in range(80):
            user = random.integers(4)
            events[user] = edits[random.choice(6, p=[0.2, 0.4, 0.1, 0.1, 0.1, 0.1])](events[user])
            history, actions, gaps = events[user].T.copy()
            inputs = {"history": history, "actions": actions % 2, "times": gaps.cumsum()}
            inputs |= {"now": np.array([9999]), "candidates": random.integers(ITEMS, size=3)}
            key = f"user {user % 3}"  # two users share one
            if random.random() < 0.4:
                client.signal(inputs, key)
            if random.random() < 0.8:
                seen.add(ranker.check(client.infer(inputs, key), inputs).cache[0])
        assert client.metric("nestc_cache_evictions") > 0
    assert seen == {"hit", "miss"}
