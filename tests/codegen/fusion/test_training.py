"""Training on `fused.py` moves every weight as training on `dense.py` does."""

from functools import cache

import pytest
import torch

import nestc_dsl
from nestc_codegen.fusion.regions import fuse
from nestc_runtime.devices import VirtualDevice
from nestc_runtime.fused import tiles
from tests.codegen.fusion.samples import PROGRAM
from tests.support import reference
from tests.support.ranks import build, hostile, on_ranks

ROWS = {"user": 9, "item": 11, "shop": 5}
LISTS = {"history": 11, "actions": 3, "tags": 7}


def batch(seed, samples=10, longest=40):
    """With so few ids, most tokens of a long list are repeats."""
    generator = torch.Generator().manual_seed(seed)

    def ids(rows, count):
        return torch.randint(rows, (count,), generator=generator)

    long, short = ids(longest + 1, samples), ids(min(longest, 5) + 1, samples)
    long[0] = short[-1] = 0
    lengths = {"history": long, "actions": long, "tags": short}
    return {
        **{name: ids(rows, samples) for name, rows in ROWS.items()},
        **{name: (ids(n, int(lengths[name].sum())), lengths[name]) for name, n in LISTS.items()},
        "counts": torch.randn(samples, 3, generator=generator),
        "label": ids(2, samples).float(),
    }


BATCHES = [batch(0), batch(1, longest=0), batch(2, samples=70, longest=1), batch(3, samples=1)]


def train(ranks=1, device=lambda: "cpu", steps=None, **settings):
    shares = reference.shares(BATCHES[:steps], ranks)

    def body(trainer):
        first = trainer.state_dict()
        losses = [float(step.loss) for step in trainer.train(shares[trainer.rank])]
        return first, losses, trainer.state_dict()

    return on_ranks(build(PROGRAM.read_text(), **settings), ranks, body, device=device)[0]


@cache
def unfused(steps):
    first, losses, last = train(steps=steps, fuse="false")
    still = [name for name in first if (first[name] - last[name]).abs().max() < 1e-4]
    assert still == ["shops.weight"]
    return losses, last


def assert_as_unfused(result, steps=None):
    (_, losses, weights), (expected_losses, expected) = result, unfused(steps)
    assert losses == pytest.approx(expected_losses, abs=1e-6)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 1), (2, 3)])
def test_on_the_host(ranks, micro_batches):
    assert_as_unfused(train(ranks, micro_batches=micro_batches))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 7])
def test_with_lists_cut_by_tiles(rows, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_FLOATS", 0)
    monkeypatch.setattr(tiles, "_FEWEST_ROWS", rows)
    assert_as_unfused(train(micro_batches=2))


@pytest.mark.slow
def test_a_kernel_tells_a_lookup_s_sum_from_its_mean():
    text = """
        pipeline both
        input tags : ids(max = 5)
        table topics (rows = 7, dim = 4)
        graph { spread = -(sum(topics[tags]) - mean(topics[tags])) }
        loss mse(spread, 1)
        schedule { fuse = true }
    """
    (formula,) = fuse(nestc_dsl.parse(text)).kernels
    assert formula.forward[0] == "v1 = a - b"


def test_the_same_bits_on_every_run():
    torch.testing.assert_close(train(2), train(2), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_as_a_device_runs_it():
    assert_as_unfused(train(2, hostile(), micro_batches=2))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::nestc_runtime.errors.DeviceWarning")
def test_in_triton():
    pytest.importorskip("triton")
    assert_as_unfused(train(device=VirtualDevice, steps=1, micro_batches=1), steps=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::nestc_runtime.errors.DeviceWarning")
@pytest.mark.parametrize("device", [lambda: "cpu", VirtualDevice], ids=["host", "triton"])
def test_under_autocast_it_differs_by_bfloat16s_rounding(device, monkeypatch):
    """Each weight's change is compared. On the host, chains take several tiles."""
    pytest.importorskip("triton")
    monkeypatch.setattr(tiles, "_TILE_FLOATS", 0)
    monkeypatch.setattr(tiles, "_FEWEST_ROWS", 64)
    first, losses, last = train(device=device, steps=1, micro_batches=1, autocast="true")
    expected_losses, expected = unfused(1)
    assert losses == pytest.approx(expected_losses, rel=2**-7)
    assert losses != pytest.approx(expected_losses, rel=1e-6)
    for name, weight in expected.items():
        assert (last[name] - weight).norm() <= 2**-4 * (first[name] - weight).norm(), name
