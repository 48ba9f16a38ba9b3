"""What the dense pass launches on a device. These are counts on `virtual`, made without a GPU."""

from itertools import islice
from pathlib import Path

import pytest
import torch

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.devices import VirtualDevice
from tests.support.ranks import build
from tests.support.recording import Recorder

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]


def batches(trainer, samples, count):
    return islice(GeneratedData(trainer.spec, Share(samples, 0, 1, 1), seed=0).batches(), count)


def second_dense_pass(text, samples, monkeypatch, **settings):
    """Triton's kernels are not run, so fresh memory is cleared to keep the loss finite."""
    recorder = Recorder(monkeypatch, run_kernels=False)
    recorder.watch_dense_passes(monkeypatch)
    package = build(text, batch=samples, micro_batches=1, lookahead=0, **settings)
    with package.Trainer(device=VirtualDevice()) as trainer:
        for batch in batches(trainer, samples, 2):
            recorder.launches.clear()
            list(trainer.train([batch]))
    return [launch.name for launch in recorder.launches]


@pytest.mark.slow
@pytest.mark.parametrize(("autocast", "most"), [("false", 55), ("true", 75)])
def test_multihot_s_fused_dense_pass_takes_few_launches(autocast, most, monkeypatch):
    text = (ROOT / "benchmarks/programs/multihot.nest").read_text().replace("100_000", "100")
    launches = second_dense_pass(text, 64, monkeypatch, fuse="true", autocast=autocast)
    print(len(launches), launches)
    assert sum(name.startswith("fused_") for name in launches) == 12
    assert len(launches) <= most
