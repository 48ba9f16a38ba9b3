"""A trainer stays bound to its own build, however many others have its pipeline's name."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module

from nestc.compiler import compile_program
from nestc_dsl import parse
from tests.support.ranks import build

TEXT = """
pipeline namesake
const N = 3
input x : id
table t (rows = 10, dim = 4)
graph { y = linear(t[x], N) }
loss mse(y, 0)
"""


def width_of(package):
    with package.Trainer(device="cpu") as trainer:
        return len(trainer.state_dict()["y.bias"])


def test_builds_of_one_name_make_trainers_on_several_threads_at_once():
    widths = [1, 2, 3]
    packages = [build(TEXT, N=width) for width in widths]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(width_of, packages * 2)) == widths * 2
    assert "namesake" not in sys.modules


def test_a_package_imported_by_name_outlives_that_name(tmp_path, monkeypatch):
    packages = []
    for width in (1, 2):
        folder = compile_program(parse(TEXT, overrides={"N": width})).write(tmp_path / str(width))
        monkeypatch.syspath_prepend(folder.parent)
        packages.append(import_module("namesake"))
        assert width_of(packages[-1]) == width
        del sys.modules["namesake"]
    assert [width_of(package) for package in packages] == [1, 2]


def test_builds_of_one_text_share_their_compiled_host_kernels():
    for package in build(TEXT), build(TEXT):
        with package.Trainer(device="cpu") as trainer:
            list(trainer.train([trainer.collate([{"x": 1}, {"x": 2}])]))
    kernels = vars(import_module(".kernels_host", package.__name__)).values()
    stats = [kernel.args[0].stats for kernel in kernels if isinstance(kernel, partial)]
    assert any(each.cache_hits for each in stats)
    assert not any(each.cache_misses for each in stats)
