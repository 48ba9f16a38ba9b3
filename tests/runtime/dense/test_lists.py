import pytest
import torch

from nestc_runtime.dense.lists import Lists
from tests.support.micro_batches import assert_same_with_gradients

LENGTHS = [[3, 0, 1, 5], [0, 0, 2, 0], [0, 0], [1], [200, 1]]
PLAIN = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.sum(0) / max(len(rows), 1),
    "last": lambda rows: rows[-1:].sum(0),
}


def random(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(1)).requires_grad_()


@pytest.mark.parametrize("width", [1, 3, 64])
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("name", PLAIN)
def test_pooling_equals_a_loop_over_samples(name, lengths, width):
    values = random(sum(lengths), width)
    found = getattr(Lists(torch.tensor(lengths)), name)(values)
    expected = torch.stack([PLAIN[name](rows) for rows in values.split(lengths)])
    assert_same_with_gradients(found, expected, [values], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("lengths", LENGTHS)
def test_spread_repeats_each_vector(lengths):
    vectors = random(len(lengths), 3)
    found = Lists(torch.tensor(lengths), tokens=sum(lengths)).spread(vectors)
    expected = torch.cat([row.expand(n, -1) for row, n in zip(vectors, lengths, strict=True)])
    assert_same_with_gradients(found, expected, [vectors], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(
    ("name", "kept"), [("drop_first", slice(1, None)), ("drop_last", slice(-1))]
)
def test_drops_shorten_every_list(name, kept, lengths):
    values = random(sum(lengths), 3)
    lists, shorter = Lists(torch.tensor(lengths)), Lists(torch.tensor(lengths), dropped=1)
    pieces = [rows[kept] for rows in values.split(lengths)]
    assert shorter.lengths.tolist() == list(map(len, pieces))
    assert_same_with_gradients(getattr(lists, name)(values, shorter), torch.cat(pieces), [values])


def test_an_empty_list_is_zero_beside_an_infinite_neighbour():
    last = Lists(torch.tensor([1, 0])).last(torch.tensor([[torch.inf]]))
    assert last.tolist() == [[torch.inf], [0]]
