"""What `from_torchrec` cannot train gets an error that says what to do."""

import copy
import dataclasses
from operator import attrgetter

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


class Penalized(Custom):
    def __init__(self, penalty):
        super().__init__()
        self.penalty, self.listed = penalty, list(self.parameters())

    def forward(self, batch):
        return super().forward(batch) + self.penalty(self)


def assert_trains_as(model, reference, batches=(BATCH, BATCH), **options):
    with trainer_of(model, **options) as trainer:
        list(trainer.train(batches))
        models.assert_same_weights(trainer.state_dict(), models.plain_loop(reference, batches)[0])


@pytest.mark.parametrize(
    "weights",
    [nn.Module.parameters, lambda x: x.listed, lambda x: x.bags.state_dict().values()],
)
def test_a_penalty_on_the_tables(weights):
    model = Penalized(lambda self: sum(x.square().sum() for x in weights(self)))
    refused(model, nestc.ModuleError, "(?s)reads the whole of table `shared`.*`l2`")


def test_a_table_tells_its_device_and_shape():
    def penalty(self):
        first = next(self.parameters())
        scale = torch.ones((), device=first.device).to(first) / first.shape[0]
        return scale * self.head.weight.square().sum()

    assert_trains_as(model := Penalized(penalty), model)


def test_a_lambda_that_captured_the_model_gets_the_copy():
    model = Penalized(lambda self: self.head.weight.square().sum())
    reference = copy.deepcopy(model)
    model.penalty = lambda _: model.head.weight.square().sum()
    assert_trains_as(model, reference)


@pytest.mark.parametrize("exact", [True, False])
def test_tensors_outside_the_copy(exact):
    outside = {"scale": torch.ones((), requires_grad=True)}
    model = outside["model"] = Penalized(lambda _: outside["model"].calls.add_(1))
    model.register_buffer("calls", torch.zeros(()))
    refused(model, nestc.ModuleError, "uses `calls` of the module that you passed", exact=exact)
    assert model.calls == 0
    model.penalty = lambda _: outside["scale"].float()
    refused(model, nestc.ModuleError, "a trainable tensor of shape", exact=exact)


@pytest.mark.parametrize(
    ("path", "register"),
    [
        ("bags.embedding_bags.means", "register_forward_hook"),
        ("bags.embedding_bags.means", "register_full_backward_pre_hook"),
        ("bags.embedding_bags.means.weight", "register_hook"),
        ("bags", "register_full_backward_hook"),
        ("head.weight", "register_hook"),
        ("head.bias", "register_post_accumulate_grad_hook"),
    ],
)
def test_hooks_that_would_not_run(path, register):
    attrgetter(f"{path}.{register}")(model := Custom())(lambda *_: None)
    refused(model, nestc.ModuleError, f"`{path}` has a (backward )?hook")


def test_a_micro_batch_has_one_sample_only_if_the_batch_has():
    model = Custom(loss=lambda x, y: functional.binary_cross_entropy_with_logits(x.squeeze(), y))
    one, *short = (as_dataclass(x) for (x,) in samples_of([(1,), (2,), (3,), (5,), (7,)]))
    assert_trains_as(model, model, short, settings={"micro_batches": 4})
    refused(model, ValueError, "micro-batch of 1 sample", one)


def test_mistakes_in_the_arguments():
    refused(Custom(), TypeError, "`count` must be a function", count=8)
    refused(Custom(), nestc.OptimizerError, "must be a function, not str", dense_optimizer="adam")
    for mistake in {"sparse": "Adagrad(lr = 1)"}, {"settings": {"microbatches": 2}}:
        refused(Custom(), nestc.ProgramError, "--> <arguments of from_torchrec>:1", **mistake)
    with trainer_of(Custom(), exact=False) as trainer:
        assert "`model` has `exact = false`" in str(trainer.proof)
        with pytest.raises(nestc.ProgramError, match="--> <overrides>:1"):
            nestc.compile(source=trainer.program, overrides={"microbatches": 2})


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
