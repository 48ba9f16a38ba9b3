import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.seeds import streams
from nestc_runtime.sequences import tiles
from nestc_runtime.sequences.softmax import SampledSoftmax
from nestc_runtime.spec import Draw
from nestc_runtime.training.negatives import drawn_ids
from tests.support.micro_batches import assert_same_with_gradients, placed
from tests.support.saved_tensors import saved_bytes

ROWS, WIDTH, NEGATIVES, TEMPERATURE = 9, 4, 5, 0.2
PLACES = [6, 7, 8, 0, 1, 2, 9]  # runs of three, the last one short


class Case:
    """Few rows, so that many negatives equal their target."""

    def __init__(self, lengths, absent=None, negatives=NEGATIVES, **options):
        random = torch.Generator().manual_seed(0)
        self.lists, self.batch = Lists(torch.tensor(lengths)), placed(PLACES[: len(lengths)])
        self.state, self.table = (
            torch.randn(rows, WIDTH, generator=random, dtype=torch.float64).requires_grad_()
            for rows in (sum(lengths), ROWS)
        )
        self.targets = torch.randint(ROWS, (sum(lengths),), generator=random)
        self.absent = absent and torch.tensor(absent, dtype=torch.bool)
        self.drawn = torch.tensor(
            [4, 0, 4, 8, 3, 1, 6][: NEGATIVES if options["per"] == "step" else 7]
        )
        options = {"negatives": negatives, "temperature": TEMPERATURE} | options
        self.layer = SampledSoftmax(0, "loss", **options)

    def found(self):
        candidates = ((self.table[ids], ids) for ids in (self.targets, self.drawn))
        lists = self.lists if self.absent is None else None
        return self.layer(self.state, *candidates, self.batch, lists, self.absent)

    def expected(self):
        """One token at a time."""
        layer, places = self.layer, self.batch.places[self.lists.owners]
        tokens = [n for n in range(len(places)) if self.absent is None or not self.absent[n]]
        total = self.state.sum() * 0
        for token in tokens:
            run = [n for n in tokens if layer.group and places[n] // 3 == places[token] // 3]
            others = [n for n in run if places[n] != places[token]]
            logits = [self.logits(token, self.targets[token, None]), self.negative_logits(token)]
            if layer.share == "targets":
                logits.append(self.negative_logits(token, self.targets[others]))
            else:
                level = self.lists.positions == self.lists.positions[token]
                logits += [self.negative_logits(n) for n in others if level[n]]
            total = total - torch.cat(logits).log_softmax(0)[0]
        return total

    def negative_logits(self, token, ids=None):
        ids = self.own_negatives(token) if ids is None else ids
        return self.logits(token, ids[ids != self.targets[token]])

    def logits(self, token, ids):
        return F.cosine_similarity(self.state[token, None], self.table[ids]) / TEMPERATURE

    def own_negatives(self, token):
        if self.layer.per == "step":
            return self.drawn
        by_token = self.layer.per == "token"
        keys = streams(self.layer.key, self.batch, self.lists if by_token else None)
        picks = self.layer.picks(keys, len(self.drawn))
        return self.drawn[picks[token if by_token else self.lists.owners[token]]]


OPTIONS = [
    *({"per": per} for per in ("step", "sample", "token")),
    *({"per": per, "group": 3} for per in ("step", "token")),
    *({"per": per, "group": 3, "share": "logits"} for per in ("sample", "token")),
]
SHAPES = {
    "tokens": {"lengths": [3, 0, 5, 1, 4, 4, 2]},
    "samples": {"lengths": [1] * 7, "absent": [0, 1, 0, 0, 0, 0, 1]},
    "no token": {"lengths": [0, 0]},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda o: "-".join(map(str, o.values())))
def test_the_loss_and_its_gradients_are_those_of_a_plain_loop(options, shape, monkeypatch):
    monkeypatch.setattr(tiles, "ON_CPU", tiles.ON_CPU._replace(floats=40))  # several segments
    case = Case(**SHAPES[shape], **options)
    assert_same_with_gradients(case.found(), case.expected(), [case.state, case.table])


def test_lists_longer_than_a_tile():
    case = Case([130, 2], per="sample", group=3)
    assert_same_with_gradients(case.found(), case.expected(), [case.state, case.table])


def test_a_target_that_equals_every_negative_costs_nothing():
    case = Case([2], per="step")
    case.targets[:] = case.drawn[:] = 3
    (loss := case.found()).backward()
    assert loss == 0 and not case.state.grad.any() and not case.table.grad.any()


def test_fp16_rounds_the_negatives_but_not_their_tiny_gradients():
    case = Case([3, 5], per="token", dtype="fp16")
    found, expected = case.found() * 1e-9, case.expected() * 1e-9
    assert found.item() != pytest.approx(expected.item(), rel=1e-9, abs=0)
    assert_same_with_gradients(found, expected, [case.state, case.table], rtol=0.01, atol=1e-11)


@pytest.mark.parametrize("per", ["sample", "token"])
def test_what_is_kept_for_the_gradient_does_not_grow_with_the_negatives(per):
    few, many = (Case([30, 20], negatives=count, per=per).found for count in (1, 500))
    assert saved_bytes(few) == saved_bytes(many)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.size = max(
            [self.size, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))]
        )
        return result


@pytest.mark.parametrize("options", OPTIONS[1:3] + OPTIONS[5:], ids=str)
def test_neither_pass_makes_a_tensor_larger_than_a_segment(options):
    lengths, negatives = [300, 200, 250], 2048
    case = Case(lengths, negatives=negatives, dtype="fp16", **options)
    with LargestTensor() as largest:
        case.found().backward()
    assert negatives < largest.size <= tiles.ON_CPU.floats < sum(lengths) * negatives


def assert_uniform(ids, rows):
    counts, expected = np.bincount(ids, minlength=rows), len(ids) / rows
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    assert len(counts) == rows and abs(chi_squared - rows) < 4 * (2 * rows) ** 0.5


def test_a_draw_is_uniform_and_changes_with_the_seed_the_step_and_the_loss():
    draw = Draw("a", 100, 20_000)
    ids = drawn_ids(draw, 0, 0)
    assert_uniform(ids, 100)
    for other in (
        drawn_ids(draw, 1, 0),
        drawn_ids(draw, 0, 1),
        drawn_ids(Draw("b", 100, 20_000), 0, 0),
    ):
        assert_uniform(ids // 10 * 10 + other // 10, 100)


def test_picks_are_uniform_and_independent_between_tokens():
    layer = SampledSoftmax(0, "loss", negatives=50, temperature=1, per="token")
    picks = layer.picks(streams(layer.key, placed(range(20)), Lists(torch.full([20], 20))), 10)
    for a, b in ((picks[1:], picks[:-1]), (picks[20:], picks[:-20]), (picks[:, 1:], picks[:, :-1])):
        assert_uniform((a * 10 + b).flatten().numpy(), 100)
