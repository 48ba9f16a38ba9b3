"""What a steady step asks of the host when every table is on the device."""

import json
import subprocess
import sys
from functools import partial

import pytest
from numba.core.dispatcher import Dispatcher

from benchmarks.host_cost.rank import CLUSTER, ROOT
from nestc.compiler import compile_program
from nestc.search import settings_for
from nestc.simulator.stages import Stages
from nestc.workload import Workload, dense_size
from nestc_codegen.lower import lower
from nestc_dsl import load
from nestc_runtime.core.indexing.host import HostBackend
from nestc_runtime.core.threads import parallel_for
from nestc_runtime.devices import VirtualDevice
from nestc_runtime.plan import Kind
from tests.support import reference
from tests.support.ranks import build

pytestmark = pytest.mark.slow


def host_kernels_called(monkeypatch, **settings):
    """By a trainer on `virtual`, after its first step."""
    called = set()

    def noting(name, kernel):
        def note(*arguments, **keywords):
            called.add(name)
            return kernel(*arguments, **keywords)

        return note

    package = build(reference.program(), micro_batches=1, **settings)
    with package.Trainer(device=VirtualDevice(0)) as trainer:
        steps = trainer.train(reference.global_batches(3))
        next(steps)
        homes = "nestc_", f"{package.__name__}."
        ours = [x for name, x in sys.modules.items() if name.startswith(homes)]
        for module in ours:
            for name, kernel in vars(module).copy().items():
                is_shared = isinstance(kernel, partial) and kernel.func is parallel_for
                if is_shared or isinstance(kernel, Dispatcher):
                    monkeypatch.setattr(module, name, noting(name, kernel))
        monkeypatch.setattr(HostBackend, "run", noting("an index kernel", HostBackend.run))
        assert len(list(steps)) == 2
    return called


@pytest.mark.parametrize(("store", "calls_some"), [("device", False), ("memory", True)])
def test_host_kernels_are_called_only_for_tables_in_host_memory(store, calls_some, monkeypatch):
    assert bool(host_kernels_called(monkeypatch, store=store)) == calls_some


def test_the_counts_are_within_their_bounds_and_are_the_simulator_s():
    script = "import json, benchmarks.host_cost.__main__ as m; print(json.dumps(m.measure(512, 2)))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    report = json.loads(done.stdout)
    assert report["launches"] <= 150
    assert report["waits"] == 1
    assert 0 < report["longest_loop"] <= 1024

    program = load(
        ROOT / "benchmarks/programs/multihot.nest", {"batch": str(512 * CLUSTER.workers)}
    )
    plan = compile_program(program, None, CLUSTER).plan
    placed = settings_for(program, CLUSTER).placed(program, plan)
    workload = Workload(lower(placed), CLUSTER, 512)
    costs = Stages(plan, workload, dense_size(placed, workload)).costs()
    estimated = Kind.DENSE, Kind.STEP, Kind.YIELD
    simulated = {o.name: x.launches for o, x in costs.items() if o.kind not in estimated}
    assert simulated == {name: report["launches_by_stage"].get(name, 0) for name in simulated}
