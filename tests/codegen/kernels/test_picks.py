"""Sampled softmax on its Triton kernels, under the interpreter, against PyTorch's tiles."""

from dataclasses import replace

import pytest
import torch

from nestc_runtime.dense.lists import Lists
from nestc_runtime.devices.virtual import interpreter
from nestc_runtime.sequences import tiles
from nestc_runtime.sequences.softmax import SampledSoftmax
from tests.codegen.kernels.samples import load, lose_masks
from tests.support.micro_batches import assert_same_with_gradients, placed

pytest.importorskip("triton")

POOL = 5  # so few that many negatives equal their target


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    interpreter.switch_on()
    return load("triton", [], tmp_path_factory.mktemp("picks"), picked_widths=[3, 132])


@pytest.mark.parametrize(
    ("width", "lengths", "options"),
    [
        (3, [3, 0, 2], {"per": "token", "dtype": "fp16"}),
        (132, [1, 2], {"per": "sample"}),
        (3, [0, 0], {"per": "token"}),
    ],
)
def test_the_loss_and_its_gradients(module, width, lengths, options, monkeypatch):
    watch, launch = lose_masks(monkeypatch), module.launch
    monkeypatch.setattr(module, "launch", lambda *given: (watch(given), launch(*given)))
    monkeypatch.setattr(tiles, "ON_CPU", tiles.ON_CPU._replace(floats=40))  # several segments
    torch.manual_seed(0)
    state, table = (torch.randn(rows, width, requires_grad=True) for rows in (sum(lengths), POOL))
    ids = torch.randint(POOL, (len(state),)), torch.arange(POOL)
    layer = SampledSoftmax(0, "loss", negatives=11, temperature=0.2, **options)
    batch, lists = placed(range(len(lengths))), Lists(torch.tensor(lengths))
    found, expected = (
        layer(state, *((table[x], x) for x in ids), replace(batch, picks=picks), lists)
        for picks in (module.PICKS, {})
    )
    assert_same_with_gradients(found, expected, [state, table], rtol=1e-5, atol=1e-5)
