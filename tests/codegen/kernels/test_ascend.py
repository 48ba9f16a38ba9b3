"""The Triton kernels as triton-ascend lowers them, and the limits that lowering does not check."""

import json
import math
import os
import re
import shutil
from types import SimpleNamespace

import pytest

from tests.codegen.fusion.samples import FUSED
from tests.codegen.kernels.launches import Device, compile_ahead, compile_all
from tests.codegen.kernels.samples import ATTENTION, CACHED, GROUPS, group, load

ON_CHIP = 96 * 1024
BYTES = {"i1": 1, "i16": 2, "f16": 2, "bf16": 2, "i32": 4, "f32": 4, "i64": 8}
TENSOR = re.compile(r"(?:tensor|memref)<((?:\d+x)+)(\w+)>")
VIEW = re.compile(r"tensor\.(insert|extract)|memref\.(subview|reinterpret_cast)")
# Runs a script, in which the first attempt to lower a kernel dies of a signal.
CRASHING_ONCE = """
import runpy, subprocess, sys
run = subprocess.run
def crash(command, **options):
    if "triton-adapter-opt" in str(command):
        subprocess.run, command = run, ["sh", "-c", "kill -SEGV $$"]
    return run(command, **options)
subprocess.run = crash
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
assert subprocess.run is run, "nothing crashed"
"""


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    if not (python := os.environ.get("NESTC_TEST_ASCEND_PYTHON")):
        pytest.skip("triton-ascend needs an environment of its own: run .ci/other-tritons")
    groups = (*GROUPS, group("rowwise_adagrad", 1), group("adam", 128), group("adam", 1280))
    folder = tmp_path_factory.mktemp("ascend")
    return compile_all(groups, folder, "Ascend910B3", python, FUSED, CACHED + ATTENTION[6:])


@pytest.fixture(scope="module")
def kernels(exact, tmp_path_factory):
    python, folder = os.environ["NESTC_TEST_ASCEND_PYTHON"], tmp_path_factory.mktemp("bf16")
    return exact + compile_all([], folder, "Ascend910B3", python, None, ATTENTION, "bf16", [12])


def lines(kernel, stage):
    return [line.split(" loc(")[0] for line in kernel.file(stage).read_text().splitlines()]


def tensors(line):
    return [([int(n) for n in shape[:-1].split("x")], kind) for shape, kind in TENSOR.findall(line)]


def size_on_chip(shape, kind):
    """The last axis is padded to 32 bytes."""
    return math.prod(shape[:-1]) * 32 * math.ceil(shape[-1] * BYTES[kind] / 32)


def lifetime(code, born):
    """From a value's line to its last use, or to the end of the loop which holds that use."""
    name = re.compile(re.match(r"\s*(%\w+)", code[born])[1] + r"\b")
    depths = [len(line) - len(line.lstrip()) for line in code]
    scope_end = next(at for at in range(born, len(code)) if depths[at] < depths[born])
    last_use = max(at for at in range(born, scope_end) if name.search(code[at]))
    end = next(at for at in range(last_use, len(code)) if depths[at] <= depths[born])
    return range(born, end + 1)


def bytes_on_chip(code):
    """The most that is alive at once, if no result may overwrite an operand."""
    alive = [0] * len(code)
    for born, line in enumerate(code):
        if re.match(r"\s*%\S+ = ", line) and tensors(line) and not VIEW.search(line):
            for at in lifetime(code, born):
                alive[at] += size_on_chip(*tensors(line)[-1])
    return max(alive)


def test_every_kernel_lowers(kernels):
    for kernel in kernels:
        code = "\n".join(lines(kernel, "ttadapter"))
        assert "materialize_in_destination" in code, kernel.name
        assert not re.search(r"\btt\.(?:load|store)", code), kernel.name


def test_a_kernel_lowers_to_the_same_code_after_a_crash(exact, tmp_path):
    kernel = exact[0]
    launch = json.loads((kernel.folder / "launches.json").read_text())[kernel.name]
    (tmp_path / "launches.json").write_text(json.dumps({kernel.name: launch}))
    shutil.copy(kernel.folder / "kernels_triton.py", tmp_path)
    python = [os.environ["NESTC_TEST_ASCEND_PYTHON"], "-c", CRASHING_ONCE]
    compile_ahead(python, tmp_path, "Ascend910B3")
    assert lines(kernel._replace(folder=tmp_path), "ttadapter") == lines(kernel, "ttadapter")


