"""A candidate's result is the block's for it as the one token after the history."""

import pytest
import torch
from torch.nn import functional as F

from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.seeds import seeded
from nestc_runtime.sequences import tiles
from nestc_runtime.sequences.blocks import HSTU, FuXi, Transformer
from tests.support import padded, rankers
from tests.support.marks import slow_after
from tests.support.micro_batches import assert_same_with_gradients, placed
from tests.support.next_item import BALANCED, NESTED, PLAIN
from tests.support.ranks import build, hostile, on_ranks
from tests.support.reference import shares

BLOCKS = {"hstu": HSTU, "fuxi": FuXi, "transformer": Transformer}
LONGEST = 20


class Case:
    def __init__(self, kind, lengths, counts, timed=False, dropout=0.0):
        options = {"longest": LONGEST, "layers": 2, "heads": 2, "dropout": dropout, "timed": timed}
        with seeded(0, kind):
            self.block = BLOCKS[kind](8, 0, "state", **options, candidates=True).double()
            self.x, self.c = (
                torch.randn(sum(sizes), 8, dtype=torch.float64, requires_grad=True)
                for sizes in (lengths, counts)
            )
            gaps = (torch.rand(len(self.x)) * 9).exp().long()
        self.times = rankers.EPOCH + gaps.cumsum(0) if timed else None
        self.now = rankers.EPOCH + 10 ** torch.arange(len(lengths)) if timed else None
        self.lengths, self.counts = lengths, counts

    def ranked(self):
        batch, history = placed(range(len(self.lengths))), Lists(torch.tensor(self.lengths))
        prefix = self.block.prefix(self.x, batch, history, self.times)
        return prefix.rank(self.c, batch, Lists(torch.tensor(self.counts)), self.now)

    def each_alone(self):
        """Each sample's number, and a history, with its times, for each of its candidates."""
        pairs = zip(self.x.split(self.lengths), self.c.split(self.counts), strict=True)
        for number, (history, own) in enumerate(pairs):
            x, times = torch.cat([history.expand(len(own), -1, -1), own[:, None]], 1), None
            if self.times is not None:
                times = torch.cat([self.times.split(self.lengths)[number], self.now[number, None]])
            yield number, x, None if times is None else times.expand(len(own), -1)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("kind", BLOCKS)
def test_results_and_gradients_are_those_of_the_padded_model(kind, timed, monkeypatch):
    monkeypatch.setattr(tiles, "ON_CPU", tiles.TileSize(400, 4, 0))  # several tiles each way
    case = Case(kind, [3, 0, LONGEST, 1, 9, 0, 9], [2, 3, 9, 1, 0, 0, 4], timed)
    weights = {f"state.{name}": value for name, value in case.block.named_parameters()}
    expected = [
        padded.states(kind, weights, x, 2, times, LONGEST)[:, -1]
        for _, x, times in case.each_alone()
        if len(x)
    ]
    leaves = [case.x, case.c, *weights.values()]
    assert_same_with_gradients(case.ranked(), torch.cat(expected), leaves)
    assert len(case.block.positions) == LONGEST + 1


@pytest.mark.parametrize("kind", BLOCKS)
def test_dropout_too_treats_a_candidate_as_the_token_after_the_history(kind):
    case = Case(kind, [4, 6], [3, 2], dropout=0.5)
    expected = [
        case.block(tokens, placed([number]), Lists(torch.tensor([len(tokens)])))[-1]
        for number, x, _ in case.each_alone()
        for tokens in x
    ]
    torch.testing.assert_close(case.ranked(), torch.stack(expected))


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("lengths", [[0, 0], [2, 3]])
def test_with_no_candidate_every_gradient_is_zero(kind, lengths):
    case = Case(kind, lengths, [0, 0], timed=True)
    case.ranked().sum().backward()
    assert not any(weight.grad.any() for weight in case.block.parameters())


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_broken_sample_does_not_reach_another_through_padding(kind):
    case = Case(kind, [0, 5, 3], [2, 3, 1])
    case.x.data[:5], case.c.data[2:5] = torch.nan, torch.nan
    assert case.ranked().isnan().any(1).tolist() == [False, False, True, True, True, False]


@pytest.mark.parametrize(
    ("kind", "timed", "schedule", "ranks", "device"),
    slow_after(
        1,
        [
            ("hstu", False, NESTED, 2, lambda: "cpu"),
            ("hstu", True, PLAIN, 1, lambda: "cpu"),
            ("fuxi", True, BALANCED, 3, hostile()),
            ("transformer", True, BALANCED | {"early_rows": "true"}, 2, lambda: "cpu"),
        ],
    ),
)
def test_training_is_that_of_a_plain_loop(kind, timed, schedule, ranks, device):
    sizes = torch.randint(7, (6, 6, 2), generator=torch.Generator().manual_seed(0)).tolist()
    steps = [
        [rankers.labelled(*size, 6 * step + place, timed) for place, size in enumerate(batch)]
        for step, batch in enumerate(sizes)
    ]
    own = shares([rankers.batch_of(samples) for samples in steps], ranks, seed=0)

    def body(trainer):
        first = trainer.state_dict()
        losses = [float(step.loss) for step in trainer.train(own[trainer.rank])]
        return first, losses, trainer.state_dict()

    package = build(rankers.program(kind, timed, longest=6), **schedule)
    first, losses, last = on_ranks(package, ranks, body, device=device)[0]
    weights = {name: value.clone().requires_grad_() for name, value in first.items()}
    rates = {name: 0.5 if name.startswith(("items", "kinds")) else 0.05 for name in weights}
    optimizer = torch.optim.SGD([{"params": [weights[name]], "lr": rates[name]} for name in rates])
    for samples, found in zip(steps, losses, strict=True):
        ranked = [each for each in samples if len(each["candidates"])]
        logits = torch.cat([rankers.logits(kind, weights, each) for each in ranked])
        labels = torch.cat([torch.as_tensor(each["labels"]) for each in ranked])
        optimizer.zero_grad()
        (loss := F.binary_cross_entropy_with_logits(logits[:, 0], labels)).backward()
        optimizer.step()
        assert found == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(last, weights, rtol=0, atol=1e-5)
    assert (last["items.weight"] - first["items.weight"]).abs().max() > 0.01
