"""The groups whose kernels are tested, and the loading of generated modules. Needs no torch."""

import importlib.util
import sys

from nestc_codegen.kernels import render_kernels, state_of
from nestc_runtime.spec import Call, Group

OPTIONS = {
    "sgd": {},
    "adagrad": {"eps": 1e-3, "initial_accumulator_value": 0.1},
    "adam": {"betas": (0.8, 0.95), "eps": 1e-3},
    "rowwise_adagrad": {"eps": 1e-3},
}


def group(optimizer, dim, **options):
    call = Call(optimizer, {"lr": 0.125, **OPTIONS[optimizer], **options})
    return Group(dim, call, state_of(call, dim), tables=())


def label(group):
    return f"{group.optimizer.name}-{group.dim}"


# Each way a width can meet a tile: narrower, padded, exact, several, and several with a rest.
GROUPS = (
    group("rowwise_adagrad", 1),
    group("adam", 3),
    group("adagrad", 12),
    group("rowwise_adagrad", 12),
    group("rowwise_adagrad", 16),
    group("sgd", 64),
    group("adam", 128),
    group("rowwise_adagrad", 131),
    group("adam", 300),
    group("rowwise_adagrad", 1280),
)


def load(backend, groups, folder):
    """Writes and imports `kernels_host.py` or `kernels_triton.py`."""
    path = folder / f"kernels_{backend}.py"
    path.write_text(render_kernels(groups)[path.name], encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
