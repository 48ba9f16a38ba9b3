"""The package `nestc` exports what docs/api.md lists, and that page names every error."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nestc
from nestc_runtime import errors

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
NAMED = set(re.findall(r"`(\w+)[`(]", PAGE))


@pytest.mark.parametrize("name", nestc.__all__)
def test_a_name_is_documented_and_known_to_type_checkers(name):
    stub = {}
    exec((ROOT / "nestc" / "__init__.pyi").read_text(), stub)
    assert name in NAMED
    assert stub[name] is getattr(nestc, name)


def test_every_error_of_the_runtime_is_exported():
    own = (x for x in vars(errors).values() if isinstance(x, type) and issubclass(x, Exception))
    classes = {each.__name__ for each in own}
    assert classes <= set(nestc.__all__)


def test_the_page_names_every_kind_of_nest_error():
    bases = {
        node.name: {ast.unparse(base) for base in node.bases}
        for folder in ("nestc", "dsl", "codegen", "runtime")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef)
    }
    kinds = {"NestError", "NestWarning"}
    while more := {name for name in bases.keys() - kinds if bases[name] & kinds}:
        kinds |= more
    assert "SlotError" in kinds
    assert kinds <= NAMED


def test_only_the_names_that_need_torch_import_it():
    code = "import nestc, sys; nestc.parse, nestc.Input, nestc.NestError; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not hasattr(nestc, "Tariner")
