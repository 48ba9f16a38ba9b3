import pytest
import torch

from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.seeds import seeded
from nestc_runtime.sequences.attention import gap_buckets
from nestc_runtime.sequences.blocks import HSTU, FuXi, Transformer
from nestc_runtime.sequences.tiles import ON_CPU, bundles
from nestc_runtime.spec import GAP_BUCKETS
from tests.support import padded
from tests.support.micro_batches import assert_same_with_gradients, placed
from tests.support.saved_tensors import saved_bytes

BLOCKS = {"hstu": HSTU, "fuxi": FuXi, "transformer": Transformer}
EPOCH = 1_700_000_000  # float32 counts in steps of 128 here


def block_and_input(kind, lengths, timed=False, dropout=0.0):
    with seeded(0, kind):
        options = {"longest": 600, "layers": 2, "heads": 2, "dropout": dropout, "timed": timed}
        block = BLOCKS[kind](8, 0, "state", **options).double()
        x = torch.randn(sum(lengths), 8, dtype=torch.float64, requires_grad=True)
        times = EPOCH + (torch.rand(len(x)) * 9).exp().long().cumsum(0) if timed else None
    return block, x, Lists(torch.tensor(lengths)), times


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_and_its_gradients_are_those_of_the_padded_model(kind, timed):
    lengths = [3, 0, 257, 1, 128, 40, 129, 250, 0]
    block, x, lists, times = block_and_input(kind, lengths, timed)
    weights = {f"state.{name}": value for name, value in block.named_parameters()}
    tokens, real = padded.pad(x, lists.lengths)
    padded_times = padded.pad(times, lists.lengths)[0] if timed else None
    expected = padded.states(kind, weights, tokens, 2, padded_times)[real]
    found = block(x, placed(range(len(lengths))), lists, times)
    assert_same_with_gradients(found, expected, [x, *weights.values()])


@pytest.mark.parametrize("kind", BLOCKS)
def test_with_no_token_every_gradient_is_zero(kind):
    block, x, lists, times = block_and_input(kind, [0, 0], timed=True, dropout=0.5)
    block(x, placed([0, 1]), lists, times).sum().backward()
    assert not any(weight.grad.any() for weight in block.parameters())


@pytest.mark.parametrize("kind", BLOCKS)
def test_dropout_follows_the_sample_and_stops_in_evaluation(kind):
    block, x, lists, _ = block_and_input(kind, [3, 5], dropout=0.5)
    both = block(x, placed([7, 2]), lists)
    second = Lists(torch.tensor([5]))
    torch.testing.assert_close(block(x[3:], placed([2]), second), both[3:])
    assert not torch.allclose(block(x[3:], placed([3]), second), both[3:])
    plain = block_and_input(kind, [3, 5])[0]
    assert torch.equal(block.eval()(x, placed([7, 2]), lists), plain(x, placed([7, 2]), lists))


def test_a_broken_sample_does_not_reach_another_through_padding():
    block, x, lists, _ = block_and_input("hstu", [2, 5, 3])
    broken = x.detach().index_fill(0, torch.arange(2, 7), torch.nan)
    finite = block(broken, placed(range(3)), lists).isfinite().all(1)
    assert finite.tolist() == [True] * 2 + [False] * 5 + [True] * 3


def test_gaps_fall_into_two_buckets_a_doubling():
    gaps = torch.tensor([0, 1, -1, 2, 3, 4, 5, 6, 7, 3600, 2**63 - 1, -(2**63)])
    assert gap_buckets(gaps).tolist() == [0, 2, 2, 3, 4, 4, 5, 5, 6, 23, 126, 126]
    assert gap_buckets(gaps).max() < GAP_BUCKETS


@pytest.mark.parametrize("kind", BLOCKS)
def test_what_is_kept_for_the_gradient_follows_the_tokens_and_not_their_pairs(kind):
    def kept(lengths):
        block, x, lists, times = block_and_input(kind, lengths, timed=True)
        return saved_bytes(lambda: block(x, placed(range(len(lengths))), lists, times))

    assert kept([600]) == kept([6] * 100)


def test_tiles_are_bounded_and_cover_little_more_than_the_real_pairs():
    normal = torch.randn(256, generator=torch.Generator().manual_seed(0))
    lengths = (128 * normal.exp()).long().clamp(max=1024)
    groups = bundles(Lists(lengths), lambda rows, length: 2 * rows * length)
    sizes = [2 * t.queries.numel() * t.keys.shape[1] for bundle in groups for t in bundle.tiles()]
    assert max(sizes) <= ON_CPU.floats
    assert sum(sizes) < 1.5 * (lengths * (lengths + 1)).sum()
