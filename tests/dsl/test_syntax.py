import keyword

import pytest

from nestc_dsl import limits, parse
from nestc_dsl.parsing.tokens import KEYWORDS
from tests.support.nest_text import PRELUDE, node_of, outline, program_with


@pytest.mark.parametrize(
    "text",
    [
        "train { batch = 8; clip_norm = 2 }",
        "train{batch=8,clip_norm=2,}",
        "train\n{\n\n  batch = 8,  # a comment\n  clip_norm = 2;\n}",
        "train { batch = 8 }; train { clip_norm = 2 }\nschedule {}\ngraph {\n}",
        "train { batch = (\n 4 *\n # a comment (\n 2)\n clip_norm = 2 }",
        "train\u00a0{\tbatch = 8\r\nclip_norm = 2\r}",
    ],
)
def test_layout_changes_nothing(text):
    train = program_with(text).train
    assert (train.batch, train.clip_norm) == (8, 2.0)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("100_000", 100_000),
        ("1e-3", 0.001),
        (".5 + 2. + 1E1", 12.5),
        ("1 + 2 * 3 - 4", 3),
        ("8 / 2 / 2", 2),
        ("7 / 2", 3.5),
        ("7 // 2", 3),
        ("2 * -(1 + 2)", -6),
        ("- - 2", 2),
        ("-2 ** 2", -4),
        ("2 ** -1", 0.5),
        ("2 ** 62 + 1", 2**62 + 1),
        ("LATER * 2", 42),
        ("[1, 2.5, 'a#b', true, None,]", (1, 2.5, "a#b", True, None)),
        ("(1, 2)", (1, 2)),
    ],
)
def test_constants_fold(text, value):
    program = program_with(
        f"const N = {text}\nconst LATER = 21\ngraph {{ y = module('a:B', label, out = 1, n = N) }}"
    )
    ((_, folded),) = program.values["y"].options["keywords"]
    assert (folded, type(folded)) == (value, type(value))


@pytest.mark.parametrize(
    "word", sorted({*KEYWORDS, *keyword.kwlist, "relu", "id", "true", "none", "forward", "dynamic"})
)
def test_no_word_is_reserved(word):
    rest = f"loss bce(y, 1)\nmetric {word} = auc(y, y)\noutput {word} = y\npipeline p\n"
    table = f"input {word} : id\ntable {word} (9, 1)\ngraph {{ y = {word}[{word}] }}\n"
    layer = f"input x : float\ngraph {{\n{word} = linear(x, 1)\ny = relu({word})\n}}\n"
    constant = f"const {word} = 7\ninput y : float\ntable t (rows = {word}, dim = 1)\n"
    assert parse(table + rest).values["y"].options == {"table": word}
    assert parse(layer + rest).values["y"].args[0].statement == word
    assert parse(constant + rest).tables[0].rows == 7


def test_a_statement_may_be_named_after_its_operation_or_table():
    values = program_with("graph { items = items[user]; relu = relu(items) }").values
    assert values["relu"].args == (values["items"],)


def test_statements_come_in_any_order():
    lines = [*PRELUDE.splitlines(), "const B = A", "const A = 8", "train { batch = B }"]
    forward, backward = parse("\n".join(lines)), parse("\n".join(reversed(lines)))
    assert outline(forward)[1:] == outline(backward)[1:]
    assert backward.train.batch == 8


def test_a_node_knows_where_it_was_written():
    span = program_with("graph {\n  y = 2 * relu(label)\n}").values["y"].args[1].span
    assert (str(span), span.text) == ("demo.nest:7:11", "relu(label)")


def test_long_chains_need_no_recursion():
    assert node_of(" + ".join(["label"] * 3000)).op == "add"
    assert node_of("-" * 3001 + "label").op == "neg"
    chain = "".join(f"const N{n} = N{n + 1} + 1\n" for n in range(1500))
    assert program_with(chain + "const N1500 = 0\ntrain { batch = N0 }").train.batch == 1500


def test_the_deepest_nesting_allowed_compiles():
    depth = limits.NESTING - 2
    deep = "concat(1 + 2 * -" * depth + "x{1..2}" + ")" * depth
    constant = "(1 + 0 * -1 ** -" * depth + "1" + ")" * depth
    program = program_with(
        f"input x{{1..2}} : float\ngraph {{ y{{1..2}} = {deep} * {constant}; z = {deep} }}"
    )
    assert [node.type.width for node in program.values.values()] == [1, 1, 2]
