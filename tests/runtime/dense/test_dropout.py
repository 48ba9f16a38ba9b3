import pytest
import torch

from nestc_runtime.dense.dropout import Dropout
from nestc_runtime.dense.lists import Lists
from tests.support.micro_batches import placed


def mask(p=0.5, seed=0, name="x", step=0, places=range(400), lengths=None):
    lists = None if lengths is None else Lists(torch.tensor(lengths))
    ones = torch.ones(len(places) if lengths is None else sum(lengths), 256)
    return Dropout(p, seed, name)(ones, placed(list(places), step), lists)


def correlation(a, b):
    return abs(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1])


@pytest.mark.parametrize("p", [1e-12, 0.1, 0.5, 0.9])
def test_drops_its_share_and_scales_the_rest(p):
    found = mask(p)
    assert (found == 0).float().mean() == pytest.approx(p, abs=0.005)
    assert found[found != 0].unique().item() == pytest.approx(1 / (1 - p))


@pytest.mark.parametrize("change", [{"seed": 1}, {"name": "y"}, {"step": 1}])
def test_masks_are_independent(change):
    assert torch.equal(mask(), mask())
    assert correlation(mask(), mask(**change)) < 0.015


@pytest.mark.parametrize("lengths", [None, [20] * 20])
def test_neighbours_are_independent(lengths):
    found = mask(lengths=lengths, places=range(20 if lengths else 400))
    for shift in [(0, 1), (0, 2), (1, 0), (1, 1), (19, 0), (20, 0)]:
        assert correlation(found, found.roll(shift, (0, 1))) < 0.015


def test_no_split_or_order_changes_a_samples_mask():
    assert torch.equal(mask(places=[7, 2, 399]), mask()[[7, 2, 399]])
    whole = mask(places=range(4), lengths=[2, 0, 3, 1]).split([2, 0, 3, 1])
    assert torch.equal(mask(places=[3, 1, 2], lengths=[1, 0, 3]), torch.cat([whole[3], whole[2]]))


def test_it_is_off_in_evaluation():
    x = torch.ones(2, 3)
    assert Dropout(0.5, 0, "x").eval()(x, placed([0, 1])) is x
