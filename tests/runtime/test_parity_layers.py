"""Dropout, batch_norm and a user's module give one result under every schedule."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from nestc_runtime.errors import BatchError
from tests.support import reference
from tests.support.ranks import build, hostile, on_ranks
from tests.support.reference import assert_same_state, global_batches, split, state_of
from tests.support.user_modules import Tower

# The reference's inputs and tables, and so its compiled kernels, under another graph.
DECLARATIONS = reference.MODEL.partition("graph {")[0]
PROGRAM = f"""{DECLARATIONS}
const P = 0

graph {{
  past   = dropout(items[history], P)
  normed = batch_norm(concat(users[user], dropout(sum(tags[topics]), P)), group = 4)
  logit  = module("tests.support.user_modules:Tower", normed, past, out = 1, widths = [14, 1])
  next   = linear(drop_last(past), {reference.ROWS["items"]})
}}

loss bce(logit, label, weight = 2)
loss cross_entropy(next, drop_first(history), weight = 0.5)

train {{ sparse = sgd(lr = 0.5), dense = sgd(lr = 0.1) }}
"""
BATCHES = global_batches(4, samples=19)
# Each rank's samples, and the schedule. No share splits a group of 4.
SPLITS = [
    ([19], {"lookahead": 1, "micro_batches": 3, "cluster": "keys"}),
    ([12, 7], {"lookahead": 2, "micro_batches": 2, "cluster": "keys"}),
    ([4, 0, 15], {"lookahead": 3, "micro_batches": 4}),
]


def trained(sizes, **settings):
    """The state before and after."""

    def body(trainer):
        first = trainer.state_dict()
        list(trainer.train(split(batch, sizes)[trainer.rank] for batch in BATCHES))
        return first, state_of(trainer)

    return on_ranks(build(PROGRAM, **settings), len(sizes), body, device=hostile())[-1]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(reference.ROWS["users"], 4)
        self.tags = nn.EmbeddingBag(reference.ROWS["tags"], 4, mode="sum")
        self.items = nn.Embedding(reference.ROWS["items"], 6)
        self.normed = nn.BatchNorm1d(8)
        self.logit = Tower([14, 1])
        self.next = nn.Linear(6, reference.ROWS["items"])

    def forward(self, batch):
        (topics, counts), (history, lengths) = batch["topics"], batch["history"]
        x = torch.cat([self.users(batch["user"]), self.tags(topics, counts.cumsum(0) - counts)], 1)
        self.normed(x)  # the running statistics are those of the whole batch
        affine = (self.normed.weight, self.normed.bias)
        runs = [functional.batch_norm(run, None, None, *affine, True) for run in x.split(4)]
        logits = self.logit(torch.cat(runs), (self.items(history), lengths))
        lists = history.split(lengths.tolist())
        guesses = self.next(self.items(torch.cat([ids[:-1] for ids in lists])))
        clicks = functional.binary_cross_entropy_with_logits(logits[:, 0], batch["label"])
        return 2 * clicks + functional.cross_entropy(guesses, torch.cat([i[1:] for i in lists])) / 2


@pytest.mark.parametrize(("sizes", "schedule"), SPLITS)
def test_batch_norm_a_module_and_a_loss_over_tokens_equal_plain_torch(sizes, schedule):
    first, last = trained(sizes, **schedule)
    plain = Plain()
    plain.load_state_dict(first)
    named = list(plain.named_parameters())
    rates = [
        {"params": [p], "lr": 0.5 if n.split(".")[0] in reference.ROWS else 0.1} for n, p in named
    ]
    optimizer = torch.optim.SGD(rates)
    for batch in BATCHES:
        optimizer.zero_grad()
        plain(batch).backward()
        optimizer.step()
    assert_same_state(last, plain.state_dict())


def test_dropout_does_not_depend_on_the_schedule_or_the_ranks():
    _, expected = trained([19], P=0.4, lookahead=0, micro_batches=1)
    for sizes, schedule in SPLITS:
        assert_same_state(trained(sizes, P=0.4, **schedule)[1], expected)
    assert not torch.allclose(trained([19])[1]["next.weight"], expected["next.weight"], atol=1e-3)


def test_a_share_that_would_split_a_group_is_refused():
    with pytest.raises(BatchError, match="rank 1's share begins at sample 10, which splits"):
        trained([10, 9])
