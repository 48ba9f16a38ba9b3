"""What `from_torchrec` cannot train gets an error that says what to do."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import nestc
from tests.support import torchrec_models as models
from tests.support.torchrec_models import as_dataclass, samples_of, torchrec, trainer_of

BATCH = as_dataclass(samples_of([(16,)])[0][0])


class Custom(nn.Module):
    """Each of its three parts may be replaced."""

    def __init__(self, ids=lambda x: x, hidden=lambda x: x, loss=functional.mse_loss):
        super().__init__()
        self.bags, self.head = models.bags(), nn.Linear(4 * models.DIM, 1)
        self.ids, self.hidden, self.loss = ids, hidden, loss

    def forward(self, batch):
        pooled = self.bags(self.ids(batch.sparse_features)).values()
        return self.loss(self.head(self.hidden(pooled))[:, 0], batch.labels)


def refused(model, error, match, batch=BATCH, **options):
    with pytest.raises(error, match=match), trainer_of(model, **options) as trainer:
        list(trainer.train([batch]))


def rebuilt(jagged, values=None, lengths=None):
    values = jagged.values() if values is None else values
    lengths = jagged.lengths() if lengths is None else lengths
    return torchrec.KeyedJaggedTensor(jagged.keys(), values, lengths=lengths)


def in_place(jagged):
    jagged.values().clamp_(max=20)
    return jagged


@pytest.mark.parametrize(
    "change",
    [
        lambda x: rebuilt(x, values=x.values() % 7),
        lambda x: rebuilt(x, lengths=x.lengths().view(5, -1).flip(1).flatten()),
        in_place,
    ],
    ids=["hashed", "regrouped", "in place"],
)
def test_changed_ids(change):
    before = BATCH.sparse_features.values().clone()
    refused(Custom(ids=change), nestc.ModuleError, r"(?s)change its ids before a lookup.*loader")
    assert BATCH.sparse_features.values().equal(before)


def test_ids_that_the_model_would_hash_into_range():
    raw = rebuilt(BATCH.sparse_features, values=BATCH.sparse_features.values() + 1000)
    batch = dataclasses.replace(BATCH, sparse_features=raw)
    refused(Custom(), nestc.BatchError, "has rows 0 to 39, and a model may not change", batch)


@pytest.mark.parametrize(
    ("loss", "match"),
    [
        (lambda x, y: x, r"(?s)returns no loss.*shape \[\d+\].*first in a tuple"),
        (lambda x, y: None, "returns no loss: `forward` gave None"),
        (lambda x, y: {"loss": x.mean()}, "returns no loss.*dict"),
        (lambda x, y: x.mean().detach(), "without `detach`"),
        (lambda x, y: (x - y).square().sum(), "if it is a sum, return the mean"),
        (lambda x, y: x.log_softmax(0)[0], "exact=False"),
    ],
)
def test_no_mean_loss(loss, match):
    refused(Custom(loss=loss), nestc.ModuleError, match)


@pytest.mark.parametrize(
    ("hidden", "match"),
    [
        (nn.Sequential(nn.Dropout(0.1)), "`hidden.0` is a Dropout"),
        (nn.BatchNorm1d(4 * models.DIM), "`hidden` is a BatchNorm1d"),
        (nn.MultiheadAttention(8, 1, 0.1), "`hidden` is a MultiheadAttention with dropout"),
        (lambda x: functional.dropout(x, 0.1), "is random"),
        (lambda x: x - x.mean(0), "a batch and its parts gave different"),
    ],
)
def test_what_is_not_exact_names_the_option(hidden, match):
    refused(Custom(hidden=hidden), nestc.ModuleError, f"(?s){match}.*`exact=False`")


def test_layers_in_eval_mode_stay_so_and_are_exact():
    model = Custom(hidden=nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4 * models.DIM)).eval())
    with trainer_of(model, settings={"micro_batches": 2}) as trainer:
        list(trainer.train([BATCH] * 2))
        models.assert_same_weights(trainer.state_dict(), models.plain_loop(model, [BATCH] * 2)[0])


def test_a_mean_over_tokens_needs_a_whole_count():
    batch = {"sparse": BATCH.sparse_features}
    refused(models.NextItem(), nestc.ModuleError, "pass `count=`", batch)
    refused(models.NextItem(), nestc.BatchError, "not 0.5", batch, count=lambda batch: 0.5)


def test_a_sharded_model():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = torchrec.distributed.DistributedModelParallel(models.dlrm(torch.device("meta")))
        refused(sharded, nestc.ModuleError, "(?s)already sharded.*pass the unsharded module")
        refused(sharded.module, nestc.ModuleError, "already sharded: `model.sparse_arch.embedding")
    finally:
        dist.destroy_process_group()


def test_models_of_another_form():
    refused(models.dlrm().model, nestc.ModuleError, "(?s)must take one batch.*DLRMTrain")
    refused(Custom(), TypeError, "`sparse` is text", sparse=torch.optim.SGD)
    refused(nn.Linear(1, 1), nestc.ModuleError, "has no EmbeddingBagCollection")
    refused(Custom(hidden=nn.LazyLinear(32)), nestc.ModuleError, "give the layer its input width")
    refused(Custom(), nestc.ModuleError, "leave `balance` out", settings={"balance": "tokens"})


def test_a_table_that_is_used_whole():
    model = Custom()
    model.head.weight = model.bags.embedding_bags["means"].weight
    refused(model, nestc.ModuleError, "`head.weight` is tied to the whole of table `means`")
    model = Custom()
    model.bags.register_forward_hook(lambda bags, *_: bags.embedding_bags["means"].weight)
    refused(model, nestc.ModuleError, "reads the whole of table `means`")


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"labels": torch.ones(3)}, "`batch.labels` has 3 samples"),
        ({"sparse_features": None}, "holds no KeyedJaggedTensor"),
        ({"sparse_features": BATCH.sparse_features.permute([0, 2, 3])}, "has no feature `a`"),
    ],
)
def test_a_batch_that_does_not_fit(change, match):
    refused(Custom(), nestc.BatchError, match, dataclasses.replace(BATCH, **change))


def test_two_features_of_one_name():
    other = rebuilt(BATCH.sparse_features, values=BATCH.sparse_features.values() // 2)
    refused(Custom(), nestc.BatchError, "two different features named", (BATCH, other))