def test_tiles_fit_on_the_chip(kernels):
    for kernel in kernels:
        one_tile = 4 * kernel.rows * kernel.columns
        assert one_tile <= bytes_on_chip(lines(kernel, "ttadapter")) <= ON_CHIP, kernel.name


def test_last_axes_are_multiples_of_32_bytes(kernels):
    """An axis of 1 is a broadcast."""
    for kernel in kernels:
        for shape, kind in tensors("".join(lines(kernel, "ttir"))):
            if kind != "i1" and shape[-1] > 1:
                assert shape[-1] * BYTES[kind] % 32 == 0, kernel.name


@pytest.mark.parametrize(
    "unsupported",
    [
        r"\b(?:\d+x)*(?:f64|ui64)\b",
        r"arith\.select.*i64",
        r"arith\.(?:rem|div)[su]i.*i64",
        "atomic",
    ],
    ids=["wide types", "int64 where", "int64 remainder", "atomics"],
)
def test_nothing_unsupported_is_used(kernels, unsupported):
    for kernel in kernels:
        assert not [line for line in lines(kernel, "ttir") if re.search(unsupported, line)]


def definitions(kernel):
    """Each value's operation and operands. A name is used again once its scope has ended."""
    known = {}
    for line in lines(kernel, "ttir"):
        if found := re.match(r"\s*(%\w+) = ([\w.]+)(?: (\w+),)?(.*)", line):
            operation = " ".join(filter(None, found.group(2, 3)))
            known[found[1]] = operation, [known.get(x) for x in re.findall(r"%\w+", found[4])]
        yield line, known


def is_range_of_lanes(mask):
    """What every release keeps whole: lanes compared with a number by `<` or `>=`."""
    operation, operands = mask
    if operation in ("arith.andi", "tt.broadcast", "tt.expand_dims"):
        return all(map(is_range_of_lanes, operands))
    if operation in ("arith.cmpi slt", "arith.cmpi sge"):
        return is_lanes(operands[0]) and is_number(operands[1])
    return False


def is_number(value):
    return value[0] in ("tt.splat", "arith.constant")


def is_lanes(value):
    operation, operands = value
    if operation == "arith.addi":
        return any(map(is_lanes, operands)) and any(map(is_number, operands))
    return operation == "tt.make_range"


def test_every_store_is_masked_by_a_range_of_lanes(kernels):
    """Releases after 3.2.0 turn any other mask into a load, a select and a whole store. A lane
    that repeats another's row would then put the old values back.
    """
    masks = 0
    for kernel in kernels:
        for line, known in definitions(kernel):
            if found := re.match(r"\s*tt.store %\S+, %\S+, (%\w+)", line):
                assert is_range_of_lanes(known[found[1]]), (kernel.name, line)
                masks += 1
    assert masks >= len(kernels)


def test_offsets_that_fit_take_no_64_bit_vector_arithmetic(kernels):
    """It would run one lane at a time. Indices are loaded in 64 bits, and times subtracted so."""
    for kernel in kernels:
        wide = re.findall(
            r"arith\.(\w+) .*: tensor<\S*xi64>$", "\n".join(lines(kernel, "ttir")), re.M
        )
        assert set(wide) <= ({"subi"} if "timed" in kernel.name else set()), kernel.name


@pytest.mark.parametrize(
    ("device", "backend", "launched"),
    [
        ("npu", "npu", (48, [])),
        ("cuda", "cuda", (65_535, ["maxnreg"])),
        ("cuda", "hip", (65_535, [])),
    ],
)
def test_the_grid_is_bounded(device, backend, launched, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    module, launches = load("triton", GROUPS[:1], tmp_path), []
    driver = SimpleNamespace(
        utils=SimpleNamespace(get_device_properties=lambda index: {"num_vectorcore": 48}),
        get_current_target=lambda: SimpleNamespace(backend=backend),
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))

    class Kernel:
        def __getitem__(self, grid):
            return lambda *arguments, **options: launches.append((*grid, list(options)))

    tensor = SimpleNamespace(device=Device(device, 0))
    module.launch(Kernel(), module.KERNELS[0].tile, 0, tensor)
    module.launch(Kernel(), module.KERNELS[0].tile, 10**9, tensor)
    assert launches == [launched]
