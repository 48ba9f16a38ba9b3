"""`autocast` and `compile`, on a program with every operation and on a sequence model."""

from itertools import islice
from pathlib import Path

import pytest
import torch

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.devices import VirtualDevice
from tests.support import production, reference
from tests.support.ranks import build

ROOT = Path(__file__).parents[3]


def losses(package, batches=None):
    with package.Trainer(device=VirtualDevice(kernels="host")) as trainer:
        generated = GeneratedData(trainer.spec, Share(8, 0, 1, 1), seed=0).batches()
        return [float(step.loss) for step in trainer.train(batches or islice(generated, 3))]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["tests/codegen/everything.nest", "examples/fuxi.nest", None])
def test_autocast_changes_training_only_by_bfloat16s_rounding(file):
    text = (ROOT / file).read_text() if file else production.MODEL
    exact, rounded = (losses(build(text, batch=8, autocast=on)) for on in ("false", "true"))
    assert rounded == pytest.approx(exact, rel=2**-8)
    assert rounded != pytest.approx(exact, rel=1e-6)


@pytest.mark.slow
def test_a_compiled_graph_trains_alike_and_is_not_compiled_again(monkeypatch):
    """The back end runs the captured graphs as they are: inductor's own takes a minute."""
    graphs, real = [], torch.compile

    def capture(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic, options: real(f, dynamic=dynamic, backend=capture)
    )
    package, batches = build(reference.program(), compile="true"), reference.global_batches(8)
    found, at_first = losses(package, batches[:3]), len(graphs)
    assert found == pytest.approx(losses(build(reference.program()), batches[:3]), abs=1e-6)
    losses(package, batches)
    assert len(graphs) == at_first > 0
