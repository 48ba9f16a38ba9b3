import pytest

from tests.support.nest_text import outline, program_with

FIELDS = "input c{1..2} : ids(5)\ninput x{1..2} : float\ntable t{1..2} (9, 4)\n"


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("input z{9..10} : id", "input z9 : id; input z10 : id"),
        ("input z{09..10} : id", "input z09 : id; input z10 : id"),
        ("input z{N - 1..N} : id; const N = 1", "input z0 : id; input z1 : id"),
        (
            "table u{1..2} (R{1..2}, 4); const R1 = 5; const R2 = 6",
            "table u1 (5, 4); table u2 (6, 4)",
        ),
        ("const R{1..N} = 5; const N = 2; table u (R1, R2)", "table u (5, 5)"),
        ("graph { y = relu(concat(label, x{1..2})) }", "graph { y = relu(concat(label, x1, x2)) }"),
        (
            "graph { y = fm(sum(t{1..2}[c{1..2}]) * x{1..2}) }",
            "graph { y = fm(sum(t1[c1]) * x1, sum(t2[c2]) * x2) }",
        ),
        (
            "graph { y = concat(x{1..2} * concat(x{1..2})) }",
            "graph { y = concat(x1 * concat(x1, x2), x2 * concat(x1, x2)) }",
        ),
        (
            "graph { y{1..2} = concat(x{1..2}, label) }",
            "graph { y1 = concat(x1, label); y2 = concat(x2, label) }",
        ),
        (
            "graph { h0 = label; h{1..2} = linear(h{0..1}, 3) }",
            "graph { h0 = label; h1 = linear(h0, 3); h2 = linear(h1, 3) }",
        ),
        ("loss bce(x{1..2}, label)", "loss bce(x1, label); loss bce(x2, label)"),
        (
            "metric m{1..2} = auc(x{1..2}, label); output o{1..2} = x{1..2}",
            "metric m1 = auc(x1, label); metric m2 = auc(x2, label)\n"
            "output o1 = x1; output o2 = x2",
        ),
    ],
)
def test_a_range_means_what_its_long_form_does(short, long):
    assert outline(program_with(FIELDS + short)) == outline(program_with(FIELDS + long))


def test_a_thousand_tables():
    program = program_with(
        "input c{1..1000} : id\ntable t{1..1000} (9, 4)\n"
        "graph { y = concat(t{1..1000}[c{1..1000}]) }"
    )
    lookups = program.values["y"].args
    assert [(n.options["table"], n.args[0].type.ids.input) for n in lookups] == [
        (f"t{n}", f"c{n}") for n in range(1, 1001)
    ]
