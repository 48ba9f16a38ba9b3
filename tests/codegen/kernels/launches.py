"""Finds the launches that the sample groups make, and has them compiled for a device."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import nestc_runtime
from nestc_runtime.model.warm_up import warm_up_attention, warm_up_picks
from nestc_runtime.tables.rows import DTYPES
from tests.codegen.kernels.samples import KERNELS, Arguments, PastCase, load

POINTERS = {torch.int32: "*i32", torch.int64: "*i64"} | {
    dtype: f"*{name}" for name, dtype in DTYPES.items()
}


class Device(NamedTuple):
    """torch knows no npu without torch_npu."""

    type: str
    index: int


class Compiled(NamedTuple):
    name: str
    dim: int
    rows: int
    columns: int
    dtype: str  # of the rows that it reads
    folder: Path

    def file(self, stage):
        return self.folder / f"{self.name}.{stage}"


def compile_all(
    groups,
    folder,
    target,
    python=sys.executable,
    fused=None,
    attention=(),
    precision="fp32",
    picked=(),
):
    device = Device("npu" if target.startswith("Ascend") else "cpu", 0)
    launches = record(groups, folder, fused, attention, precision, picked, device)
    (folder / "launches.json").write_text(json.dumps(launches))
    compile_ahead([python], folder, target)
    return [
        Compiled(
            name, *given[-3:], next(x for x in given[1:] if x not in ("*i32", "*i64"))[1:], folder
        )
        for name, (_, given) in launches.items()
    ]


def compile_ahead(python, folder, target):
    """triton-ascend's environment has no nestc, so it is told where the runtime is."""
    script = Path(__file__).with_name("compile_ahead.py")
    runtime = str(Path(nestc_runtime.__file__).parents[1])
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), runtime]))
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    run = subprocess.run(
        [*python, script, folder, target], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def record(groups, folder, fused, attention, precision, picked, device):
    """Each distinct launch, by name: its kernel and arguments, a tensor standing as its type."""
    module, launches = load("triton", groups, folder, fused, attention, precision, picked), {}

    ascend = device.type == "npu"

    def note(kernel, tile, count, *arguments, variant=(ascend, ascend)):
        plain = [POINTERS[value.dtype] if torch.is_tensor(value) else value for value in arguments]
        sizes = [value for value in plain if isinstance(value, int)]
        name = "-".join(map(str, (kernel.fn.__name__, *sizes, *tile, plain[0][1:])))
        launches[name] = kernel.fn.__name__, [count, *plain, *variant, *tile]

    module.launch = note
    for group, kernels in zip(groups, module.KERNELS, strict=True):
        for kernel in KERNELS:
            getattr(kernels, kernel)(*getattr(Arguments(group, [1], seed=0), kernel)())
    if picked:
        warm_up_picks(module.PICKS, torch.device("cpu"))
    if fused:
        for name, launcher in module.FUSED.items():
            module.FUSED[name] = partial(note, *launcher.args)
        module.warm_up_fused(torch.empty(0), torch.empty(0, dtype=torch.int64))
    if attention:

        def note_attention(kernel, of, across, tiles, *arguments):
            tiles, constants = tiles.int() if ascend else tiles, (of.precision, of.heads, *of.tile)
            note(kernel, constants, 1, tiles, *arguments, variant=())

        module.launch_attention = note_attention
        kernels = module.ATTENTION if precision == "fp32" else module.training_attention(device)
        warm_up_attention(kernels, torch.device("cpu"))
        for shape in attention:
            if shape.cached:
                PastCase(shape, filled=2, tokens=1).extend(module.ATTENTION)
    return launches
