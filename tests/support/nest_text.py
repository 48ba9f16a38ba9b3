"""Small programs for the language's tests."""

from nestc_dsl import parse

PRELUDE = """\
pipeline demo
input user : id; input history : ids(max = 8); input tags : ids(max = 8)
input label : float; input counts : floats(3)
table items (rows = 100, dim = 4)
loss mse(label, label)
"""


def program_with(text, **overrides):
    """A valid program, and then `text`."""
    return parse(PRELUDE + text, "demo.nest", overrides)


def node_of(expression):
    return program_with(f"graph {{ y = {expression} }}").values["y"]


def outline(program):
    """All that a program means, without its spans, in a form that can be compared."""
    places = {node: place for place, node in enumerate(program.nodes)}
    return (
        (program.name, program.inputs, program.tables, program.train, program.schedule),
        [(n.op, [places[a] for a in n.args], n.options, n.type, n.statement) for n in places],
        [(places[loss.node], loss.weight) for loss in program.losses],
        [(named.name, places[named.node]) for named in program.metrics + program.outputs],
    )
