import inspect

import pytest

from nestc_dsl.program import Call, Schedule
from tests.support.nest_text import program_with


def test_a_constant_may_be_none():
    text = """
        const G = none
        train { clip_norm = G, lr_schedule = G }
        graph { y = clamp(label, G, 1) }
        loss sampled_softmax(items[user], items, user, group = G)
    """
    program = program_with(text)
    assert (program.train.clip_norm, program.train.lr_schedule) == (None, None)
    assert (program.values["y"].options["min"], program.sample_group) == (None, 1)
    assert (
        program_with(text.replace(", lr_schedule = G", "").replace("G, 1", "0"), G="4").sample_group
        == 4
    )


def test_defaults():
    program = program_with("")
    train, (table,) = program.train, program.tables
    assert (train.batch, train.clip_norm, train.lr_schedule) == (1024, None, None)
    assert train.sparse == table.optimizer == Call("rowwise_adagrad", {"lr": 0.01, "eps": 1e-8})
    assert (train.dense.name, train.dense.options["lr"]) == ("adam", 0.001)
    assert table.init == Call("normal", {"mean": 0.0, "std": 0.01})
    assert program.schedule == Schedule(None, None, None, 0)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_dense_optimizers_have_the_keywords_order_and_defaults_of_torch(name):
    import torch

    options = program_with(f"train {{ dense = {name.lower()} }}").train.dense.options
    parameters = list(inspect.signature(getattr(torch.optim, name)).parameters.values())
    assert list(options.items()) == [(p.name, p.default) for p in parameters[1 : len(options) + 1]]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("sgd(0.1, momentum = 0, weight_decay = 0)", {"lr": 0.1}),
        ("adagrad(lr = 1)", {"lr": 1.0, "eps": 1e-10, "initial_accumulator_value": 0.0}),
        ("adam(betas = (0.5, 0.6))", {"lr": 0.001, "betas": (0.5, 0.6), "eps": 1e-8}),
    ],
)
def test_a_table_may_have_its_own_optimizer(text, options):
    shared, own = program_with(f"table t (9, 2, optimizer = {text})").tables
    assert (shared.optimizer.name, own.optimizer.options) == ("rowwise_adagrad", options)


@pytest.mark.parametrize(
    ("text", "init"),
    [
        ("zeros", Call("constant", {"value": 0.0})),
        ("zeros()", Call("constant", {"value": 0.0})),
        ("constant(-2)", Call("constant", {"value": -2.0})),
        ("uniform(-1, high = 1)", Call("uniform", {"low": -1.0, "high": 1.0})),
        ("normal(std = 1)", Call("normal", {"mean": 0.0, "std": 1.0})),
    ],
)
def test_initializers(text, init):
    assert program_with(f"table t (9, 2, init = {text})").tables[1].init == init


def test_learning_rate_schedules():
    def schedule(text):
        return program_with(f"train {{ lr_schedule = {text} }}").train.lr_schedule

    assert schedule("warmup(10)") == Call("warmup", {"steps": 10})
    assert schedule("cosine(1e3, 10)") == Call("cosine", {"steps": 1000, "warmup": 10, "floor": 0})
    assert schedule("none") is None


def test_inputs():
    text = "input a : ids(max = 1e2, hash = 7); input b : floats(2, missing = -1)"
    *_, a, b = program_with(text).inputs
    assert (a.kind, a.size, type(a.size), a.missing, a.hash) == ("ids", 100, int, None, 7)
    assert (b.kind, b.size, b.missing, b.hash) == ("floats", 2, -1.0, None)


def test_schedule():
    text = "schedule { lookahead = 0; micro_batches = 3; cluster = keys; staleness = 1 }"
    assert program_with(f"const keys = 1\n{text}").schedule == Schedule(0, 3, "keys", 1)
    assert program_with("schedule { cluster = none }").schedule.cluster == "none"


def test_a_table_takes_the_schedules_sharding_unless_it_has_its_own():
    program = program_with(
        "table t (9, 2, shard = rows, send = auto)\n"
        "table u (9, 2)\n"
        "schedule { early_rows = false; groups = 2; shard = table; send = sums }"
    )
    assert program.schedule == Schedule(early_rows=False, groups=2, shard="table", send="sums")
    ways = {table.name: (table.shard, table.send) for table in program.tables}
    assert (ways["t"], ways["u"]) == (("rows", None), ("table", "sums"))


def test_overrides_replace_constants_before_they_are_used():
    program = program_with("const N = 1; const D = N * 2; table t{1..N} (9, D)", N="3")
    assert [(t.name, t.dim) for t in program.tables[1:]] == [("t1", 6), ("t2", 6), ("t3", 6)]


def test_overrides_replace_add_and_undo_settings():
    program = program_with(
        "const B = 4; train { batch = 1; clip_norm = 1 }; schedule { micro_batches = 2 }",
        batch="2 * B",
        sparse="sgd(lr=0.1)",
        clip_norm="none",
        micro_batches="auto",
        lookahead=" 3 ",
    )
    assert (program.train.batch, program.train.clip_norm) == (8, None)
    assert program.tables[0].optimizer == Call("sgd", {"lr": 0.1})
    assert program.schedule == Schedule(lookahead=3)


def test_a_constant_hides_a_setting_unless_the_block_is_named():
    text = "const batch = 1; train { batch = batch * 2 }"
    assert program_with(text, batch="4").train.batch == 8
    assert program_with(text, **{"train.batch": "4"}).train.batch == 4


def test_options_that_say_how_an_input_is_read():
    program = program_with(
        """
        input a : ids(max = 3, column = "用户:token", separator = "\\x1d", padding = -1)
        input b : floats(2, column = 3, separator = "^")
        input c : float(positive = ["yes", ">50K"])
        """
    )
    a, b, c = (next(each for each in program.inputs if each.name == name) for name in "abc")
    assert (a.column, a.separator, a.padding) == ("用户:token", "\x1d", -1)
    assert (b.column, b.separator, c.column, c.positive) == (3, "^", None, ("yes", ">50K"))
