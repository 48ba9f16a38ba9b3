"""The planner's choices. That none changes the result is in tests/runtime/test_parity.py."""

from dataclasses import replace

import pytest

from nestc.cluster import Cluster
from nestc.scheduler.sharding import Way
from nestc.search import settings_for
from nestc_dsl import parse

UNPOOLED = "sum(relu({}))"


def settings(rows, tables=1, length=1, use="sum({})", options="", cluster=None, **overrides):
    every = f"{{1..{tables}}}"
    text = f"""pipeline planned
    input c{every} : ids(max = {length})
    input label : float
    table t{every} (rows = {rows}, dim = 64{options})
    graph {{ logit = linear(concat({use.format(f"t{every}[c{every}]")}), 1) }}
    loss bce(logit, label)
    train {{ batch = 8192 }}"""
    return settings_for(parse(text, overrides=overrides), cluster or Cluster())


def choice(*arguments, **options):
    return settings(*arguments, **options).sharding["t1"]


@pytest.mark.parametrize(
    ("case", "way"),
    [
        ({"rows": 3, "tables": 16, "cluster": Cluster(workers=1024)}, ("replicated", "rows")),
        ({"rows": 10**6, "tables": 16, "length": 50}, ("table", "sums")),
        ({"rows": 10**9, "length": 200}, ("rows", "sums")),
        ({"rows": 10**9}, ("rows", "rows")),
        ({"rows": 10**9, "length": 200, "use": UNPOOLED}, ("rows", "rows")),
    ],
    ids=[
        "fewer rows than workers",
        "many, pooled",
        "huge, pooled",
        "huge, one id",
        "huge, unpooled",
    ],
)
def test_each_kind_of_table_gets_its_way(case, way):
    assert choice(**case).way == way


def test_a_table_s_own_setting_beats_the_schedule_s_and_both_beat_the_planner():
    assert choice(100, 16, 20, shard="table", send="sums").way == Way("table", "sums")
    own = choice(100, 16, 20, options=", shard = rows", shard="table")
    assert own.way.shard == "rows" and "the program sets `shard`" in own.reason


def test_a_table_lies_whole_only_where_there_is_room():
    cramped = choice(10**6, 16, 50, cluster=replace(Cluster(), host_memory_gb=4))
    assert cramped.way.shard == "rows" and "too large" in cramped.reason


def test_the_room_that_a_table_needs_is_that_of_its_stored_rows():
    def fits_whole(options):
        cluster = replace(Cluster(), host_memory_gb=8)  # so a table may take 200 MB
        return "too large" not in choice(10**6, 16, 50, options=options, cluster=cluster).reason

    assert fits_whole(", dtype = bf16, optimizer = sgd(lr = 1)")
    assert not fits_whole(", optimizer = sgd(lr = 1)")
    assert not fits_whole(", dtype = bf16, optimizer = adagrad(lr = 1)")


def test_tables_that_differ_each_get_their_own_way():
    text = """pipeline mixed
    input long : ids(max = 500)
    input many{1..40} : ids(max = 30)
    input label : float
    table pooled (rows = 1_000_000_000, dim = 64)
    table small (rows = 2_000, dim = 256)
    graph { logit = linear(concat(sum(pooled[long]), sum(small[many{1..40}])), 1) }
    loss bce(logit, label)
    train { batch = 8192 }"""
    sharding = settings_for(parse(text), Cluster(inter_host_gb_s=0.1)).sharding
    assert sharding["pooled"].way == Way("rows", "sums")
    assert sharding["small"].way.send == "rows"
