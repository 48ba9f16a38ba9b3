"""Each operation has one record in the language and one in the generator, and no other home."""

import ast
from pathlib import Path

from nestc_codegen.operations import LOWERINGS
from nestc_dsl.operations import OPERATIONS
from nestc_runtime.batches.derived import DERIVATIONS

ROOT = Path(__file__).parents[2]


def test_every_operation_of_the_language_has_a_lowering():
    making_ids = {name for name, operation in OPERATIONS.items() if operation.id_count}
    assert set(LOWERINGS) == set(OPERATIONS) - making_ids
    assert set(DERIVATIONS) == making_ids


def test_records_agree():
    for name, lowering in LOWERINGS.items():
        operation = OPERATIONS[name]
        assert lowering.layer or not (operation.has_parameters or operation.is_random), name
        assert (lowering.fusion == "pool") == bool(operation.pooling), name


def test_no_pass_matches_an_operation_by_name():
    """The checker's own nodes, such as inputs and lookups, are the graph's structure."""
    named = {name for name, operation in OPERATIONS.items() if operation.role != "implicit"}
    matches = [
        f"{path.name}:{test.lineno}"
        for folder in ("dsl", "codegen", "nestc")
        for path in (ROOT / folder).rglob("*.py")
        for test in ast.walk(ast.parse(path.read_text()))
        if isinstance(test, ast.Compare) and ast.unparse(test.left).endswith((".op", "tion.name"))
        if any(isinstance(x, ast.Constant) and x.value in named for x in ast.walk(test))
    ]
    assert not matches
