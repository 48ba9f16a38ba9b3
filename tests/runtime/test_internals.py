"""The private names of torch and numba still mean what nestc needs, and only one module has any."""

import ast
import re
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nestc_runtime.core import internals

ROOT = Path(__file__).parents[2]
SOURCES = [ROOT / folder for folder in ("nestc", "dsl", "codegen", "runtime")]
PRIVATE = re.compile(r"_(?!_)\w+")
SPELLED_OUT = re.compile(r"\b(torch|numba)(\.\w+)*\._(?!_)|\bnumba\.core\b")
PYTHONS_OWN = {"_asdict", "_exit", "_fields", "_make", "_replace"}
TRITONS = {"_patch_lang_tensor"}  # the virtual device mends its interpreter


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.calls += 1
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("name", sorted(internals.NAMES))
def test_each_name_exists(name):
    assert getattr(internals, name) is not None


def test_the_bases_of_batch_norm_and_dropout():
    assert issubclass(nn.SyncBatchNorm, internals.BatchNormBase)
    assert issubclass(nn.AlphaDropout, internals.DropoutBase)


def test_function_modes_are_listed_and_switched_off():
    with Counting() as mode:
        assert internals.function_modes() == [mode]
        with internals.without_function_modes():
            torch.ones(1)
        with internals.without_innermost_mode():
            torch.ones(1)
        torch.ones(1)
    assert mode.calls == 1


def test_autocast_is_seen():
    with torch.autocast("cpu"):
        assert internals.is_any_autocast_enabled()
    assert not internals.is_any_autocast_enabled()


def test_several_tensors_are_added_in_place():
    totals = [torch.ones(2), torch.zeros(1)]
    internals.foreach_add_(totals, [torch.ones(2), torch.ones(1)])
    assert [total.tolist() for total in totals] == [[2, 2], [1]]


def test_a_kernel_without_reference_counting_cannot_allocate():
    def allocate(counting):
        return numba.njit(lambda n: np.empty(n), **internals.reference_counting(counting))(2)

    assert len(allocate(True)) == 2
    with pytest.raises(numba.TypingError):
        allocate(False)


def private_uses(texts):
    """The private names that these sources use, and that none of them defines."""
    defined, used = PYTHONS_OWN | TRITONS, set()
    for node in (node for text in texts for node in ast.walk(ast.parse(text))):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                defined.add(name)
            case ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.AsyncFunctionDef(name):
                defined.add(name)
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name) | ast.keyword(str(name)) | ast.alias(name):
                used.add(name)
    return {name for name in used - defined if PRIVATE.fullmatch(name)}


def test_the_search_finds_each_kind_of_use():
    text = "from torch import _a\nkernel._b = jit(_c=1)\nself._own = x._d(y._own)"
    assert private_uses([text]) == {"_a", "_b", "_c", "_d"}


def test_no_other_module_uses_a_private_name():
    files = {path for top in SOURCES for kind in ("*.py", "*.jinja") for path in top.rglob(kind)}
    texts = {path: path.read_text("utf-8") for path in files if path.name != "internals.py"}
    advice = "add it to NAMES in core/internals.py, and import it from there"
    assert not [path.name for path, text in texts.items() if SPELLED_OUT.search(text)], advice
    assert not private_uses(text for path, text in texts.items() if path.suffix == ".py"), advice
