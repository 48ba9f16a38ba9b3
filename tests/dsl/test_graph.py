import pytest

from nestc_dsl.operations import OPERATIONS
from nestc_dsl.program import Ids, Index, Number, Vector
from tests.support.nest_text import node_of, program_with

HISTORY = Ids("history")
TYPES = {
    "label": Vector(1),
    "counts * label - 1": Vector(3),
    "-(1 / counts + counts)": Vector(3),
    "items[user]": Vector(4),
    "items[history] * label": Vector(4, HISTORY),
    "items[last(history)]": Vector(4),
    "drop_last(drop_first(history))": Index(Ids("history", 1, 1), Ids("history", 1, 1)),
    "last(drop_last(history))": Index(Ids("history", drop_last=1, last=True)),
    "drop_first(items[drop_last(history)])": Vector(4, Ids("history", 1, 1)),
    "drop_last(items[history])": Vector(4, Ids("history", drop_last=1)),
    "concat(sum(items[history]), mean(items[tags]), last(items[tags]))": Vector(12),
    "concat(counts, items[history])": Vector(7, HISTORY),
    "dot(items[user], items[history])": Vector(1, HISTORY),
    "dot_interaction(counts, counts, counts, counts)": Vector(6),
    "fm(counts, counts, counts)": Vector(1),
    "relu(sigmoid(tanh(gelu(silu(log1p(dropout(counts)))))))": Vector(3),
    "exp(log(sqrt(abs(softplus(normalize(stop_gradient(clamp(counts, max = 1))))))))": Vector(3),
    "(counts < 1) + (counts <= label) * (1 > label) - (label + 1 >= 2 * label)": Vector(3),
    "user == 3": Vector(1),
    "user != history": Vector(1, HISTORY),
    "where(label, 1, 0.5)": Vector(1),
    "where(1, items[history], label)": Vector(4, HISTORY),
    "softmax(slice(counts, 1, 3))": Vector(2),
    "max(softmax(items[history], over = tokens))": Vector(4),
    "length(history) + length(items[tags])": Vector(1),
    "items[bucketize(label, [0, 1.5])]": Vector(4),
    "items[hash_cross(user, drop_last(history), n = 100)]": Vector(4, Ids("history", drop_last=1)),
    "layer_norm(items[history])": Vector(4, HISTORY),
    "batch_norm(counts, 4)": Vector(3),
    "linear(items[history], 14 / 2)": Vector(7, HISTORY),
    "mlp(counts, [8, 2])": Vector(2),
    "cross(counts, layers = 2)": Vector(3),
    "hstu(items[history], layers = 2, heads = 2)": Vector(4, HISTORY),
    "fuxi(items[history], times = tags)": Vector(4, HISTORY),
    "transformer(items[drop_last(history)], hidden = 9)": Vector(4, Ids("history", drop_last=1)),
    "module('a:B', items[history], counts, out = 5)": Vector(5),
    "module('a:B', counts, items[history], out = 5, per = token)": Vector(5, HISTORY),
}


@pytest.mark.parametrize("expression", TYPES)
def test_types(expression):
    assert node_of(expression).type == TYPES[expression]


def test_those_types_cover_every_operation():
    nodes = (node for text in TYPES for node in program_with(f"graph {{ y = {text} }}").nodes)
    used = {node.options.get("derivation", node.op) for node in nodes}
    assert {name for name, op in OPERATIONS.items() if op.role in ("function", "operator")} <= used


def test_a_constant_like_goes_to_a_module_s_constructor():
    node = program_with(
        "const K = 3\ngraph { y = module('a:B', label, out = 1, like = K) }"
    ).values["y"]
    assert (node.like, node.options["keywords"]) == (None, (("like", 3),))


def test_like_leads_to_the_statement_that_owns_the_parameters():
    text = "graph { a = mlp(counts, [4, 3]); b = relu(mlp(a, like = a)); c = mlp(b, like = b) }"
    values = program_with(text).values
    assert (values["c"].like, values["c"].type) == (values["a"], Vector(3))


def test_a_loss_may_have_a_name():
    losses = program_with("loss loss = mse(label, 1)\nloss t{1..2} = average(label)").losses
    assert [loss.name for loss in losses] == [None, "loss", "t1", "t2"]


def test_an_id_compares_with_a_whole_number_that_no_float_holds():
    assert node_of(f"user == {2**60 + 1}").args[1].type.value == 2**60 + 1


def test_arithmetic_keeps_its_order_and_folds_only_constants():
    outer = node_of("2 * 3 - label - 1")
    inner, one = outer.args
    assert (outer.op, inner.op, one.type) == ("sub", "sub", Number(1))
    assert [arg.type for arg in inner.args] == [Number(6), Vector(1)]


def test_a_graph_statement_may_be_a_constant():
    values = program_with("graph { n = 2 * 3; sizes = [n, 2]; y = mlp(counts, sizes) * n }").values
    assert list(values) == ["y"]
    assert values["y"].args[0].options == {"widths": (6, 2)}


def test_options_go_by_position_or_keyword():
    for call in (
        "dropout(counts, 0.1)",
        "dropout(counts, p = 0.1)",
        "dropout(p = 0.1, x = counts)",
    ):
        assert node_of(call).options == {"p": 0.1}


def test_a_sample_is_broadcast_over_tokens_by_a_node():
    spread, tokens = node_of("concat(counts, items[history])").args
    assert (spread.op, spread.type, tokens.op) == ("broadcast", Vector(3, HISTORY), "lookup")


def test_a_module_gets_its_arguments_as_they_are():
    text = "y = module('a.b:C', counts, items[tags], items[history], out = 2, lambda = 1, a = 'z')"
    program = program_with(f"graph {{ {text}; z = module('a.b:C', y, out = 1) }}")
    node = program.values["y"]
    assert [arg.type.tokens for arg in node.args] == [None, Ids("tags"), HISTORY]
    assert (node.aligned, node.options["keywords"]) == ((), (("lambda", 1), ("a", "z")))
    assert program.modules == ("a.b:C",)


def test_only_lists_of_different_inputs_are_checked_at_run_time():
    assert node_of("items[drop_last(history)] * items[drop_first(history)]").aligned == ()
    pair = (HISTORY, Ids("tags", drop_first=1))
    assert node_of("items[history] * items[drop_first(tags)]").aligned == (pair,)


def test_the_same_rows_are_looked_up_once():
    program = program_with("graph { past = history; y = items[past] + items[history] }")
    assert [node.op for node in program.nodes].count("lookup") == 1


def test_losses():
    _, per_token, filled = program_with(
        "loss cross_entropy(items[drop_last(history)], drop_first(history), weight = 0.5)\n"
        "loss bce(counts, 1)"
    ).losses
    assert (per_token.weight, per_token.node.type.tokens) == (0.5, Ids("history", drop_last=1))
    assert per_token.node.args[1].type.ids == Ids("history", drop_first=1)
    target = filled.node.args[1]
    assert (target.op, target.options, target.type) == ("full_like", {"value": 1.0}, Vector(3))


def test_the_sample_group_holds_every_group_whole():
    assert program_with("").sample_group == 1
    text = "a = batch_norm(counts, group = 4); b = batch_norm(a, 6)"
    module = "c = module('a:B', b, out = 1, group = 5)"
    assert program_with(f"graph {{ {text}; {module} }}").sample_group == 12


def test_an_output_needs_only_what_it_is_computed_from():
    program = program_with("graph { a = items[user]; unused = relu(counts) }\noutput y = tanh(a)")
    needed = program.needed_by([program.outputs[0].node])
    assert [node.op for node in needed] == ["ids", "lookup", "tanh"]
